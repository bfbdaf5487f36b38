import { expect, test } from "bun:test";
import { Refusal } from "../../src/lib/errors.ts";
import { fuzz, fuzzOne } from "./fuzz.ts";
import { requests } from "./fuzz-requests.ts";
import { fuzzTargets } from "./fuzz-targets.ts";

test("no parser crashes on damaged input, accepts an altered credential or refuses a valid one", async () => {
  const results = await fuzz({ seed: 1, inputs: 600 });
  expect(Object.fromEntries(results.map(({ parser, faults }) => [parser, faults]))).toEqual({
    token: [],
    proof: [],
    seals: [],
    predicates: [],
    json: [],
    sse: [],
    request: [],
    "invitation token": [],
    "peer file": [],
  });
}, 120_000);

test("request validation holds over many more inputs, which are cheap, and takes the harmless ones", async () => {
  const { faults, accepted, inputs } = await fuzzOne(requests, { seed: 2, inputs: 10_000 });
  expect(faults).toEqual([]);
  expect(accepted).toBeGreaterThan(inputs / 10);
});

test("a parser that refuses everything, with the right type of error, fails for every target", async () => {
  for (const target of await fuzzTargets()) {
    const refuse = (): never => {
      throw Object.create(target.refusesWith.prototype);
    };
    const { faults } = await fuzzOne(
      { ...target, next: (mutator) => [target.next(mutator)[0], refuse] },
      { seed: 1, inputs: 10 },
    );
    expect([target.parser, faults[0]]).toEqual([target.parser, expect.stringContaining("valid input was refused")]);
  }
});

test("an error of an undocumented type is reported with its input", async () => {
  const crash = (): never => {
    throw new TypeError("oops");
  };
  const result = await fuzzOne(
    { parser: "x", refusesWith: Refusal, next: () => ["hi", crash] },
    { seed: 1, inputs: 1 },
  );
  expect([result.accepted, result.faults[0]]).toEqual([0, "input 0: oops: aGk="]);
});
