// Builds lib/, the code of the npm package: the command for Bun, and the agent library with its types for Node.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT, runTool } from "./compile.ts";

rmSync(join(ROOT, "lib"), { recursive: true, force: true });
const flags = ["--target=bun", "--splitting", "--packages=external", "--outdir=lib/cli"];
await runTool([process.execPath, "build", "src/main.ts", ...flags]);
await runTool([join(ROOT, "node_modules", ".bin", "tsc"), "--project", "packaging/npm"]);

// The types name Buffer, and TypeScript loads Node's types only when asked.
const types = join(ROOT, "lib", "agent", "index.d.ts");
writeFileSync(types, `/// <reference types="node" />\n${readFileSync(types, "utf8")}`);
