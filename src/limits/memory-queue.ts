import type { Lifetime } from "../lib/lifetime.ts";
import { type MemoryAccount, MemoryLimit, MemoryReservation } from "./memory.ts";

/** A larger request counts as this much. Otherwise a raised body limit would make a holder's requests run one at a time. */
const LARGEST_REQUEST_BYTES = 8 * 1024 * 1024;
/** Of the usual budget, which makes it 32 MiB. */
const SCALE = 0.5;

/**
 * A memory limit for work that waits its turn instead of being refused. A holder's requests are served in order, and no
 * holder can keep another out. It is apart from the callers' limit, because their calls may be waiting for this work.
 */
export class MemoryQueue extends MemoryLimit {
  /** By holder, each request that waits. It returns whether it could take its bytes. */
  readonly #waiting = new Map<string, Set<() => boolean>>();

  constructor() {
    super(() => LARGEST_REQUEST_BYTES, undefined, SCALE);
  }

  async acquire(holder: string, asked: number, lifetime: Lifetime): Promise<MemoryReservation> {
    const bytes = Math.min(asked, LARGEST_REQUEST_BYTES);
    const reservation = new MemoryReservation(this, holder);
    const { promise, resolve } = Promise.withResolvers<void>();
    const tryTake = (): boolean => {
      // A holder that has nothing is served while there is any room at all.
      if (this.accountOf(holder) ? !this.fits(holder, bytes) : this.free <= 0) return false;
      reservation.hold(bytes);
      resolve();
      return true;
    };
    this.#waiting.getOrInsert(holder, new Set()).add(tryTake);
    this.#serve();
    try {
      await lifetime.race(promise);
    } catch (error) {
      this.#waiting.get(holder)?.delete(tryTake);
      reservation.release();
      this.#serve();
      throw error;
    }
    return reservation;
  }

  override add(holder: string, bytes: number, replies: number): MemoryAccount {
    const account = super.add(holder, bytes, replies);
    if (bytes < 0) this.#serve();
    return account;
  }

  #serve(): void {
    for (const [holder, queue] of this.#waiting) {
      for (const tryTake of queue) {
        if (!tryTake()) break;
        queue.delete(tryTake);
      }
      if (queue.size === 0) this.#waiting.delete(holder);
    }
  }
}
