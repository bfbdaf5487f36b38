import { KeyedLock } from "../lib/keyed-lock.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { Transaction } from "./database.ts";

/** Ends a lease. It never fails, and calling it again does nothing. */
export type Release = () => void;

/**
 * Named leases, each with one holder among the replicas of an agent. A lease lasts until it is released, or until its
 * holder has been dead or cut off for a while. A holder that was cut off is not told, so a lease only prevents wasted
 * work: whatever must happen at most once is also decided in a unit of work.
 */
export interface Leases {
  /** Undefined if the lease has a holder. */
  tryAcquire(name: string): Promise<Release | undefined>;
  /** Waits for the lease, for as long as `lifetime` lasts. */
  acquire(name: string, lifetime: Lifetime): Promise<Release>;
  /** As `tryAcquire`, together with other work. The caller releases the lease even if that work fails. */
  tryAcquireWithin(tx: Transaction, name: string): Promise<Release | undefined>;
  isHeld(tx: Transaction, name: string): Promise<boolean>;
}

/** The leases of a sidecar that has its database to itself. They end with the process. */
export class LocalLeases implements Leases {
  readonly #locks = new KeyedLock();

  async tryAcquire(name: string): Promise<Release | undefined> {
    return this.#locks.tryAcquire(name);
  }

  acquire(name: string, lifetime: Lifetime): Promise<Release> {
    return this.#locks.acquire(name, lifetime);
  }

  tryAcquireWithin(_tx: Transaction, name: string): Promise<Release | undefined> {
    return this.tryAcquire(name);
  }

  async isHeld(_tx: Transaction, name: string): Promise<boolean> {
    const release = this.#locks.tryAcquire(name);
    release?.();
    return !release;
  }
}
