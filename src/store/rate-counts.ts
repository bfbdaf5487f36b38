import { type Clock, parseDuration } from "../lib/clock.ts";

export const MAX_CALLERS_PER_ORGANIZATION = 1000;
const SWEEP_MS = 10_000;

export interface Rate {
  count: number;
  windowMs: number;
}

export const RATE_HINT = "a count and a period, such as 60/m, 300/h or 10/5s";

export function parseRate(text: string): Rate | undefined {
  const [, count, length, unit] = /^([1-9]\d{0,8})\/(\d*)([smhd])$/.exec(text) ?? [];
  const windowMs = parseDuration(`${length || 1}${unit}`);
  return windowMs === undefined ? undefined : { count: Number(count), windowMs };
}

/** One counter that a message is charged to. Its window starts with its first message. */
export interface Bucket extends Rate {
  /** The setting that a refusal names. */
  setting: string;
  key: string;
  /** The organization of a caller's bucket. Stores bound the number of buckets that one organization can open. */
  group?: string;
  /** Is told how many messages the window holds once this one is counted. */
  onCharged?(used: number): void;
}

/** The bucket that refused a message, and how long it stays full. */
export interface Full {
  full: Bucket;
  waitMs: number;
}

export interface RateCounts {
  /** Adds one to every bucket, or to none if one is full. */
  charge(buckets: readonly Bucket[]): Promise<Full | undefined>;
}

/** A window that ends this much later than a new one would was begun by a clock that was ahead, and no longer counts. */
export const MAX_WINDOW_SKEW_MS = 30_000;

/** What a bucket has counted in its current period. */
export interface Window {
  used: number;
  endsAt: number;
  group: string | undefined;
}

/** The windows by their keys, and how many of them each organization has. */
interface Counters {
  windows: Map<string, Window>;
  groupSizes: Map<string, number>;
}

/** An organization's callers beyond the first thousand in a period share one window. */
export function windowKey({ key, group }: Bucket, isCrowdedOut: boolean): string {
  return isCrowdedOut && group !== undefined ? `others ${group}` : key;
}

/** The rule of `RateCounts.charge`, for counters that are in memory or were read into it. */
export function chargeWindows(
  { windows, groupSizes }: Counters,
  buckets: readonly Bucket[],
  now: number,
): Full | undefined {
  const charges = buckets.map((bucket) => {
    const isCrowded = (groupSizes.get(bucket.group ?? "") ?? 0) >= MAX_CALLERS_PER_ORGANIZATION;
    const key = windowKey(bucket, isCrowded && !windows.has(bucket.key));
    const window = windows.get(key);
    const isOpen = window && now < window.endsAt && window.endsAt <= now + bucket.windowMs + MAX_WINDOW_SKEW_MS;
    return { bucket, key, known: window !== undefined, window: isOpen ? window : undefined };
  });
  const [longest] = charges
    .flatMap(({ bucket, window }) =>
      window && window.used >= bucket.count ? [{ full: bucket, waitMs: window.endsAt - now }] : [],
    )
    .sort((a, b) => b.waitMs - a.waitMs);
  if (longest) return longest;
  for (const { bucket, key, known, window } of charges) {
    const { group, windowMs } = bucket;
    if (window) window.used++;
    else windows.set(key, { used: 1, endsAt: now + windowMs, group });
    bucket.onCharged?.(window?.used ?? 1);
    if (!known && group !== undefined) groupSizes.set(group, (groupSizes.get(group) ?? 0) + 1);
  }
  return undefined;
}

/** Counts in this process. */
export class MemoryRateCounts implements RateCounts {
  readonly #counters: Counters = { windows: new Map(), groupSizes: new Map() };
  #sweepAt = 0;

  constructor(private readonly clock: Clock) {}

  get size(): number {
    return this.#counters.windows.size;
  }

  async charge(buckets: readonly Bucket[]): Promise<Full | undefined> {
    const now = this.clock.elapsed();
    if (now >= this.#sweepAt) this.#sweep(now);
    return chargeWindows(this.#counters, buckets, now);
  }

  #sweep(now: number): void {
    const { windows, groupSizes } = this.#counters;
    this.#sweepAt = now + SWEEP_MS;
    for (const [key, { endsAt, group }] of windows) {
      if (now >= endsAt && windows.delete(key) && group !== undefined)
        groupSizes.set(group, (groupSizes.get(group) ?? 0) - 1);
    }
  }
}
