// The notices hold the licence text of everything that a build embeds.
import { afterAll, expect, test } from "bun:test";
import { join } from "node:path";
import { runTool } from "../../scripts/compile.ts";
import { bundledPackages } from "../../scripts/release/contents.ts";
import { bunsOwnList, notices } from "../../scripts/release/notices.ts";
import { cleanUp, tempFolder } from "../support/binary.ts";
import { page } from "../support/docs.ts";

afterAll(cleanUp);

/** The packages that the test program can import, with what each imports in turn. */
const INSTALLED = { direct: 'import "@scope/indirect";', "@scope/indirect": "", lazy: "", unused: "", unlicensed: "" };

/** Bundles `program` and returns the notices of that build. */
async function noticesFor(program: string): Promise<string> {
  const folder = tempFolder();
  for (const [name, imports] of Object.entries(INSTALLED)) {
    const write = (file: string, text: string): Promise<number> =>
      Bun.write(join(folder, "node_modules", name, file), text);
    await write("package.json", JSON.stringify({ name, version: "1.0.0", license: "MIT" }));
    await write("index.js", `${imports}console.log("${name}");`);
    if (name !== "unlicensed") await write("LICENSE", `The terms of ${name}.`);
  }
  const [entry, metafile] = [join(folder, "main.js"), join(folder, "inputs.json")];
  await Bun.write(entry, program);
  await runTool([process.execPath, "build", entry, "--splitting", `--outdir=${folder}/out`, `--metafile=${metafile}`]);
  return notices(bundledPackages(metafile), { hasRuntime: false });
}

test("a new dependency is covered by being imported, whether directly, indirectly or lazily", async () => {
  const text = await noticesFor('import "direct"; await import("lazy");');
  expect(text.match(/The terms of .*/g)).toEqual([
    "The terms of @scope/indirect.",
    "The terms of direct.",
    "The terms of lazy.",
  ]);
  expect(text).not.toContain("In Bun");
});

test("a bundled package without a licence file stops the build", async () => {
  await expect(noticesFor('import "unlicensed";')).rejects.toThrow("unlicensed has no licence file");
});

test("each library that Bun says it links has its own text, or is accounted for in the introduction", () => {
  const table = bunsOwnList().split("## Linked libraries")[1]?.split("\n## ")[0] ?? "";
  const linked = [...table.matchAll(/^\|[^|]*?\[`([^`]+)`\]/gm)].map(([, name = ""]) => name.toLowerCase());
  expect(linked).toEqual(expect.arrayContaining(["boringssl", "mimalloc", "uwebsockets"]));
  const text = notices([], { hasRuntime: true });
  const introduction = page("packaging/licenses/bun-notice.txt").toLowerCase();
  const isCovered = (name: string): boolean =>
    text.toLowerCase().includes(`\nin bun: ${name}`) || introduction.includes(name);
  expect(linked.filter((name) => !isCovered(name))).toEqual([]);
  expect(text).toContain("GNU LIBRARY GENERAL PUBLIC LICENSE");
});
