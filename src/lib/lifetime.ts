import { type Clock, systemClock } from "./clock.ts";

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/**
 * How long one call may go on. Whatever waits on the call's behalf races against it, so a deadline, a caller that
 * left and a revoked credential all stop the call the same way.
 */
export class Lifetime {
  #reason: Error | undefined;
  #listeners: ((reason: Error) => void)[] = [];
  #cancelTimer: (() => void) | undefined;
  #controller: AbortController | undefined;
  #endsAt = Number.POSITIVE_INFINITY;
  #overdue: (() => Error) | undefined;

  constructor(private readonly clock: Clock = systemClock) {}

  /** Why it ended, once it has. */
  get reason(): Error | undefined {
    return this.#reason;
  }

  get remainingMs(): number {
    return this.#endsAt - this.clock.elapsed();
  }

  get signal(): AbortSignal {
    if (!this.#controller) {
      const controller = new AbortController();
      this.#controller = controller;
      this.onEnd((reason) => controller.abort(reason));
    }
    return this.#controller.signal;
  }

  /** Sets the deadline, replacing any earlier one. */
  endAfter(ms: number, reason: () => Error): this {
    const endsAt = this.clock.elapsed() + ms;
    // A stream postpones its deadline at every event. The timer is not reset for that; it checks again when it fires.
    if (!this.#cancelTimer || endsAt < this.#endsAt) this.#lookAgainIn(ms);
    this.#endsAt = endsAt;
    this.#overdue = reason;
    return this;
  }

  end(reason: Error): void {
    if (this.#reason) return;
    this.#reason = reason;
    this.release();
    for (const listener of this.#listeners.splice(0)) listener(reason);
  }

  /** Drops the deadline of a call that has finished. */
  release(): void {
    this.#cancelTimer?.();
    this.#cancelTimer = undefined;
  }

  /** Returns a function that removes the listener. */
  onEnd(listener: (reason: Error) => void): () => void {
    if (this.#reason) listener(this.#reason);
    else this.#listeners.push(listener);
    return () => {
      const index = this.#listeners.lastIndexOf(listener);
      if (index >= 0) this.#listeners.splice(index, 1);
    };
  }

  throwIfEnded(): void {
    if (this.#reason) throw this.#reason;
  }

  race<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const forget = this.onEnd(reject);
      work.then(
        (value) => {
          forget();
          resolve(value);
        },
        (error: unknown) => {
          forget();
          reject(this.#reason ?? error);
        },
      );
    });
  }

  sleep(ms: number): Promise<void> {
    const { promise, resolve } = Promise.withResolvers<void>();
    return this.race(promise).finally(this.clock.after(ms, resolve));
  }

  #lookAgainIn(ms: number): void {
    this.#cancelTimer?.();
    this.#cancelTimer = this.clock.after(Math.min(ms, LONGEST_TIMER_MS), () => {
      if (this.remainingMs > 0) this.#lookAgainIn(this.remainingMs);
      else if (this.#overdue) this.end(this.#overdue());
    });
  }
}
