import { generateKeyPairSync } from "node:crypto";
import { cpSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../scripts/compile.ts";
import { MANUAL, readSigningKey, writeArchive, writeChecksums } from "../../scripts/release/archive.ts";
import { HOST } from "../../scripts/release/platforms.ts";
import { type Ran, run, tempFolder } from "./binary.ts";

export const INSTALLER = join(ROOT, "install.sh");

const SOURCES = ["src", "scripts", "packaging", "install.sh", "Containerfile", "tsconfig.json", "bun.lock", ...MANUAL];

export interface ReleaseKeys {
  privateFile: string;
  publicFile: string;
}

export function releaseKeys(): ReleaseKeys {
  const folder = tempFolder();
  const { privateKey, publicKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
  const keys = { privateFile: join(folder, "release.key"), publicFile: join(folder, "release.pub") };
  writeFileSync(keys.privateFile, privateKey.export({ type: "pkcs8", format: "pem" }));
  writeFileSync(keys.publicFile, publicKey.export({ type: "spki", format: "pem" }));
  return keys;
}

export function archiveName(version: string): string {
  return `aac-sidecar_${version}_${HOST?.name}.tar.gz`;
}

/**
 * A release whose executable is a few lines of shell, for tests of the installer alone. Its `check` refuses a
 * configuration that says "not VERSION".
 */
export function smallRelease(
  version: string,
  { keys, says = version }: { keys?: ReleaseKeys; says?: string } = {},
): string {
  const [stage, folder] = [tempFolder(), tempFolder()];
  const script = `#!/bin/sh
if [ "$1" = check ]; then ! grep -F "not ${version}" "$3"; else echo "aac-sidecar ${says}"; fi
`;
  writeFileSync(join(stage, "aac-sidecar"), script);
  writeArchive(stage, folder, version, HOST?.name ?? "");
  cpSync(INSTALLER, join(folder, "install.sh"));
  writeChecksums(folder, keys && readSigningKey(keys.privateFile));
  return folder;
}

/** A copy of all that a release or the npm package is built from, as `version`. */
export function copyOfSource(version: string): string {
  const folder = tempFolder();
  for (const path of SOURCES) cpSync(join(ROOT, path), join(folder, path), { recursive: true });
  const manifest = JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8"));
  writeFileSync(join(folder, "package.json"), JSON.stringify({ ...manifest, version }));
  return folder;
}

/** The text of each file of the manual in `folder`, by its path. */
export function manualIn(folder: string): Record<string, string> {
  const paths = ["README.md", "CHANGELOG.md", "LICENSE", ...new Bun.Glob("docs/**").scanSync(folder)];
  return Object.fromEntries(paths.map((path) => [path, readFileSync(join(folder, path), "utf8")]));
}

export function withInstalledPackages(source: string): string {
  symlinkSync(join(ROOT, "node_modules"), join(source, "node_modules"));
  return source;
}

export function runRelease(source: string, ...args: string[]): Promise<Ran> {
  return run([process.execPath, "scripts/release.ts", ...args], { cwd: source });
}

/** Gives the output of a command that must succeed. */
export async function outputOf(running: Promise<Ran>): Promise<string> {
  const { code, stdout, stderr } = await running;
  if (code !== 0) throw new Error(`Exit status ${code}:\n${stdout}${stderr}`);
  return stdout.trim();
}
