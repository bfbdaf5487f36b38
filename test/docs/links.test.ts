import { expect, test } from "bun:test";
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { MANUAL as SHIPPED } from "../../scripts/release/archive.ts";
import { page } from "../support/docs.ts";

const ROOT = join(import.meta.dir, "../..");
const MANUAL = [...new Bun.Glob("docs/**/*.md").scanSync(ROOT)].sort();

function anchorsOf(path: string): string[] {
  return [...page(path).matchAll(/^#+ (.*)$/gm)].map(([, heading = ""]) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-"),
  );
}

test.each(["README.md", "CHANGELOG.md", ...MANUAL])("every link in %s leads to something that ships", (path) => {
  const broken = [...page(path).matchAll(/\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)/g)].filter(([, file, anchor]) => {
    const target = file ? join(dirname(path), file) : path;
    const ships = SHIPPED.includes(target.split("/")[0] ?? "") && existsSync(join(ROOT, target));
    return !ships || (anchor !== undefined && !anchorsOf(target).includes(anchor));
  });
  expect(broken.map(([link]) => link)).toEqual([]);
});

test("the README leads to every page", () => {
  expect(MANUAL.filter((path) => !page("README.md").includes(`(${path}`))).toEqual([]);
});
