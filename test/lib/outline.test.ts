import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { JsonFault } from "../../src/lib/json/counter.ts";
import { readOutline } from "../../src/lib/json/outline.ts";
import { everyChunking } from "../support/json-reference.ts";

function outlineOf(value: unknown, depth: number): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value) || depth === 0) return null;
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, outlineOf(item, depth - 1)]));
}

test("an outline is the same wherever the chunks end", async () => {
  const awkward = { 'a"[': "\\", b: { c: ['\\"]}', { d: 1 }], e: { f: "{" }, g: "]" } };
  const property = fc.asyncProperty(
    fc.dictionary(fc.string(), fc.jsonValue({ maxDepth: 3 }), { maxKeys: 3 }),
    async (value) => {
      const text = JSON.stringify(value);
      for (const chunks of everyChunking(Buffer.from(text))) {
        const outline = await readOutline(chunks, { depth: 2, maxBytes: 4096 });
        expect(Buffer.from(outline).toString()).toBe(JSON.stringify(outlineOf(JSON.parse(text), 2)));
      }
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 30, examples: [[awkward]] });
});

test("only what is kept counts against the limit", async () => {
  const read = (value: unknown): Promise<Uint8Array> =>
    readOutline([Buffer.from(JSON.stringify(value))], { depth: 1, maxBytes: 20 });
  expect(Buffer.from(await read({ a: ["x".repeat(100)] })).toString()).toBe('{"a":null}');
  await expect(read({ a: "x".repeat(100) })).rejects.toBeInstanceOf(JsonFault);
});
