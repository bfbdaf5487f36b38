import { parseAmount } from "../../authority/amounts.ts";
import { isEnforced, widens } from "../../authority/predicates.ts";
import { MAX_CAVEATS } from "../../authority/token.ts";
import { smallest, sum } from "../../store/budget.ts";
import type { RecordedEvent } from "./event.ts";
import { isTrouble, type Outcome, outcomeOf } from "./outcome.ts";

/** A predicate in force after a hop, and what that hop did to it. */
export interface Limit {
  name: string;
  value: string;
  change: "set" | "narrowed" | "changed" | "kept";
  was?: string;
}

/** One delegation from a sender to a receiver, or an attempt at one. */
export interface Hop {
  token_id?: string;
  hop_index?: number;
  time_unix_seconds: number;
  from?: string;
  to?: string;
  /** Absent where no token was made. */
  limits?: Limit[];
  /** Present where the hop's token sets an amount. */
  budget?: HopBudget;
  outcome: Outcome;
  /** The other distinct outcomes of calls under the same token. */
  also: Outcome[];
  /** How often the same attempt was made, if more than once. */
  calls?: number;
  /** `direct`, `sealed` or `vouched`, as the receiver found. */
  custody?: string;
  /** The sender's verdict on the receipt. */
  receipt?: string;
  /** Which sides recorded this hop in their audit files. */
  recorded_by: ("sender" | "receiver")[];
  /** The audit files disagree about this hop's parties or predicates. */
  disputed?: true;
  /** The hop before it is in none of the files. */
  orphaned?: true;
  /** The receiver's agent decided to forward it, and no onward hop is in any of the files. */
  forward_pending?: true;
  children: Hop[];
}

/** Decimal strings. Only `granted` is known until the work ends, and `passed_on` only from the receiver's file. */
export interface HopBudget {
  granted: string;
  passed_on?: string;
  /** What the receiver itself spent. Without `passed_on`, it includes what the receiver passed on. */
  spent?: string;
  returned?: string;
}

export interface Chain {
  root_token_id?: string;
  task_ref?: string;
  /** The identity provider of the person on whose behalf it began. */
  originator_issuer?: string;
  /** Only the originator's own audit file has it. */
  originator_subject?: string;
  originator_status?: string;
  time_unix_seconds: number;
  hops: Hop[];
}

type InForce = ReadonlyMap<string, string>;

function first(
  events: readonly RecordedEvent[],
  read: (event: RecordedEvent) => string | undefined,
): string | undefined {
  return events.map(read).find((value) => value !== undefined);
}

function field(events: readonly RecordedEvent[], name: string): string | undefined {
  return first(events, (event) => event.text(name));
}

/** Unlike the token decoder, this accepts any predicate name, because the file may come from a newer release. */
function limitsAfter(before: InForce, caveat: string): Limit[] {
  const limits = new Map([...before].map(([name, value]): [string, Limit] => [name, { name, value, change: "kept" }]));
  for (const pair of caveat.split(",", 64)) {
    const [, name, value] = /^([^:]+):(.*)$/s.exec(pair) ?? [];
    if (name === undefined || value === undefined || name === "task_ref") continue;
    const was = before.get(name);
    if (was === value || (was !== undefined && name === "valid_until" && widens(name, was, value))) continue;
    const isNarrower = was !== undefined && isEnforced(name) && !widens(name, was, value);
    limits.set(name, { name, value, was, change: was === undefined ? "set" : isNarrower ? "narrowed" : "changed" });
  }
  return [...limits.values()].sort((a, b) => (a.name < b.name ? -1 : 1)).slice(0, 64);
}

/** Merges the sender's and the receiver's records of a hop. The receiver's come first, and no failure is dropped. */
function outcomesOf(events: readonly RecordedEvent[]): Pick<Hop, "outcome" | "also"> {
  const receiverRecorded = events.some((event) => event.isInbound);
  const distinct = new Map<string, Outcome>();
  for (const event of events.toSorted((a, b) => Number(b.isInbound) - Number(a.isInbound))) {
    // A forward that waited has its outcome once either end has recorded more.
    if (event.type === "forward" && events.some(({ type }) => type !== "forward")) continue;
    if (event.isA2aError && !event.isInbound && receiverRecorded) continue;
    const outcome = outcomeOf(event);
    const key = `${outcome.state} ${outcome.code}`;
    if (!distinct.has(key)) distinct.set(key, outcome);
  }
  const all = [...distinct.values()];
  // A sender counts any answer as a delivery, even one that is an A2A error or the agent's refusal.
  const receiverDelivered = events.some((event) => event.isInbound && outcomeOf(event).state === "delivered");
  const isRedundant = ({ state }: Outcome): boolean =>
    state === "delivered" &&
    !receiverDelivered &&
    all.some((other) => other.at === "receiver" || other.state === "settled");
  const [outcome = { state: "delivered" }, ...also] = all.filter((one) => !isRedundant(one));
  return { outcome, also };
}

function hopOf(events: readonly RecordedEvent[], tokenId?: string): Hop {
  const differs = (read: (event: RecordedEvent) => string | undefined): boolean =>
    new Set(events.flatMap((event) => read(event) ?? [])).size > 1;
  const chained = events.filter((event) => event.text("caveat_audience"));
  const isDisputed =
    differs((event) => event.text("caveat_predicates")) ||
    differs((event) => event.sender) ||
    new Set(chained.map((event) => event.receiver)).size > 1;
  return {
    token_id: tokenId,
    hop_index: tokenId ? events.find((event) => event.hopIndex !== undefined)?.hopIndex : undefined,
    time_unix_seconds: events.reduce((least, { timeMs }) => Math.min(least, timeMs), Number.POSITIVE_INFINITY) / 1000,
    from: first(events, (event) => event.sender),
    to: first([...chained, ...events], (event) => event.receiver),
    ...outcomesOf(events),
    custody: field(events, "chain"),
    receipt: field(events, "terminal_attestation_verification"),
    recorded_by: (["sender", "receiver"] as const).filter((end) =>
      events.some((event) => event.isInbound === (end === "receiver")),
    ),
    disputed: isDisputed || undefined,
    children: [],
  };
}

/**
 * Sorts events into those about a token, and attempts that made none, by the token that they would have continued.
 * An `a2a_egress` event names the token that it sent if there was one, and otherwise the one that the agent held.
 */
function sortEvents(events: readonly RecordedEvent[]): {
  tokens: Map<string, RecordedEvent[]>;
  attempts: [string | undefined, RecordedEvent][];
} {
  const sendKey = (event: RecordedEvent): string =>
    `${event.text("token_id")} ${event.actor} ${event.text("destination")}`;
  const dispatched = new Set(events.filter(({ type }) => type === "dispatch").map(sendKey));
  const ofTokens: RecordedEvent[] = [];
  const attempts: [string | undefined, RecordedEvent][] = [];
  for (const event of events.filter(({ type }) => type !== "budget")) {
    const tokenId = event.text("token_id");
    if (tokenId === undefined) attempts.push([event.text("parent_token_id"), event]);
    else if (event.type !== "a2a_egress") ofTokens.push(event);
    else if (!dispatched.has(sendKey(event))) attempts.push([tokenId, event]);
    else if (event.isA2aError) ofTokens.push(event);
  }
  return { tokens: Map.groupBy(ofTokens, (event) => event.text("token_id") ?? ""), attempts };
}

/** The receiver's record counts where there is one, because the sender may never have got the receipt. */
function budgetOf(caveat: string | undefined, settlements: readonly RecordedEvent[]): HopBudget | undefined {
  const granted = parseAmount(/(?:^|,)amount_max:(\d+)/.exec(caveat ?? "")?.[1]);
  if (granted === undefined) return undefined;
  const received = settlements.filter((event) => event.text("side") === "receiver");
  const records = received.length > 0 ? received : settlements.slice(0, 1);
  if (records.length === 0) return { granted: String(granted) };
  const total = (name: string): bigint => sum(records, (event) => parseAmount(event.text(name)) ?? 0n);
  const [cost, passedOn] = [total("amount_spent"), total("amount_passed_on")];
  return {
    granted: String(granted),
    passed_on: received.length > 0 ? String(passedOn) : undefined,
    spent: String(cost - passedOn),
    returned: String(granted - cost),
  };
}

/** A receiver's record is made when its own work ends. What it passes on after that, as a native forward does, is not its spending. */
function countLaterSends({ budget, children }: Hop): void {
  if (budget?.passed_on === undefined || budget.spent === undefined) return;
  const cost = sum(children, (child) =>
    child.budget?.returned === undefined ? 0n : BigInt(child.budget.granted) - BigInt(child.budget.returned),
  );
  const later = smallest(cost - BigInt(budget.passed_on), BigInt(budget.spent));
  if (later <= 0n) return;
  budget.passed_on = String(BigInt(budget.passed_on) + later);
  budget.spent = String(BigInt(budget.spent) - later);
}

/** Puts together the events of one chain, from any number of sidecars. */
export function buildChain(events: readonly RecordedEvent[]): Chain {
  const { tokens, attempts } = sortEvents(events);
  const hops = new Map([...tokens].map(([id, own]) => [id, hopOf(own, id)]));
  const tops: Hop[] = [];
  for (const [id, hop] of hops) {
    const parent = hops.get(field(tokens.get(id) ?? [], "parent_token_id") ?? "");
    const index = hop.hop_index ?? 0;
    // Requiring consecutive hop numbers stops a forged file from making a cycle or an unbounded tree.
    const follows = parent?.hop_index === index - 1 && index > 1 && index <= MAX_CAVEATS;
    if (!follows && index > 1) hop.orphaned = true;
    (follows ? parent.children : tops).push(hop);
  }
  const alike = Map.groupBy(attempts, ([parentId, event]) =>
    JSON.stringify([parentId, event.type, event.sender, event.receiver, outcomeOf(event)]),
  );
  for (const same of alike.values()) {
    const hop = { ...hopOf(same.map(([, event]) => event)), calls: same.length > 1 ? same.length : undefined };
    (hops.get(same[0]?.[0] ?? "")?.children ?? tops).push(hop);
  }

  const settlements = Map.groupBy(
    events.filter(({ type }) => type === "budget"),
    (event) => event.text("token_id"),
  );
  const fillLimits = (siblings: Hop[], before: InForce): void => {
    siblings.sort((a, b) => a.time_unix_seconds - b.time_unix_seconds);
    for (const hop of siblings) {
      const caveat = field(tokens.get(hop.token_id ?? "") ?? [], "caveat_predicates");
      hop.limits = caveat === undefined ? undefined : limitsAfter(before, caveat);
      hop.budget = budgetOf(caveat, settlements.get(hop.token_id) ?? []);
      fillLimits(hop.children, hop.limits ? new Map(hop.limits.map(({ name, value }) => [name, value])) : before);
    }
  };
  fillLimits(tops, new Map());
  for (const [id, hop] of hops) {
    countLaterSends(hop);
    const isForwarded = tokens
      .get(id)
      ?.some((event) => event.isInbound && event.text("agent_decision_action") === "forward");
    if (isForwarded && hop.children.length === 0) hop.forward_pending = true;
  }
  return {
    root_token_id: field(events, "root_token_id"),
    task_ref: field(events, "task_ref") ?? field(events, "task_id"),
    originator_issuer: field(events, "originator_issuer"),
    originator_subject: field(events, "originator_subject"),
    originator_status: field(events, "originator_status"),
    time_unix_seconds: (events[0]?.timeMs ?? 0) / 1000,
    hops: tops,
  };
}

export function allHops(hops: readonly Hop[]): Hop[] {
  return hops.flatMap((hop) => [hop, ...allHops(hop.children)]);
}

export function hasTrouble({ outcome, also, receipt, disputed }: Hop): boolean {
  return [outcome, ...also].some(isTrouble) || (receipt ?? "verified") !== "verified" || disputed === true;
}
