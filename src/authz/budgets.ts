import { type Result, reportedTask } from "../a2a/reply.ts";
import type { SendRequest } from "../a2a/request.ts";
import { amountIn, grantedAmount, parseAmount } from "../authority/amounts.ts";
import type { Grant } from "../authority/grant.ts";
import type { ActionClass, PeriodBudget } from "../authority/issuer.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import { decodePredicates, type Predicates } from "../authority/predicates.ts";
import { tokenId } from "../authority/token.ts";
import { sha256 } from "../identity/keys.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import type { Funding } from "../store/ledger-change.ts";
import type { Account } from "../store/ledger-rows.ts";

/** The key in a message's or a task's metadata under which an agent reports what it spent. */
const SPENT_KEY = "aac/spent";

/** The account of the present period. Periods are counted from the Unix epoch, so a day starts at midnight UTC. */
export function periodAccount(holder: string, { limit, periodMs }: PeriodBudget, nowMs: number): Account {
  const index = Math.floor(nowMs / periodMs);
  return { name: `${holder} ${periodMs} ${index}`, limit, expiresAt: (index + 1) * periodMs };
}

/** The money that a chain brings: its amount, and an account for each hop that limits it. */
export function chainFunding(
  { token, limits, rootTokenId }: Grant,
  self: SpiffeId,
): Omit<Funding, "requestHash"> | undefined {
  const ceiling = grantedAmount(limits);
  if (ceiling === undefined) return undefined;
  const expiresAt = (token.root.issuedAt + MAX_CHAIN_SECONDS) * 1000;
  // A hop without an amount of its own needs no account, as the hop that it inherits from counts at least as much.
  const hops = token.caveats.map(({ predicates }, index): Account | undefined => {
    const limit = amountIn(decodePredicates(predicates));
    return limit === undefined ? undefined : { name: tokenId(token, index + 1), limit, expiresAt };
  });
  const from = (first: number): Account[] => hops.slice(first).filter((account) => account !== undefined);
  const selfHash = sha256(self);
  const own = token.caveats.findLastIndex(({ creatorHash }) => creatorHash === selfHash);
  const returning = hops[own] && { tokenId: tokenId(token, own + 1), accounts: from(own) };
  return { rootTokenId, ceiling, accounts: from(0), returning };
}

/** The limits of a caller that has this class. With a period's budget and no amount, one message may take all of it. */
export function callerPredicates({ predicates, budget }: ActionClass): Predicates {
  return budget && !predicates.has("amount_max")
    ? new Map(predicates).set("amount_max", String(budget.limit))
    : predicates;
}

/** The money that a caller without a chain brings to each message, by the class that the operator gave it. */
export function classFunding(
  owner: string,
  terms: ActionClass | undefined,
  nowMs: number,
): Omit<Funding, "requestHash"> | undefined {
  const ceiling = terms && amountIn(callerPredicates(terms));
  return ceiling === undefined
    ? undefined
    : { ceiling, accounts: terms?.budget ? [periodAccount(owner, terms.budget, nowMs)] : [] };
}

export function mentionsSpending({ params }: SendRequest): boolean {
  return [params.metadata, params.message.metadata].some((metadata) => metadata && SPENT_KEY in metadata);
}

/** What a final result says that the agent spent. Where it says so twice the larger counts, and a malformed one voids all. */
export function spentInMetadata(result: Result): bigint | undefined {
  const places = [result.message, result.task, result.statusUpdate, reportedTask(result)?.status.message];
  const reports = places.flatMap((place) =>
    place?.metadata && SPENT_KEY in place.metadata ? [parseAmount(place.metadata[SPENT_KEY])] : [],
  );
  if (reports.length === 0 || reports.includes(undefined)) return undefined;
  return (reports as bigint[]).sort((a, b) => Number(b - a))[0];
}
