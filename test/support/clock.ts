import type { Clock } from "../../src/lib/clock.ts";

export const NOW_SECONDS = 1_800_000_000;
export const NOW_MS = NOW_SECONDS * 1000;

export class TestClock implements Clock {
  #elapsed = 0;

  constructor(private wall: number = NOW_MS) {}

  now(): number {
    return this.wall;
  }

  elapsed(): number {
    return this.#elapsed;
  }

  /** Lets time pass. */
  advance(ms: number): void {
    this.wall += ms;
    this.#elapsed += ms;
  }

  /** Moves the wall clock alone, as an operator or NTP would. */
  step(ms: number): void {
    this.wall += ms;
  }
}
