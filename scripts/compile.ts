import { join } from "node:path";

export const ROOT = join(import.meta.dir, "..");

/** No `.env`, `bunfig.toml` or `BUN_BE_BUN` changes what the executable does, and it can run no code but its own. */
const FLAGS = [
  "--compile",
  "--bytecode",
  "--format=esm",
  "--minify",
  "--no-compile-autoload-dotenv",
  "--no-compile-autoload-bunfig",
  "--disallow-code-generation-from-strings=strict",
  "--trim",
  "--compile-exec-argv=--max-http-header-size=65536",
];

/** Compiles `entry` into one executable. `more` may name another platform. */
export async function compile(entry: string, outfile: string, more: readonly string[] = []): Promise<void> {
  const command = [process.execPath, "build", entry, ...FLAGS, ...more, "--outfile", outfile];
  const child = Bun.spawn(command, { cwd: ROOT, stdout: "ignore", stderr: "inherit" });
  if ((await child.exited) !== 0) throw new Error(`Compiling ${entry} failed.`);
}
