import type { Clock } from "../lib/clock.ts";

const TOLERANCE_MS = 500;
const MAX_SETTINGS = 256;

/** From the running time `since`, the wall clock read the running time plus `offset`. */
interface Setting {
  since: number;
  offset: number;
}

/** How long the site has run in all, on the monotonic clock, and each setting that its wall clock had meanwhile. */
export interface ClockHistory {
  runningMs: number;
  settings: readonly Setting[];
}

/**
 * Time for whatever cannot be undone: forgetting a record, denying an approval or giving work up. The wall clock may
 * refuse a call, because that ends when the clock is corrected, but it never decides these alone. A span of time has
 * passed only once it has by every setting that the clock had during that span. A clock that jumps ahead, even between
 * two runs, therefore ends nothing early. The price is that time in which the site did not run counts late.
 */
export class RetentionClock {
  #settings: Setting[] = [];
  #ranBeforeMs = 0;
  /** The shared database's time less the elapsed time, where replicas share one. */
  #sharedOffset: number | undefined;

  constructor(private readonly clock: Clock) {
    this.#read();
  }

  /** The time to put on a record. */
  latest(): number {
    const { wall, shared } = this.#read();
    return Math.ceil(Math.max(wall, shared));
  }

  /** The earliest that it can be now, for a record that was written at most `spanMs` before it expires. */
  earliest(spanMs: number): number {
    let { running, offset } = this.#read();
    const settings = this.#settings;
    for (let at = settings.length - 1; at > 0 && (settings[at] as Setting).since > running - spanMs; at--)
      offset = Math.min(offset, (settings[at - 1] as Setting).offset);
    return Math.round(running + offset);
  }

  /** A record with an earlier time than this is surely `ageMs` old. */
  cutoff(ageMs: number): number {
    return this.earliest(ageMs) - ageMs;
  }

  /** Whether a deadline that was set at `setAt` has surely come. */
  hasPassed(deadline: number, setAt: number): boolean {
    return deadline <= this.earliest(deadline - setAt);
  }

  history(): ClockHistory {
    return { runningMs: this.#read().running, settings: [...this.#settings] };
  }

  /** Continues from the last run, as if no time had passed since. */
  resume({ runningMs, settings }: ClockHistory): void {
    this.#ranBeforeMs = runningMs - this.clock.elapsed();
    this.#settings = [...settings];
    this.#read();
  }

  /**
   * Takes the time of the database that replicas share. Records then get the later of that time and ours, and expire by
   * the earlier, so that one replica's clock cannot end another's records.
   */
  compareWith(sharedNowMs: number): void {
    this.#sharedOffset = sharedNowMs - this.clock.elapsed();
  }

  #read(): { wall: number; shared: number; running: number; offset: number } {
    const [wall, elapsed] = [this.clock.now(), this.clock.elapsed()];
    const told = this.#sharedOffset === undefined ? wall : elapsed + this.#sharedOffset;
    const shared = Math.abs(told - wall) > TOLERANCE_MS ? told : wall;
    const running = this.#ranBeforeMs + elapsed;
    const offset = Math.min(wall, shared) - running;
    const last = this.#settings.at(-1);
    if (!last || Math.abs(offset - last.offset) > TOLERANCE_MS) this.#add({ since: running, offset });
    return { wall, shared, running, offset };
  }

  /** Past the limit, the two oldest become one with the earlier reading, which can only keep a record longer. */
  #add(setting: Setting): void {
    if (this.#settings.push(setting) <= MAX_SETTINGS) return;
    const [first, second] = this.#settings as [Setting, Setting];
    this.#settings.splice(0, 2, { since: first.since, offset: Math.min(first.offset, second.offset) });
  }
}
