import { expect, test } from "bun:test";
import { type Grant, isLoop } from "../../src/authority/grant.ts";
import { Issuer } from "../../src/authority/issuer.ts";
import { expiryOf } from "../../src/authority/limits.ts";
import { decodePredicates } from "../../src/authority/predicates.ts";
import { HUMAN, issuerFor, presentedBy, terms, verifierFor } from "../support/chains.ts";
import { NOW_SECONDS as NOW, TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { newAgent, trusting, type Workload } from "../support/pki.ts";

const [a, b, c] = await Promise.all([newAgent("a.example"), newAgent("b.example", "ES256"), newAgent("c.example")]);
const minted = issuerFor(a).mint(terms(a.id, "action:pay,amount_max:100"), HUMAN);

function pass(grant: Grant, from: Workload, to: Workload, destination = "", additional = ""): Grant {
  return issuerFor(from).delegate(grant, terms(to.id, destination), decodePredicates(additional));
}

test("a receiver reads a relayed chain as its sender made it", async () => {
  const sent = pass(pass(minted, a, b, "amount_max:90", "task_ref:t1"), b, c, "", "amount_max:5,purpose:gift");
  const received = await verifierFor(c, trusting([a, b])).verify(presentedBy(b, sent.token, sent.seals));
  expect(received).toMatchObject({
    ...sent,
    presenter: b.id,
    anchor: b.organization.ca.certificate,
    provenance: "sealed",
  });
  expect(received.limits.predicates.get("amount_max")).toBe("5");
});

test("every mint has its own root id and human hash", () => {
  const again = issuerFor(a).mint(terms(a.id, "action:pay,amount_max:100"), HUMAN);
  expect(again.rootTokenId).not.toBe(minted.rootTokenId);
  expect(again.token.root.humanHash).not.toBe(minted.token.root.humanHash);
});

test("expiry is the earliest of the term, the parent's, a stated one and 24 hours, in whole seconds", () => {
  const life = (grant: Grant): number => expiryOf(grant.limits) - NOW;
  const mint = (predicates: string, ms: number): Grant => issuerFor(a).mint(terms(a.id, predicates, ms), HUMAN);
  expect(life(mint("", 1500))).toBe(1);
  expect(life(mint("", 7 * 86_400_000))).toBe(86_400);
  expect(life(mint(`valid_until:${NOW + 5}`, 600_000))).toBe(5);
  expect(life(pass(mint("", 9000), a, b))).toBe(9);
  expect(life(pass(minted, a, b, "", `valid_until:${NOW + 7}`))).toBe(7);
});

test.each([
  ["widen amount_max", "amount_max:101", ""],
  ["widen amount_max", "amount_max:50", "amount_max:60"],
  ["change action", "", "action:refund"],
  ["change currency", "currency:EUR", "currency:USD"],
  ["widen valid_until", "", `valid_until:${NOW + 601}`],
  ["already have expired", "", `valid_until:${NOW}`],
])("nothing is signed that would %s (%s, then %s)", async (reason, destination, additional) => {
  expect(await refusal(() => pass(minted, a, b, destination, additional))).toMatch(
    new RegExp(`^ERR_CHAIN_INVALID: candidate delegation refused: .*${reason}`),
  );
});

test("a destination replaces its class's value, but not a continued chain's", async () => {
  const first = pass(minted, a, b, "action:quote");
  expect(first.limits.predicates.get("action")).toBe("quote");
  expect(await refusal(() => pass(first, b, c, "action:pay"))).toContain("change action");
});

test("a chain stops growing before it outgrows a receiver's headers", async () => {
  let grant = minted;
  const grow = (): void => {
    for (let hop = 0; hop < 200; hop++) grant = pass(grant, a, a);
  };
  expect(await refusal(grow)).toContain("128 caveats or 64 KiB");
  expect(JSON.stringify(issuerFor(a).present(grant, "https://b.example/a2a/v1")).length).toBeLessThan(65_536);
});

test("minting without a root key names the setting", async () => {
  const issuer = new Issuer({ tenantId: "", keyId: "", rootKey: undefined, identity: a, clock: new TestClock() });
  expect(await refusal(() => issuer.mint(terms(a.id), HUMAN))).toMatch(/^ERR_CONFIG_ERROR: .*tenant.signing_key_file/);
});

test("a chain may come back, but a repeated step or too many steps is a loop", () => {
  const back = pass(pass(minted, a, b), b, a);
  expect([isLoop(back, 2), isLoop(pass(back, a, c), 3)]).toEqual([false, false]);
  expect([isLoop(pass(back, a, b), 8), isLoop(pass(back, a, c), 2)]).toEqual([true, true]);
});
