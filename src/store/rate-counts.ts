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
}

export interface RateCounts {
  /** Adds one to every bucket, or to none if one is full. Then it says which, and for how long. */
  charge(buckets: readonly Bucket[]): Promise<{ full: Bucket; waitMs: number } | undefined>;
}

/** Counts in this process. An organization's callers beyond the first thousand in a window share one bucket. */
export class MemoryRateCounts implements RateCounts {
  readonly #windows = new Map<string, { used: number; endsAt: number; group: string | undefined }>();
  readonly #groupSizes = new Map<string, number>();
  #sweepAt = 0;

  constructor(private readonly clock: Clock) {}

  get size(): number {
    return this.#windows.size;
  }

  async charge(buckets: readonly Bucket[]): Promise<{ full: Bucket; waitMs: number } | undefined> {
    const now = this.clock.elapsed();
    if (now >= this.#sweepAt) this.#sweep(now);
    const charges = buckets.map((bucket) => {
      const key = this.#keyOf(bucket);
      const window = this.#windows.get(key);
      return { bucket, key, known: window !== undefined, window: window && now < window.endsAt ? window : undefined };
    });
    const [longest] = charges
      .flatMap(({ bucket, window }) =>
        window && window.used >= bucket.count ? [{ full: bucket, waitMs: window.endsAt - now }] : [],
      )
      .sort((a, b) => b.waitMs - a.waitMs);
    if (longest) return longest;
    for (const { bucket, key, known, window } of charges) {
      if (window) window.used++;
      else this.#windows.set(key, { used: 1, endsAt: now + bucket.windowMs, group: bucket.group });
      if (!known) this.#resize(bucket.group, 1);
    }
    return undefined;
  }

  #keyOf({ key, group }: Bucket): string {
    const crowded = group !== undefined && (this.#groupSizes.get(group) ?? 0) >= MAX_CALLERS_PER_ORGANIZATION;
    return crowded && !this.#windows.has(key) ? `others ${group}` : key;
  }

  #resize(group: string | undefined, by: number): void {
    if (group !== undefined) this.#groupSizes.set(group, (this.#groupSizes.get(group) ?? 0) + by);
  }

  #sweep(now: number): void {
    this.#sweepAt = now + SWEEP_MS;
    for (const [key, { endsAt, group }] of this.#windows) {
      if (now >= endsAt && this.#windows.delete(key)) this.#resize(group, -1);
    }
  }
}
