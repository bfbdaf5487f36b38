import { join } from "node:path";
import { hostRuntime } from "../packaging/npm/host-runtime.js";

export const ROOT = join(import.meta.dir, "..");

/** No `.env`, `bunfig.toml` or `BUN_BE_BUN` changes what the executable does, and it can run no code but its own. */
const FLAGS = [
  "--compile",

  "--format=esm",
  "--minify",
  "--splitting",

  "--no-compile-autoload-dotenv",
  "--no-compile-autoload-bunfig",
  "--disallow-code-generation-from-strings=strict",
  "--trim",
  "--trim-locales=en",
  "--compile-exec-argv=--max-http-header-size=65536",
];

/** Code that runs once, at the start, is not worth compiling. The sidecar lifts the JIT policy when it is ready. */
const BYTECODE = ["--bytecode", "--compile-jit-policy=40"];

/**
 * Compiling ahead of time to machine code is experimental in Bun, and works only for the platform of the build. It is
 * used on the one platform where all the tests run with it.
 */
const IS_MACHINE_CODE = hostRuntime() === "@oven/bun-linux-x64" && !process.env.AAC_BUILD_BYTECODE;

/** Runs a build tool, whose output is shown only if it fails. */
export async function runTool(command: string[], cwd: string = ROOT): Promise<void> {
  const child = Bun.spawn(command, { cwd, stderr: "pipe" });
  const [stdout, stderr, code] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  if (code !== 0) throw new Error(`${command.slice(0, 3).join(" ")} failed:\n${stdout}${stderr}`);
}

/** Compiles `entry` into one executable. `more` may name another platform. */
export function compile(entry: string, outfile: string, more: readonly string[] = []): Promise<void> {
  const code = IS_MACHINE_CODE && !more.some((flag) => flag.startsWith("--target")) ? ["--aot"] : BYTECODE;
  return runTool([process.execPath, "build", entry, ...FLAGS, ...code, ...more, "--outfile", outfile]);
}
