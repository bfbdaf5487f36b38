import { withinShare } from "../lib/fair-share.ts";
import type { Lifetime } from "../lib/lifetime.ts";

const CAPACITY_BYTES = 32 * 1024 * 1024;

/** A larger request counts as this much. Otherwise a raised body limit would make a holder's requests run one at a time. */
const LARGEST_REQUEST_BYTES = CAPACITY_BYTES / 4;

/** Bytes that were acquired. */
export interface BytePermit {
  /** Keeps only `bytes`, and gives the rest back. With 0 it is released. */
  shrinkTo(bytes: number): void;
}

/**
 * Bounds the bytes of work that can wait its turn, where `MemoryLimit` would refuse it. A holder's requests are served
 * in order, and no holder can keep another out.
 */
export class ByteSemaphore {
  #used = 0;
  readonly #held = new Map<string, number>();
  /** By holder, each request that waits. It returns whether it could take its bytes. */
  readonly #waiting = new Map<string, Set<() => boolean>>();

  async acquire(holder: string, asked: number, lifetime: Lifetime): Promise<BytePermit> {
    const wanted = Math.min(asked, LARGEST_REQUEST_BYTES);
    let bytes = 0;
    const { promise, resolve } = Promise.withResolvers<void>();
    const tryTake = (): boolean => {
      if (!this.#fits(holder, wanted)) return false;
      this.#add(holder, wanted);
      bytes = wanted;
      resolve();
      return true;
    };
    const shrinkTo = (kept: number): void => {
      const freed = Math.max(0, bytes - kept);
      bytes -= freed;
      this.#add(holder, -freed);
      this.#serve();
    };
    this.#waiting.getOrInsert(holder, new Set()).add(tryTake);
    this.#serve();
    try {
      await lifetime.race(promise);
    } catch (error) {
      this.#waiting.get(holder)?.delete(tryTake);
      shrinkTo(0);
      throw error;
    }
    return { shrinkTo };
  }

  /** A holder that has nothing is served while there is any room at all. */
  #fits(holder: string, bytes: number): boolean {
    const [held, free] = [this.#held.get(holder), CAPACITY_BYTES - this.#used];
    return held === undefined ? free > 0 : withinShare(held + bytes, free - bytes);
  }

  #add(holder: string, bytes: number): void {
    const held = (this.#held.get(holder) ?? 0) + bytes;
    this.#used += bytes;
    if (held > 0) this.#held.set(holder, held);
    else this.#held.delete(holder);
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
