/**
 * Two dishonest holders pool every token and seal that they see, and cut, splice and rewrite them. Whatever an honest
 * agent then accepts must lie within something that an honest agent really gave to one of them.
 */
import { expect, test } from "bun:test";
import type { Grant } from "../../src/authority/grant.ts";
import { appendCaveat, type Token } from "../../src/authority/token.ts";
import { sha256 } from "../../src/identity/keys.ts";
import { Refusal } from "../../src/lib/errors.ts";
import { Mutator } from "../stress/mutator.ts";
import { HUMAN, issuerFor, presentedBy, sealBy, TEN_MINUTES, terms, verifierFor, withHops } from "../support/chains.ts";
import { NOW_SECONDS } from "../support/clock.ts";
import { newAgent, trusting, type Workload } from "../support/pki.ts";

const [origin, relay, first, second] = await Promise.all([
  newAgent("origin.example"),
  newAgent("relay.example"),
  newAgent("first.example"),
  newAgent("second.example"),
]);
const [honest, dishonest] = [
  [origin, relay],
  [first, second],
];
const everyone = [...honest, ...dishonest];
const trust = trusting(everyone);

/** Written without the product's rule for narrowing. */
function isWithin(inner: Grant, outer: Grant): boolean {
  const holds = ([name, limit]: [string, string]): boolean => {
    const value = inner.limits.predicates.get(name);
    return name === "amount_max" || name === "valid_until" ? Number(value) <= Number(limit) : value === limit;
  };
  return inner.rootTokenId === outer.rootTokenId && [...outer.limits.predicates].every(holds);
}

function somePredicates(random: Mutator): string {
  const choices = [`amount_max:${random.below(1200)}`, "action:refund", `valid_until:${NOW_SECONDS + 9000}`];
  return random.pick(["", "", TEN_MINUTES, ...choices]);
}

/** Cuts a token, splices in caveats from others or in anyone's name, and addresses the result. */
function forge(random: Mutator, seen: readonly Grant[], presenter: Workload, receiver: Workload): Token {
  const { root, caveats } = random.pick(seen).token;
  let token: Token = { root, caveats: caveats.slice(0, random.below(2) ? undefined : random.below(caveats.length)) };
  for (let edits = random.below(3); edits > 0; edits--) {
    token = random.below(2)
      ? appendCaveat(token, random.pick(random.pick(seen).token.caveats))
      : withHops(token, [random.pick(everyone), random.pick(dishonest), somePredicates(random)]);
  }
  return withHops(token, [presenter, receiver, somePredicates(random)]);
}

/** The best seals to be had: their own made afresh, and others' from wherever one fits best. */
function sealsFor(random: Mutator, token: Token, seen: readonly Grant[]): string {
  const seals = token.caveats.flatMap(({ creatorHash, mac }, index) => {
    const creator = dishonest.find(({ id }) => sha256(id) === creatorHash);
    if (creator) return sealBy(creator, token, index + 1);
    const sealedHere = seen.filter((grant) => grant.token.caveats.length === index + 1);
    const genuine = sealedHere.find((grant) => grant.token.caveats[index]?.mac.equals(mac));
    if (!genuine && random.below(2)) return random.below(2) ? [] : sealBy(first, token, index + 1);
    return (genuine ?? sealedHere[0])?.seals.split(",").at(-1) ?? [];
  });
  return seals.join(",");
}

/** Plays one game, and counts the chains that were accepted, and those among them that exceed what was given. */
async function play(seed: number, relays: Workload[]): Promise<{ accepted: number; widened: number }> {
  const random = new Mutator(seed);
  const [seen, given]: [Grant[], Grant[]] = [[], []];
  const handOn = (grant: Grant, from: Workload, to: Workload): Grant => {
    const most = Number(grant.limits.predicates.get("amount_max"));
    const narrower = terms(to.id, `amount_max:${most - random.below(most / 4)}`, 300_000);
    const next = issuerFor(from).delegate(grant, narrower, new Map());
    seen.push(next);
    if (dishonest.includes(to)) given.push(next);
    return next;
  };
  for (const task of ["t1", "t2"]) {
    const minted = issuerFor(origin).mint(terms(origin.id, `action:pay,amount_max:1000,task_ref:${task}`), HUMAN);
    handOn(handOn(minted, origin, relay), relay, random.pick(dishonest));
    if (random.below(2)) handOn(minted, origin, first);
  }

  const count = { accepted: 0, widened: 0 };
  for (let move = 0; move < 150; move++) {
    const [presenter, receiver] = [random.pick(dishonest), random.pick(honest)];
    const token = forge(random, seen, presenter, receiver);
    const presented = presentedBy(presenter, token, sealsFor(random, token, seen));
    const grant = await verifierFor(receiver, trust, { relays })
      .verify(presented)
      .catch((error: unknown) => (error instanceof Refusal ? undefined : Promise.reject(error)));
    if (!grant) continue;
    count.accepted++;
    if (!given.some((one) => isWithin(grant, one))) count.widened++;
    else handOn(grant, receiver, random.pick(dishonest));
  }
  return count;
}

test.each([1, 2, 3, 4, 5, 6])("no delegation, truncation or splice widens authority (seed %d)", async (seed) => {
  const { accepted, widened } = await play(seed, []);
  expect(accepted).toBeGreaterThan(5);
  expect(widened).toBe(0);
});

test("the same moves do widen it where the holders are trusted relays, so the model can fail", async () => {
  expect((await play(1, dishonest)).widened).toBeGreaterThan(0);
});
