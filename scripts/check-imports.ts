import { readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { ROOT } from "./compile.ts";

/** A part of src/ may import only itself and what comes after it. The other files directly in src/ come last. */
const LAYERS =
  "main.ts cli sidecar.ts runtime config inbound outbound native tasks access transport agent a2a authority identity state telemetry json".split(
    " ",
  );

/** The agent library runs on Node, so it may reach only these. */
const LIBRARY_MAY_IMPORT = /^(agent\/|pairing\.ts$|node:)/;

function depthOf(path: string): number {
  const index = LAYERS.indexOf(path.split("/")[0] ?? "");
  return index >= 0 ? index : path.includes("/") && !path.startsWith("..") ? Number.NaN : LAYERS.length;
}

const source = join(ROOT, "src");
const faults: string[] = [];
for (const file of new Bun.Glob("**/*.ts").scanSync(source)) {
  const text = readFileSync(join(source, file), "utf8");
  const isLibrary = LIBRARY_MAY_IMPORT.test(file);
  if (isLibrary && /\bBun\./.test(text)) faults.push(`src/${file} uses Bun, but the agent library must run on Node`);
  for (const [, specifier = ""] of text.matchAll(/(?:\bfrom |\bimport\(?\s?)"([^"]+)"/g)) {
    const isOurs = specifier.startsWith(".");
    const target = isOurs ? relative(source, join(source, dirname(file), specifier)) : specifier;
    if (isOurs && !(depthOf(target) >= depthOf(file)))
      faults.push(`src/${file} imports ${target}, which is not below it`);
    if (isLibrary && !LIBRARY_MAY_IMPORT.test(target))
      faults.push(`src/${file} takes ${target} into the agent library`);
  }
}
console.error(faults.length > 0 ? faults.join("\n") : "Every import points down.");
process.exit(faults.length > 0 ? 1 : 0);
