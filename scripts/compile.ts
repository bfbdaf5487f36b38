import { join } from "node:path";

export const ROOT = join(import.meta.dir, "..");

/** No `.env`, `bunfig.toml` or `BUN_BE_BUN` changes what the executable does, and it can run no code but its own. */
const FLAGS = [
  "--compile",
  "--bytecode",
  "--format=esm",
  "--minify",
  "--splitting",
  // Code that runs once, at the start, is not worth compiling. The sidecar lifts this when it is ready.
  "--compile-jit-policy=40",
  "--no-compile-autoload-dotenv",
  "--no-compile-autoload-bunfig",
  "--disallow-code-generation-from-strings=strict",
  "--trim",
  "--trim-locales=en",
  "--compile-exec-argv=--max-http-header-size=65536",
];

/** Runs a build tool, whose output is shown only if it fails. */
export async function runTool(command: string[], cwd: string = ROOT): Promise<void> {
  const child = Bun.spawn(command, { cwd, stderr: "pipe" });
  const [stdout, stderr, code] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  if (code !== 0) throw new Error(`${command.slice(0, 3).join(" ")} failed:\n${stdout}${stderr}`);
}

/** Compiles `entry` into one executable. `more` may name another platform. */
export function compile(entry: string, outfile: string, more: readonly string[] = []): Promise<void> {
  return runTool([process.execPath, "build", entry, ...FLAGS, ...more, "--outfile", outfile]);
}
