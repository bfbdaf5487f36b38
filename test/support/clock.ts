import type { Clock } from "../../src/lib/clock.ts";

export const NOW_SECONDS = 1_800_000_000;
export const NOW_MS = NOW_SECONDS * 1000;

export class TestClock implements Clock {
  #elapsed = 0;
  readonly #timers = new Set<{ dueAt: number; action: () => void }>();

  constructor(private wall: number = NOW_MS) {}

  now(): number {
    return this.wall;
  }

  elapsed(): number {
    return this.#elapsed;
  }

  after(ms: number, action: () => void): () => void {
    const timer = { dueAt: this.#elapsed + ms, action };
    this.#timers.add(timer);
    return () => void this.#timers.delete(timer);
  }

  /** Lets time pass, and runs the timers that fall due. */
  advance(ms: number): void {
    this.wall += ms;
    this.#elapsed += ms;
    const due = [...this.#timers].filter(({ dueAt }) => dueAt <= this.#elapsed).sort((a, b) => a.dueAt - b.dueAt);
    for (const timer of due) if (this.#timers.delete(timer)) timer.action();
  }

  /** Moves the wall clock alone, as an operator or NTP would. */
  step(ms: number): void {
    this.wall += ms;
  }
}
