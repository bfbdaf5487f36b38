import { expect, test } from "bun:test";
import { Refusal } from "../../src/lib/errors.ts";
import { fuzz, fuzzOne } from "./fuzz.ts";

test("no parser crashes on damaged input or accepts an altered credential", async () => {
  const results = await fuzz({ seed: 1, inputs: 600 });
  expect(Object.fromEntries(results.map(({ parser, faults }) => [parser, faults]))).toEqual({
    token: [],
    proof: [],
    seals: [],
    predicates: [],
    json: [],
    sse: [],
    "invitation token": [],
    "peer file": [],
  });
}, 120_000);

test("an error of an undocumented type is reported with its input", async () => {
  const crash = (): never => {
    throw new TypeError("oops");
  };
  const result = await fuzzOne(
    { parser: "x", refusesWith: Refusal, next: () => ["hi", crash] },
    { seed: 1, inputs: 1 },
  );
  expect(result).toEqual({ parser: "x", inputs: 1, accepted: 0, faults: ["input 0: oops: aGk="] });
});
