import type { Clock } from "../lib/clock.ts";
import type { Log } from "../telemetry/log.ts";
import { LIMITS, type Limit, type LimitName } from "./catalogue.ts";

/** A limit is near once this share of it is in use. */
export const NEAR = 0.8;
/** That share of the three quarters which one organization gets of a shared limit. */
const NEAR_IF_SHARED = 0.6;
/** A peak is reported for this long, so that a burst between two scrapes is seen. */
const PEAK_MS = 60_000;
const LOG_EVERY_MS = 600_000;
/** For a limit that each of many holders has, only this many of the fullest are reported. */
export const MAX_REPORTED_HOLDERS = 10;

/** How much of one limit is in use. */
export interface Usage {
  name: LimitName;
  used: number | bigint;
  limit: number | bigint;
  /** Whose share this is, with its preposition, as in "of key:webshop". Absent where the limit is not divided. */
  holder?: string;
  /** Replaces the catalogue's setting. */
  setting?: string;
}

export function ratioOf({ used, limit }: Usage): number {
  return limit > 0 ? Number(used) / Number(limit) : 0;
}

export function isNear(usage: Usage): boolean {
  const { isShared }: Limit = LIMITS[usage.name];
  return ratioOf(usage) >= (isShared ? NEAR_IF_SHARED : NEAR);
}

export function describeUsage({ name, used, limit, holder, setting }: Usage): string {
  const known: Limit = LIMITS[name];
  const source = setting ?? known.setting ?? "a fixed limit";
  const share = known.isShared ? "; one organization may get only three quarters" : "";
  return `${known.counts}${holder ? ` ${holder}` : ""}: ${used} of ${limit} (${source}${share}).`;
}

/**
 * Knows how full each limit of one agent, or of the site, is. The log, the metrics, `status` and `doctor` all read this.
 *
 * To add a limit, name it in `catalogue.ts`. If its use can be read from a store or a counter, read it in
 * `agent/usage.ts` or `host/usage.ts`. If only the code that enforces it knows its use, call `note` there.
 */
export class UsageMonitor {
  readonly #peaks = new Map<LimitName, { usage: Usage; ratio: number; until: number }>();
  #measured: readonly Usage[] = [];
  readonly #quietUntil = new Map<LimitName, number>();

  constructor(
    private readonly log: Log,
    private readonly clock: Clock,
  ) {}

  /** Reports the use at this moment. It is cheap enough for every call, and keeps one peak for each limit. */
  note(usage: Usage): void {
    const [ratio, now, peak] = [ratioOf(usage), this.clock.elapsed(), this.#peaks.get(usage.name)];
    if (peak && ratio < peak.ratio && now < peak.until) return;
    this.#peaks.set(usage.name, { usage, ratio, until: now + PEAK_MS });
    this.#warn(usage);
  }

  /** Replaces the last measurement of the stores. For the limits that it names, it also replaces what was noted. */
  setMeasured(usages: readonly Usage[]): void {
    this.#measured = usages.toSorted((a, b) => ratioOf(b) - ratioOf(a));
    for (const usage of this.#measured) {
      this.#peaks.delete(usage.name);
      this.#warn(usage);
    }
  }

  /** The use of every limit that has been measured or was noted lately. */
  current(): Usage[] {
    const now = this.clock.elapsed();
    const noted = [...this.#peaks.values()].filter(({ until }) => now < until).map(({ usage }) => usage);
    const isNoted = ({ name, holder }: Usage): boolean =>
      noted.some((other) => other.name === name && other.holder === holder);
    return [...noted, ...this.#measured.filter((usage) => !isNoted(usage))];
  }

  /** One entry for each limit in a while, however many holders are near it, so that callers cannot flood the log. */
  #warn(usage: Usage): void {
    if (!isNear(usage) || this.clock.elapsed() < (this.#quietUntil.get(usage.name) ?? 0)) return;
    this.#quietUntil.set(usage.name, this.clock.elapsed() + LOG_EVERY_MS);
    this.log.warn("a limit is near", {
      limit: usage.name,
      use: describeUsage(usage),
      advice: LIMITS[usage.name].advice,
    });
  }
}
