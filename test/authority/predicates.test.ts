import { expect, test } from "bun:test";
import { decodePredicates, encodePredicates, isTaskRef, predicatesFromJson } from "../../src/authority/predicates.ts";
import { parseExact } from "../../src/lib/json/exact.ts";
import { refusal } from "../support/failures.ts";

function fromJson(json: string): string {
  const entries = Object.entries(parseExact(json) as object);
  return encodePredicates(predicatesFromJson(entries, (reason) => new Error(reason)));
}

test("predicates are read in any order and written in name order", () => {
  expect(encodePredicates(decodePredicates("purpose:PO #7 é,amount_min:0"))).toBe("amount_min:0,purpose:PO #7 é");
  expect(decodePredicates("").size).toBe(0);
});

test.each(["action", ":pay", "action:", "action:a:b", "action:pay,", "action:pay,action:pay"])(
  "%j is malformed",
  async (text) => expect(await refusal(() => decodePredicates(text))).toStartWith("ERR_TOKEN_FORMAT"),
);

test.each(["01", "-1", "+1", "1.0", "1e3", " 1", "1\n", "١", "9223372036854775808"])(
  "%j is no value for an enforced name",
  async (value) => {
    for (const name of ["amount_max", "amount_min", "valid_from", "valid_until"]) {
      expect(await refusal(() => decodePredicates(`${name}:${value}`))).toStartWith(`ERR_TOKEN_FORMAT: ${name} must`);
    }
  },
);

test("an unknown name is refused, and quoted only if it is a plain word", async () => {
  expect(await refusal(() => decodePredicates("Action:pay"))).toBe("ERR_UNKNOWN_PREDICATE: Action");
  expect(await refusal(() => decodePredicates("<b>:1"))).toBe("ERR_UNKNOWN_PREDICATE");
});

test("an agent's integers keep all 63 bits", () => {
  expect(fromJson('{"hours":-3,"amount_max":9223372036854775807,"amount_min":"5"}')).toBe(
    "amount_max:9223372036854775807,amount_min:5,hours:-3",
  );
});

test.each([
  ['{"amount_max":1.5}', "amount_max must be a whole number"],
  ['{"amount_max":1e30}', "amount_max must be a whole number"],
  ['{"action":true}', "action must be a string or an integer"],
  ['{"amount_max":-1}', "amount_max must be a whole number"],
  ['{"action":"pay,amount_max:9"}', "action must be text without a comma"],
  ['{"action":"\\ud800"}', "action must be text"],
  ['{"a b":"c"}', "a predicate is not a registered"],
])("an agent cannot give %s", (json, reason) => expect(() => fromJson(json)).toThrow(reason));

test("a task reference fits in a header and in a caveat", () => {
  expect(["t", "PO #7", "x".repeat(256)].every(isTaskRef)).toBe(true);
  expect(["", " t", "t ", "t\n", "a,b", "a:b", "é", "x".repeat(257)].filter(isTaskRef)).toEqual([]);
});
