import type { Clock } from "../lib/clock.ts";
import type { Audit } from "./audit.ts";

const PERIOD_MS = 60_000;
/** In each period, this many refusals get events of their own. */
const IN_FULL = 100;
/** So do the first few with each code, so that a flood of one kind cannot hide another. */
const IN_FULL_PER_CODE = 3;

/** Bounds what strangers can write to the audit: past a rate, their refusals are only counted, by code. */
export class AnonymousRefusals {
  #periodEnds = 0;
  #inPeriod = 0;
  readonly #inPeriodByCode = new Map<string, number>();
  readonly #counted = new Map<string, { count: number; sinceMs: number }>();

  constructor(
    private readonly audit: Audit,
    private readonly clock: Clock,
  ) {}

  /** Takes note of one refusal. True means that it was counted, and must get no event of its own. */
  absorbs(code: string): boolean {
    if (this.clock.elapsed() >= this.#periodEnds) {
      [this.#periodEnds, this.#inPeriod] = [this.clock.elapsed() + PERIOD_MS, 0];
      this.#inPeriodByCode.clear();
    }
    const ofCode = (this.#inPeriodByCode.get(code) ?? 0) + 1;
    this.#inPeriodByCode.set(code, ofCode);
    if (++this.#inPeriod <= IN_FULL || ofCode <= IN_FULL_PER_CODE) return false;
    this.#counted.getOrInsertComputed(code, () => ({ count: 0, sinceMs: this.clock.now() })).count++;
    return true;
  }

  /** Writes one event for each code that was counted since the last call. */
  async flush(): Promise<void> {
    const counted = [...this.#counted];
    this.#counted.clear();
    if (counted.length === 0) return;
    await this.audit.record(
      ...counted.map(([code, { count, sinceMs }]) => ({
        event_type: "refusals" as const,
        result: "rejected" as const,
        error_category: code,
        count,
        since_unix_seconds: sinceMs / 1000,
      })),
    );
  }
}
