// Checks the layout of src/ that docs/architecture.md describes.
import { existsSync, readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { ROOT } from "./compile.ts";

/** A folder of src/ may import only itself and the folders after it. */
const LAYERS = `main.ts cli host agent config api pipeline backends egress authn authz limits peers store a2a authority
  identity http audit telemetry lib client`.split(/\s+/);

/** The library that agents import runs on Node, so it may reach only these. */
const LIBRARY_MAY_IMPORT = /^(client\/|node:)/;

function depthOf(path: string): number {
  return path === "../package.json" ? LAYERS.length : LAYERS.indexOf(path.split("/")[0] ?? "");
}

const source = join(ROOT, "src");
const faults: string[] = [];
for (const folder of LAYERS.slice(1)) {
  if (!existsSync(join(source, folder, "README.md"))) faults.push(`src/${folder} has no README.md to introduce it`);
}
for (const file of new Bun.Glob("**/*.ts").scanSync(source)) {
  const text = readFileSync(join(source, file), "utf8");
  const isLibrary = LIBRARY_MAY_IMPORT.test(file);
  if (depthOf(file) < 0) faults.push(`src/${file} is outside the folders of docs/architecture.md`);
  if (isLibrary && /\bBun\./.test(text)) faults.push(`src/${file} uses Bun, but the client library must run on Node`);
  for (const [, specifier = ""] of text.matchAll(/(?:\bfrom |\bimport\(?\s?)"([^"]+)"/g)) {
    const isOurs = specifier.startsWith(".");
    const target = isOurs ? relative(source, join(source, dirname(file), specifier)) : specifier;
    if (isOurs && depthOf(target) < depthOf(file)) faults.push(`src/${file} imports ${target}, which is above it`);
    if (isLibrary && !LIBRARY_MAY_IMPORT.test(target))
      faults.push(`src/${file} takes ${target} into the client library`);
  }
}
console.error(faults.length > 0 ? faults.join("\n") : "Every import points down.");
process.exit(faults.length > 0 ? 1 : 0);
