import { copyFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { hostRuntime } from "../../packaging/npm/host-runtime.js";
import { ROOT, runTool } from "../compile.ts";

export interface Platform {
  /** As it stands in an archive's name. */
  name: string;
  target: string;
  /** The npm package that holds Bun for it. */
  runtime: string;
}

export const PLATFORMS: readonly Platform[] = [
  { name: "linux_amd64", target: "bun-linux-x64", runtime: "@oven/bun-linux-x64" },
  { name: "linux_arm64", target: "bun-linux-arm64", runtime: "@oven/bun-linux-aarch64" },
  { name: "linux_amd64_musl", target: "bun-linux-x64-musl", runtime: "@oven/bun-linux-x64-musl" },
  { name: "linux_arm64_musl", target: "bun-linux-arm64-musl", runtime: "@oven/bun-linux-aarch64-musl" },
  { name: "darwin_amd64", target: "bun-darwin-x64", runtime: "@oven/bun-darwin-x64" },
  { name: "darwin_arm64", target: "bun-darwin-arm64", runtime: "@oven/bun-darwin-aarch64" },
];

export const HOST: Platform | undefined = PLATFORMS.find(({ runtime }) => runtime === hostRuntime());

/** Installs every platform's Bun in a new `folder`, each checked against its hash in bun.lock. */
export async function installRuntimes(folder: string): Promise<void> {
  mkdirSync(folder);
  for (const file of ["package.json", "bun.lock"]) copyFileSync(join(ROOT, file), join(folder, file));
  const everyPlatform = ["--os=linux", "--os=darwin", "--cpu=*", "--libc=*"];
  const flags = ["--frozen-lockfile", "--production", "--ignore-scripts", ...everyPlatform];
  await runTool([process.execPath, "install", ...flags], folder);
}

/** The compiler's flags for a platform whose Bun is in `folder`. */
export function crossFlags({ target, runtime }: Platform, folder: string): string[] {
  return [`--target=${target}`, `--compile-executable-path=${join(folder, "node_modules", runtime, "bin", "bun")}`];
}
