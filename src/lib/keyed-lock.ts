import type { Lifetime } from "./lifetime.ts";

/** Locks by name, within this process. Releasing a lock twice does not free its next holder's. */
export class KeyedLock {
  readonly #held = new Map<string, Promise<void>>();

  /** Returns the function that releases the lock, or undefined if it is held. */
  tryAcquire(key: string): (() => void) | undefined {
    if (this.#held.has(key)) return undefined;
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#held.set(key, promise);
    return () => {
      if (this.#held.get(key) === promise) this.#held.delete(key);
      resolve();
    };
  }

  /** Waits for the lock, for as long as `lifetime` lasts. */
  async acquire(key: string, lifetime: Lifetime): Promise<() => void> {
    for (;;) {
      const release = this.tryAcquire(key);
      if (release) return release;
      await lifetime.race(this.#held.get(key) ?? Promise.resolve());
    }
  }
}
