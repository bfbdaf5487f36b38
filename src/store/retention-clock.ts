import type { Clock } from "../lib/clock.ts";

const TOLERANCE_MS = 2000;

/**
 * Time for deciding when a record may be forgotten. A stepped wall clock is believed only after `distrustMs`; until
 * then records are stamped by the later of the two readings and expired by the earlier, so none goes early.
 */
export class RetentionClock {
  #offset: number;
  #steppedAt: number | undefined;

  constructor(
    private readonly clock: Clock,
    private readonly distrustMs: number,
  ) {
    this.#offset = clock.now() - clock.elapsed();
  }

  earliest(): number {
    return Math.floor(Math.min(this.clock.now(), this.#steady()));
  }

  latest(): number {
    return Math.ceil(Math.max(this.clock.now(), this.#steady()));
  }

  #steady(): number {
    const elapsed = this.clock.elapsed();
    const offset = this.clock.now() - elapsed;
    if (Math.abs(offset - this.#offset) > TOLERANCE_MS) this.#steppedAt ??= elapsed;
    else this.#steppedAt = undefined;
    if (this.#steppedAt === undefined || elapsed - this.#steppedAt > this.distrustMs) {
      this.#offset = offset;
      this.#steppedAt = undefined;
    }
    return elapsed + this.#offset;
  }
}
