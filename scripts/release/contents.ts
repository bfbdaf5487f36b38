import { readdirSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import manifest from "../../package.json";
import { ROOT } from "../compile.ts";

/** An npm package that has code in the executable. */
export interface Bundled {
  name: string;
  version: string;
  license: string;
  licenseText: string;
}

/** The libraries in Bun whose versions it reports, by their names in `process.versions`. */
const RUNTIME_LIBRARIES = ["webkit", "boringssl", "sqlite", "icu", "ares", "zlib", "zstd", "mimalloc", "uwebsockets"];

function readPackage(folder: string): Bundled {
  const { name, version, license } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
  const files = readdirSync(folder).filter((file) => /^(licen[cs]e|copying|notice|copyrightnotice)/i.test(file));
  if (files.length === 0) throw new Error(`${name} has no licence file, so its notice cannot be shipped.`);
  const texts = files.sort().map((file) => readFileSync(join(folder, file), "utf8").trim());
  return { name, version, license: license ?? "see its text", licenseText: texts.join("\n\n") };
}

/** Reads the bundler's own record of its inputs, which leaves out packages that are installed but never imported. */
export function bundledPackages(metafile: string): Bundled[] {
  const inputs = Object.keys(JSON.parse(readFileSync(metafile, "utf8")).inputs);
  const folders = new Set(inputs.flatMap((path) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []));
  const packages = [...folders].sort().map((folder) => readPackage(resolve(ROOT, folder)));
  return [...new Map(packages.map((found) => [purlOf(found), found])).values()];
}

function purlOf({ name, version }: { name: string; version: string }): string {
  return `pkg:npm/${name.replace("@", "%40")}@${version}`;
}

/** CycloneDX, with no time or serial number, so that the same source gives the same bytes. */
export function sbom(packages: readonly Bundled[]): string {
  const component = (type: string, { name, version, license }: Omit<Bundled, "licenseText">): object => ({
    type,
    name,
    version,
    purl: purlOf({ name, version }),
    licenses: [{ license: /^[\w.-]+$/.test(license) ? { id: license } : { name: license } }],
  });
  const runtime = {
    ...component("platform", { name: "bun", version: Bun.version, license: "MIT" }),
    components: RUNTIME_LIBRARIES.map((name) => ({ type: "library", name, version: process.versions[name] })),
  };
  const document = {
    bomFormat: "CycloneDX",
    specVersion: "1.5",
    version: 1,
    metadata: { component: component("application", manifest) },
    components: [runtime, ...packages.map((found) => component("library", found))],
  };
  return `${JSON.stringify(document, null, 2)}\n`;
}
