// Builds lib/, the code of the npm package: the command for Bun, and the agent library with its types for Node.
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT, runTool } from "./compile.ts";
import { bundledPackages } from "./release/contents.ts";
import { NOTICES_FILE, notices } from "./release/notices.ts";

const LIB = join(ROOT, "lib");
const TSC = join(ROOT, "node_modules", ".bin", "tsc");

/** Its packages are bundled, not installed: some ask for a newer Node than the library needs, though Bun runs them. */
async function buildCommand(): Promise<void> {
  const metafile = join(LIB, "cli", "inputs.json");
  const flags = ["--target=bun", "--splitting", "--outdir=lib/cli", `--metafile=${metafile}`];
  await runTool([process.execPath, "build", "src/main.ts", ...flags]);
  writeFileSync(join(LIB, NOTICES_FILE), notices(bundledPackages(metafile), { hasRuntime: false }));
  rmSync(metafile);
}

async function buildLibrary(): Promise<void> {
  await runTool([TSC, "--project", "packaging/npm"]);
  // The types name Buffer, and TypeScript loads Node's types only when asked.
  const types = join(LIB, "client", "index.d.ts");
  writeFileSync(types, `/// <reference types="node" />\n${readFileSync(types, "utf8")}`);
}

if (!existsSync(TSC)) {
  // npm passes --global on to the install that it runs in its clone, which then gets no packages.
  console.error("The build tools are missing. In a checkout, run `bun install`.");
  console.error('For a global install from git, run: npm install -g "./$(npm pack --silent git+URL)"');
  process.exit(1);
}
rmSync(LIB, { recursive: true, force: true });
await Promise.all([buildCommand(), buildLibrary()]);
