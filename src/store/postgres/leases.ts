import { sha256 } from "../../identity/keys.ts";
import { KeyedLock } from "../../lib/keyed-lock.ts";
import type { Lifetime } from "../../lib/lifetime.ts";
import type { Database, Schema, Transaction } from "../database.ts";
import type { Leases, Release } from "../leases.ts";

export const LEASES_SCHEMA: Schema = {
  name: "leases",
  steps: ["CREATE TABLE leases (name TEXT PRIMARY KEY, holder TEXT NOT NULL, renewed_at TIMESTAMPTZ NOT NULL)"],
};

/** How long a lease outlives a holder that has died. */
export const LEASE_MS = 10_000;
const RENEWALS_PER_LEASE = 5;
const RETRY_MS = 50;

/**
 * Only the server's clock is used. Nobody could renew while the server was down, so after its start every holder has
 * the length of a lease to come back.
 */
const HAS_EXPIRED = `greatest(leases.renewed_at, pg_postmaster_start_time()) < clock_timestamp() - ?1 * interval '1 ms'`;
const TAKE = `INSERT INTO leases VALUES (?2, ?3, clock_timestamp()) ON CONFLICT (name) DO UPDATE
  SET holder = ?3, renewed_at = clock_timestamp() WHERE leases.holder = ?3 OR ${HAS_EXPIRED}`;
const RENEW =
  "UPDATE leases SET renewed_at = clock_timestamp() WHERE name = ANY (string_to_array(?, ' ')) AND holder = ?";

/** A name may hold a caller's task id, of any length. */
function keyOf(name: string): string {
  return sha256(name, "base64url");
}

/** Leases as rows, which the process renews for as long as it holds them. */
export class PostgresLeases implements Leases {
  readonly #holder = crypto.randomUUID();
  /** Decides between the calls of this process, which all have the same `holder`. */
  readonly #locks = new KeyedLock();
  readonly #held = new Set<string>();
  #renewal: ReturnType<typeof setTimeout> | undefined;

  constructor(
    private readonly database: Database,
    private readonly leaseMs: number = LEASE_MS,
  ) {}

  async tryAcquire(name: string): Promise<Release | undefined> {
    const key = keyOf(name);
    return this.#hold(key, this.#locks.tryAcquire(key), () => this.database.commit((tx) => this.#take(tx, key)));
  }

  async acquire(name: string, lifetime: Lifetime): Promise<Release> {
    const key = keyOf(name);
    const take = async (): Promise<boolean> => {
      while (!(await this.database.commit((tx) => this.#take(tx, key)))) await lifetime.sleep(RETRY_MS);
      return true;
    };
    return (await this.#hold(key, await this.#locks.acquire(key, lifetime), take)) as Release;
  }

  tryAcquireWithin(tx: Transaction, name: string): Promise<Release | undefined> {
    const key = keyOf(name);
    return this.#hold(key, this.#locks.tryAcquire(key), () => this.#take(tx, key));
  }

  async isHeld(tx: Transaction, name: string): Promise<boolean> {
    const key = keyOf(name);
    const sql = `SELECT 1 FROM leases WHERE name = ?2 AND NOT ${HAS_EXPIRED}`;
    return this.#held.has(key) || (await tx.get(sql, this.leaseMs, key)) !== undefined;
  }

  /** Removes the rows of holders that are long gone. */
  async sweep(): Promise<void> {
    await this.database.commit((tx) => tx.run(`DELETE FROM leases WHERE ${HAS_EXPIRED}`, 6 * this.leaseMs));
  }

  async #take(tx: Transaction, key: string): Promise<boolean> {
    return (await tx.run(TAKE, this.leaseMs, key, this.#holder)) === 1;
  }

  async #hold(key: string, unlock: Release | undefined, take: () => Promise<boolean>): Promise<Release | undefined> {
    if (!unlock) return undefined;
    let isTaken = false;
    try {
      isTaken = await take();
    } finally {
      if (!isTaken) unlock();
    }
    if (!isTaken) return undefined;
    this.#held.add(key);
    this.#renewLater();
    return () => {
      if (!isTaken) return;
      isTaken = false;
      this.#held.delete(key);
      // Units run in order, so this one comes before the next holder's. A row that it leaves behind expires.
      const sql = "DELETE FROM leases WHERE name = ? AND holder = ?";
      this.database.commit((tx) => tx.run(sql, key, this.#holder)).catch(() => {});
      unlock();
    };
  }

  /** The timer runs only while a lease is held. */
  #renewLater(): void {
    this.#renewal ??= setTimeout(async () => {
      await this.database.commit((tx) => tx.run(RENEW, [...this.#held].join(" "), this.#holder)).catch(() => {});
      this.#renewal = undefined;
      if (this.#held.size > 0) this.#renewLater();
    }, this.leaseMs / RENEWALS_PER_LEASE).unref();
  }
}
