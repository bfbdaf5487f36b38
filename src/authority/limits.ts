import { Refusal } from "../lib/errors.ts";
import { decodePredicates, isEnforced, type Predicates, widens } from "./predicates.ts";
import type { Token } from "./token.ts";

export const MAX_CHAIN_SECONDS = 86_400;
const CLOCK_TOLERANCE_SECONDS = 30;

/** What a chain allows after all of its caveats. */
export interface Limits {
  /** Every predicate in force. Each one that the sidecar enforces has its narrowest value. */
  predicates: Predicates;
  /** The unenforced names that someone other than the originator added. */
  relayed: ReadonlySet<string>;
}

export const NO_LIMITS: Limits = { predicates: new Map(), relayed: new Set() };

/** Why a caveat may not change this predicate from `current` to `next`, or undefined if it may. */
export function conflict(name: string, current: string | undefined, next: string): string | undefined {
  if (current === undefined || current === next) return undefined;
  if (!isEnforced(name)) return `change ${name}`;
  return widens(name, current, next) ? `widen ${name} from ${current} to ${next}` : undefined;
}

/** The one rule for adding a caveat, which senders apply before they sign and receivers apply to what arrives. */
export function narrow(limits: Limits, caveat: Predicates, hop: number, byOriginator: boolean): Limits {
  const predicates = new Map(limits.predicates);
  const relayed = byOriginator ? limits.relayed : new Set(limits.relayed);
  for (const [name, value] of caveat) {
    const current = predicates.get(name);
    const replaceable = hop === 2 && byOriginator && !isEnforced(name) && name !== "task_ref";
    const problem = replaceable ? undefined : conflict(name, current, value);
    if (problem && name === "valid_until") continue;
    if (problem) throw new Refusal("ERR_CHAIN_INVALID", `the caveat at hop ${hop} tries to ${problem}`);
    if (current === undefined && !byOriginator && (!isEnforced(name) || name === "amount_max"))
      (relayed as Set<string>).add(name);
    predicates.set(name, value);
  }
  return { predicates, relayed };
}

/** Whether the first `hop` caveats are all the originator's. */
export function isAllByOriginator({ root, caveats }: Token, hop: number): boolean {
  for (let index = 0; index < hop; index++) if (caveats[index]?.creatorHash !== root.workloadHash) return false;
  return true;
}

export function limitsOf(token: Token): Limits {
  return token.caveats.reduce(
    (limits, { predicates }, index) =>
      narrow(limits, decodePredicates(predicates), index + 1, isAllByOriginator(token, index + 1)),
    NO_LIMITS,
  );
}

/** Unix seconds; infinite for a chain that sets no expiry. */
export function expiryOf({ predicates }: Limits): number {
  return Number(predicates.get("valid_until") ?? Number.POSITIVE_INFINITY);
}

export function checkTimes({ root }: Token, limits: Limits, nowMs: number): void {
  const now = nowMs / 1000;
  const expiry = expiryOf(limits);
  if (expiry > root.issuedAt + MAX_CHAIN_SECONDS) {
    throw new Refusal("ERR_CHAIN_INVALID", "a chain needs a valid_until within 24 hours of its root's issue");
  }
  if (now >= expiry) {
    throw new Refusal("ERR_TOKEN_EXPIRED", `it expired ${Math.floor(now - expiry)} s ago by the receiver's clock`);
  }
  const early = Math.max(root.issuedAt, Number(limits.predicates.get("valid_from") ?? 0)) - Math.floor(now);
  if (early > CLOCK_TOLERANCE_SECONDS) {
    throw new Refusal(
      "ERR_CHAIN_INVALID",
      `it is not valid yet: its issue time or valid_from is ${early} s ahead of the receiver's clock`,
    );
  }
}
