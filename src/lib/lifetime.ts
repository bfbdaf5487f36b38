const LONGEST_TIMER_MS = 2 ** 31 - 1;

/**
 * How long one call may go on. Whatever waits on the call's behalf races against it, so a deadline, a caller that
 * left and a revoked credential all stop the call the same way.
 */
export class Lifetime {
  #reason: Error | undefined;
  #listeners: ((reason: Error) => void)[] = [];
  #timer: ReturnType<typeof setTimeout> | undefined;
  #controller: AbortController | undefined;
  #endsAt = Number.POSITIVE_INFINITY;
  #overdue: (() => Error) | undefined;

  /** Why it ended, once it has. */
  get reason(): Error | undefined {
    return this.#reason;
  }

  get remainingMs(): number {
    return this.#endsAt - performance.now();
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
    const endsAt = performance.now() + ms;
    // A stream moves its deadline at every event, so a timer that is early is left to find that out.
    if (!this.#timer || endsAt < this.#endsAt) this.#lookAgainIn(ms);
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
    clearTimeout(this.#timer);
    this.#timer = undefined;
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

  async sleep(ms: number): Promise<void> {
    let timer: ReturnType<typeof setTimeout> | undefined;
    try {
      await this.race(new Promise((resolve) => (timer = setTimeout(resolve, ms))));
    } finally {
      clearTimeout(timer);
    }
  }

  #lookAgainIn(ms: number): void {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(
      () => {
        if (this.remainingMs > 0) this.#lookAgainIn(this.remainingMs);
        else if (this.#overdue) this.end(this.#overdue());
      },
      Math.min(ms, LONGEST_TIMER_MS),
    );
  }
}
