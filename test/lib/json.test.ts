import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { admitJson, isPlainJson, readJson } from "../../src/lib/json/admit.ts";
import { JsonFault, type JsonLimits, NO_JSON_LIMITS } from "../../src/lib/json/counter.ts";
import { parseExact } from "../../src/lib/json/exact.ts";
import { memberBytes, replaceMember } from "../../src/lib/json/member.ts";
import { asciiJson, canonicalJson } from "../../src/lib/json/text.ts";
import { failure } from "../support/failures.ts";
import { counted, shapeOf } from "../support/json-reference.ts";

const LIMITS: JsonLimits = { maxBytes: 10_000, maxDepth: 32, maxNodes: 1000 };
const SEEDED = { seed: 1, numRuns: 200 };
const awkward = fc.string({ unit: fc.constantFrom(...'"\\,:{}[] aé😀'), maxLength: 5 });
const values = fc.jsonValue({ maxDepth: 4, stringUnit: fc.constantFrom(...'"\\,:{}[] aé😀') });

async function faultOf(work: () => unknown): Promise<string> {
  return (await failure(JsonFault, work)).kind;
}

test("the counter agrees with JSON.parse", async () => {
  const property = fc.property(values, fc.nat(1), (value, indent) => {
    const text = JSON.stringify(value, null, indent);
    expect(counted(Buffer.from(text))).toEqual(shapeOf(JSON.parse(text)));
    // An escape may stand on either side of the length at which strings are searched instead of stepped through.
    for (let length = 28; length < 36; length++) {
      const long = { ["x".repeat(length) + text]: value };
      expect(counted(Buffer.from(JSON.stringify(long)))).toEqual(shapeOf(long));
    }
  });
  await fc.assert(property, SEEDED);
});

test.each([
  ["size", "maxBytes", 14],
  ["depth", "maxDepth", 3],
  ["nodes", "maxNodes", 4],
])("the %s limit is inclusive", async (kind, limit, exact) => {
  const bytes = Buffer.from('{"a":[1,"é"]}');
  expect(admitJson(bytes, { ...LIMITS, [limit]: exact }).value).toEqual({ a: [1, "é"] });
  expect(await faultOf(() => admitJson(bytes, { ...LIMITS, [limit]: exact - 1 }))).toBe(kind);
});

test.each([
  ["duplicate", '{"a":1,"a":1}'],
  ["duplicate", '[{"b":{"a":1,"\\u0061":2}}]'],
  ["duplicate", '{"__proto__":1,"__proto__":2}'],
  ["duplicate", '{"a":9223372036854775807,"a":1}'],
  ["syntax", "\ufeff{}"],
  ["syntax", "{}{}"],
  ["syntax", ""],
  ["encoding", Buffer.from('"\xc0\xa2"', "latin1")],
  ["digits", `[${"1".repeat(21)}]`],
])("%s: %j", async (kind, body) => {
  expect(await faultOf(() => admitJson(Buffer.from(body), { ...LIMITS, maxDigits: 20 }))).toBe(kind);
});

test("numbers that a double cannot hold are written back as they came", () => {
  const text = '{"id":9007199254740993,"n":[-9223372036854775808,1e400,0.12345678901234567890123,7]}';
  expect(JSON.stringify(admitJson(Buffer.from(text), LIMITS).value)).toBe(text);
});

test.each(["[", " "])("an endless body of %p is dropped at the size limit", async (filler) => {
  let cancelled = false;
  const body = new ReadableStream({
    pull: (output) => output.enqueue(Buffer.alloc(16, filler)),
    cancel: () => {
      cancelled = true;
    },
  });
  expect(await faultOf(() => readJson(new Response(body), LIMITS))).toBe("size");
  expect(cancelled).toBe(true);
});

test.each(["2", "10001"])("a body is held to the limit whatever it declares (%s)", async (declared) => {
  const response = new Response(`"${"x".repeat(9999)}"`, { headers: { "content-length": declared } });
  expect(await faultOf(() => readJson(response, LIMITS))).toBe("size");
});

test.each([
  ["application/json", "identity", true],
  ['Application/JSON; charset="UTF-8"', "identity", true],
  ["application/json", "gzip", false],
  ["application/json; charset=utf-16", "identity", false],
  ["application/json, application/json", "identity", false],
])("%s in %s is plain JSON: %p", (type, encoding, expected) => {
  expect(isPlainJson(new Headers({ "content-type": type, "content-encoding": encoding }))).toBe(expected);
});

test("a top-level member is cut out or replaced, and no other byte moves", async () => {
  const property = fc.property(awkward, values, values, (name, value, other) => {
    const around = (inner: string): string =>
      `{"x":${JSON.stringify({ [name]: other })}, ${asciiJson(JSON.stringify(name))} : ${inner}\n,"z":1.0}`;
    const bytes = Buffer.from(around(JSON.stringify(value)));
    expect(Buffer.from(memberBytes(bytes, name)).toString()).toBe(JSON.stringify(value));
    expect(Buffer.from(replaceMember(bytes, name, "new")).toString()).toBe(around('"new"'));
  });
  await fc.assert(property, SEEDED);
});

test("the canonical form sorts by UTF-16 code unit and shortens numbers", () => {
  const value = JSON.parse('{"\\ufb00":1.50,"😀":1E21,"9":[],"10":"\\u00e9\\u000a"}');
  expect(canonicalJson(value)).toBe('{"10":"é\\n","9":[],"😀":1e+21,"\ufb00":1.5}');
});

test.each([
  ["9007199254740993", true],
  ["-0.12345678901234567890", true],
  ["1e400", true],
  ["1.5E-400", true],
  ["1e2", false],
  ["-1.0", false],
  ["9007199254740991", false],
])("whether %s is kept as it was written is the same for a body and for stored text", (literal, isKept) => {
  const written = isKept ? literal : String(Number(literal));
  for (const around of ["#", "[#]", '{"a":["\\"",true,#,1e400]}']) {
    const text = around.replace("#", literal);
    for (const value of [admitJson(Buffer.from(text), NO_JSON_LIMITS).value, parseExact(text)])
      expect(JSON.stringify(value)).toBe(around.replace("#", written));
  }
});
