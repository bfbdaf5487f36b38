import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { BINARY, onCleanUp, type Ran, tempFolder } from "./binary.ts";

export function page(path: string): string {
  return readFileSync(join(import.meta.dir, "../..", path), "utf8");
}

/** The fenced block that follows `<!-- example: NAME -->` on a page, exactly as it is printed. */
export function example(path: string, name: string): string {
  const after = page(path).split(`<!-- example: ${name} -->`)[1] ?? "";
  const block = /^\s*```\w*\n([\s\S]*?)^```$/m.exec(after)?.[1];
  if (block === undefined) throw new Error(`${path} has no example called ${name}`);
  return block;
}

/**
 * Runs shell commands as a reader would, with `aac-sidecar` on the PATH, stopping at the first that fails. What they
 * start in the background runs on until `cleanUp`.
 */
export async function runShell(
  script: string,
  cwd: string = tempFolder(),
  env: Record<string, string> = {},
): Promise<Ran> {
  const logs = tempFolder();
  const [stdout, stderr] = [join(logs, "stdout"), join(logs, "stderr")];
  const child = Bun.spawn(["sh", "-ec", script], {
    cwd,
    env: { ...process.env, PATH: `${dirname(BINARY)}:${process.env.PATH}`, ...env },
    stdout: Bun.file(stdout),
    stderr: Bun.file(stderr),
    detached: true,
  });
  onCleanUp(() => {
    try {
      process.kill(-child.pid, "SIGKILL");
    } catch {
      // Everything that it started has ended.
    }
  });
  return { code: await child.exited, stdout: readFileSync(stdout, "utf8"), stderr: readFileSync(stderr, "utf8") };
}

/** The cells of each table row in Markdown text, heading rows included. */
export function tableRows(text: string): string[][] {
  const rows = text.split("\n").filter((line) => line.startsWith("| "));
  return rows.map((row) =>
    row
      .split(/(?<!\\)\|/)
      .slice(1, -1)
      .map((cell) => cell.trim().replaceAll("\\|", "|")),
  );
}

/** Makes `aac-sidecar/agent` importable in a folder, as installing the package would. */
export async function installLibrary(cwd: string): Promise<void> {
  const library = join(cwd, "node_modules", "aac-sidecar");
  await Bun.build({
    entrypoints: [join(import.meta.dir, "../../src/client/index.ts")],
    target: "node",
    outdir: library,
  });
  writeFileSync(
    join(library, "package.json"),
    JSON.stringify({ type: "module", exports: { "./agent": "./index.js" } }),
  );
}
