// Writes the licence texts of everything that a build embeds. packaging/licenses/README.md says where they come from.
import { readdirSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import manifest from "../../package.json";
import { ROOT } from "../compile.ts";
import type { Bundled } from "./contents.ts";

export const NOTICES_FILE = "THIRD-PARTY-NOTICES.txt";

const LICENSES = join(ROOT, "packaging", "licenses");
const BUN_TYPES = join(ROOT, "node_modules", "bun-types");

const textOf = (...path: string[]): string => readFileSync(join(...path), "utf8").trim();

/** Bun's own list of what it includes, which it publishes with its types. The padding of its tables is removed. */
export function bunsOwnList(): string {
  return textOf(BUN_TYPES, "docs", "project", "license.mdx").replace(/([ -])\1{3,}/g, "$1");
}

function runtimeSections(): string[] {
  const { version } = JSON.parse(textOf(BUN_TYPES, "package.json"));
  const files = readdirSync(join(LICENSES, "bun")).sort();
  return [
    textOf(LICENSES, "bun-notice.txt").replaceAll("{version}", Bun.version),
    `In Bun: its own list, as of Bun ${version}\n\n${bunsOwnList()}`,
    ...files.map((file) => `In Bun: ${basename(file, ".txt")}\n\n${textOf(LICENSES, "bun", file)}`),
  ];
}

/** The executable contains the bundled packages and Bun. The npm package contains only the bundled packages. */
export function notices(packages: readonly Bundled[], { hasRuntime }: { hasRuntime: boolean }): string {
  const sections = [
    `${manifest.name} ${manifest.version} is under the ${manifest.license} licence, and contains the following.`,
    ...packages.map(({ name, version, license, licenseText }) => `${name} ${version} (${license})\n\n${licenseText}`),
    ...(hasRuntime ? runtimeSections() : []),
  ];
  return `${sections.join(`\n\n${"=".repeat(80)}\n`)}\n`;
}
