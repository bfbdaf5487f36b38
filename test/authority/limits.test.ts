import { expect, test } from "bun:test";
import { type Limits, limitsOf } from "../../src/authority/limits.ts";
import { encodePredicates } from "../../src/authority/predicates.ts";
import { type Hop, rootBy, withHops } from "../support/chains.ts";
import { refusal } from "../support/failures.ts";
import { newAgent } from "../support/pki.ts";

const [a, b] = await Promise.all([newAgent("a.example"), newAgent("b.example")]);

/** Caveats are separated by `|`. The first two are the originator's, and the rest a relay's. */
function limitsAfter(caveats: string): Limits {
  const hops = caveats.split("|").map((predicates, index): Hop => [index < 2 ? a : b, b, predicates]);
  return limitsOf(withHops(rootBy(a), ...hops));
}

test.each([
  ["amount_max:100|amount_max:100|amount_max:99", "amount_max:99"],
  ["amount_max:100||", "amount_max:100"],
  ["amount_min:9|amount_min:10", "amount_min:10"],
  ["valid_from:1||valid_from:2", "valid_from:2"],
  ["valid_until:50|valid_until:40|valid_until:60", "valid_until:40"],
  ["action:quote|action:pay|action:pay", "action:pay"],
])("%s leaves %s", (caveats, expected) => expect(encodePredicates(limitsAfter(caveats).predicates)).toBe(expected));

test.each([
  ["amount_max:99|amount_max:100", "2 tries to widen amount_max from 99 to 100"],
  ["amount_max:9007199254740992||amount_max:9007199254740993", "3 tries to widen amount_max"],
  ["amount_min:10||amount_min:9", "3 tries to widen amount_min"],
  ["valid_from:2|valid_from:1", "2 tries to widen valid_from"],
  ["task_ref:one|task_ref:two", "2 tries to change task_ref"],
  ["action:quote||action:pay", "3 tries to change action"],
  ["||currency:EUR|currency:USD", "4 tries to change currency"],
])("%s is refused", async (caveats, reason) => {
  expect(await refusal(() => limitsAfter(caveats))).toStartWith(`ERR_CHAIN_INVALID: the caveat at hop ${reason}`);
});

test("only the originator's own second caveat may replace a value", async () => {
  const first: Hop = [a, b, "action:quote"];
  const byRelay = withHops(rootBy(a), first, [b, a, "action:pay"]);
  const tooLate = withHops(rootBy(a), first, [a, a], [a, b, "action:pay"]);
  for (const token of [byRelay, tooLate]) expect(await refusal(() => limitsOf(token))).toContain("change action");
});

test("the names that a relay adds are told apart from the originator's", () => {
  expect([...limitsAfter("action:pay||action:pay,amount_max:5,purpose:gift").relayed]).toEqual([
    "amount_max",
    "purpose",
  ]);
  expect(limitsAfter("action:pay|purpose:gift").relayed.size).toBe(0);
});
