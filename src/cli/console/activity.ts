import type { RecordedEvent } from "../audit/event.ts";
import { chainKeyOf } from "../audit/gather.ts";
import { outcomeOf } from "../audit/outcome.ts";
import { buildChain, type Chain } from "../audit/tree.ts";

/** The periods that the charts can show, each as a number of equal steps that end now. */
export const PERIODS = {
  "15m": { label: "15 minutes", steps: 30, stepMs: 30_000 },
  "1h": { label: "hour", steps: 30, stepMs: 120_000 },
  "24h": { label: "24 hours", steps: 48, stepMs: 1_800_000 },
} as const;
export type Period = keyof typeof PERIODS;

const MAX_CHAINS = 500;
const MAX_EVENTS_PER_CHAIN = 400;
const MAX_PAIRS_PER_STEP = 200;
const MAX_NAMES = 100_000;
/** Latencies are counted in classes that each reach this much further than the last, which bounds a percentile's error. */
const LATENCY_RATIO = 1.05;

export interface Counts {
  calls: number;
  refused: number;
  failed: number;
}

/** The calls from one party to another. A caller that was refused before it was identified has no name. */
export interface Pair extends Counts {
  from: string | undefined;
  to: string | undefined;
}

interface CountedCall extends Pair {
  latencyMs: number | undefined;
}

function addTo(total: Counts, { calls, refused, failed }: Counts): void {
  total.calls += calls;
  total.refused += refused;
  total.failed += failed;
}

/** The calls of some span of time. */
export class Tally implements Counts {
  calls = 0;
  refused = 0;
  failed = 0;
  readonly pairs = new Map<string, Pair>();
  readonly #latencies = new Map<number, number>();

  count(call: CountedCall): void {
    addTo(this, call);
    if (this.pairs.size < MAX_PAIRS_PER_STEP || this.pairs.has(keyOf(call))) this.#addPair(call);
    if (call.latencyMs === undefined) return;
    this.#addLatencies(Math.round(Math.log(Math.max(call.latencyMs, 0.01)) / Math.log(LATENCY_RATIO)), 1);
  }

  include(other: Tally): this {
    addTo(this, other);
    for (const pair of other.pairs.values()) this.#addPair(pair);
    for (const [latencyClass, count] of other.#latencies) this.#addLatencies(latencyClass, count);
    return this;
  }

  /** The time in milliseconds within which this share of the answered calls was answered. */
  latency(share: number): number | undefined {
    const classes = [...this.#latencies].sort(([a], [b]) => a - b);
    let left = share * classes.reduce((total, [, count]) => total + count, 0);
    for (const [latencyClass, count] of classes) {
      left -= count;
      if (left <= 0) return LATENCY_RATIO ** latencyClass;
    }
    return undefined;
  }

  #addPair(pair: Pair): void {
    const { from, to } = pair;
    addTo(this.pairs.getOrInsert(keyOf(pair), { from, to, calls: 0, refused: 0, failed: 0 }), pair);
  }

  #addLatencies(latencyClass: number, count: number): void {
    this.#latencies.set(latencyClass, (this.#latencies.get(latencyClass) ?? 0) + count);
  }
}

function keyOf({ from, to }: Pair): string {
  return `${from} ${to}`;
}

/** An A2A call has a chain event beside its own. Only a native call has nothing but its chain event. */
function isCall(event: RecordedEvent): boolean {
  if (["a2a_ingress", "a2a_egress", "refusals"].includes(event.type)) return true;
  const isDecided = event.text("agent_decision_action") !== undefined;
  return event.type === "receive"
    ? isDecided || event.text("request_id") !== undefined
    : event.type === "dispatch" && isDecided;
}

/** What the console has learned from audit events: calls over time, and the newest chains. Its memory is bounded. */
export class Activity {
  /** The time of the oldest event, in Unix milliseconds. */
  oldest = Number.POSITIVE_INFINITY;
  readonly #steps = new Map(Object.keys(PERIODS).map((period) => [period as Period, new Map<number, Tally>()]));
  /** The most recently active chain is last. */
  readonly #chains = new Map<string, { events: RecordedEvent[]; built?: Chain }>();
  /** The agents whose own record of what they receive is among the events. */
  readonly #receivers = new Set<string>();
  /** The SPIFFE ID behind each sender's name for a destination. */
  readonly #audiences = new Map<string, string>();

  add(event: RecordedEvent, nowMs: number): void {
    this.oldest = Math.min(this.oldest, event.timeMs);
    this.#addToChain(event);
    const call = this.#callOf(event);
    if (!call) return;
    for (const [period, tallies] of this.#steps) {
      const { steps, stepMs } = PERIODS[period];
      const [step, last] = [Math.floor(event.timeMs / stepMs), Math.floor(nowMs / stepMs)];
      if (step <= last - steps || step > last + 1) continue;
      if (!tallies.has(step)) for (const old of tallies.keys()) if (old <= last - steps) tallies.delete(old);
      tallies.getOrInsertComputed(step, () => new Tally()).count(call);
    }
  }

  /** Each step of the period with the time at which it starts, oldest first. */
  series(period: Period, nowMs: number): { startMs: number; tally: Tally }[] {
    const { steps, stepMs } = PERIODS[period];
    const first = Math.floor(nowMs / stepMs) - steps + 1;
    return Array.from({ length: steps }, (_, index) => ({
      startMs: (first + index) * stepMs,
      tally: this.#steps.get(period)?.get(first + index) ?? new Tally(),
    }));
  }

  /** The chains with their keys, the one that began last first. */
  chains(): [key: string, chain: Chain][] {
    const all = [...this.#chains].map(([key, kept]): [string, Chain] => {
      kept.built ??= buildChain(kept.events);
      return [key, kept.built];
    });
    return all.sort(([, a], [, b]) => b.time_unix_seconds - a.time_unix_seconds);
  }

  #addToChain(event: RecordedEvent): void {
    const key = chainKeyOf(event);
    if (key === undefined) return;
    const events = this.#chains.get(key)?.events ?? [];
    // A long task is polled many times. Past the limit, the newest events replace each other and the first ones stay.
    if (events.length >= MAX_EVENTS_PER_CHAIN) events.splice(MAX_EVENTS_PER_CHAIN / 2, 1);
    events.push(event);
    this.#chains.delete(key);
    this.#chains.set(key, { events });
    if (this.#chains.size > MAX_CHAINS) this.#chains.delete(this.#chains.keys().next().value as string);
  }

  #callOf(event: RecordedEvent): CountedCall | undefined {
    const { actor = "", isInbound, isFailure } = event;
    const [destination, audience] = [`${actor} ${event.text("destination")}`, event.text("caveat_audience")];
    if (event.type === "dispatch" && audience && this.#audiences.size < MAX_NAMES)
      this.#audiences.set(destination, audience);
    if (isInbound && this.#receivers.size < MAX_NAMES) this.#receivers.add(actor);
    if (!isCall(event)) return undefined;
    const to = isInbound ? actor : (this.#audiences.get(destination) ?? event.receiver);
    // A call that both of its ends have recorded counts once, as its receiver saw it.
    if (!isInbound && this.#receivers.has(to ?? "") && (!isFailure || event.peerCode)) return undefined;
    const { state } = outcomeOf(event);
    const calls = event.count;
    const [refused, failed] = [
      state === "refused" || state === "declined" ? calls : 0,
      state === "failed" || state === "uncertain" ? calls : 0,
    ];
    return {
      from: event.sender,
      to: to || undefined,
      calls,
      refused,
      failed,
      latencyMs: isFailure ? undefined : event.latencyMs,
    };
  }
}
