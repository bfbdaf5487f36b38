import { readFileSync } from "node:fs";
import { uptime } from "node:os";
import { Refusal } from "../lib/errors.ts";
import type { Store } from "./sqlite/database.ts";

const FORMAT = [
  `CREATE TABLE replay_claims (entry INTEGER PRIMARY KEY, key INTEGER NOT NULL, expires_at INTEGER NOT NULL);
   CREATE TABLE replay_epoch (one INTEGER PRIMARY KEY CHECK (one = 1), boot TEXT NOT NULL, known_since INTEGER NOT NULL)`,
];

export interface Recovered {
  knownSince: number;
  /** The latest expiry among the claims that were dropped as expired. */
  forgottenThrough: number;
  claims: { keys: Set<number>; latestExpiry: number; lastEntry: number };
}

/** Names this run of the operating system. Where it is estimated, a wrong answer only looks like a reboot. */
export function bootId(): string {
  try {
    return readFileSync("/proc/sys/kernel/random/boot_id", "latin1").trim();
  } catch {
    return String(Math.round((Date.now() / 1000 - uptime()) / 4));
  }
}

/**
 * Claims on disk. They are written before the agent is called but synced later, so the journal is complete after a
 * crash of the process and may not be after one of the machine.
 */
export class ReplayJournal {
  readonly #insert;
  readonly #delete;

  constructor(
    private readonly store: Store,
    private readonly boot: string,
  ) {
    store.migrate("replay", FORMAT);
    this.#insert = store.query("INSERT INTO replay_claims VALUES (?, ?, ?)");
    this.#delete = store.query("DELETE FROM replay_claims WHERE entry BETWEEN ? AND ?");
  }

  recover(nowSeconds: number): Recovered {
    const { store, boot } = this;
    return store.write(() => {
      const epoch = store
        .query<{ known_since: number }>("SELECT known_since FROM replay_epoch WHERE boot = ?")
        .get(boot);
      const knownSince = Math.min(epoch?.known_since ?? nowSeconds, nowSeconds);
      store.query("REPLACE INTO replay_epoch VALUES (1, ?, ?)").run(boot, knownSince);
      const claims = { keys: new Set<number>(), latestExpiry: 0, lastEntry: 0 };
      const dropped = store.query<{ latest: number | null }>(
        "SELECT max(expires_at) AS latest FROM replay_claims WHERE expires_at < ?",
      );
      const forgottenThrough = dropped.get(nowSeconds)?.latest ?? 0;
      store.query("DELETE FROM replay_claims WHERE expires_at < ?").run(nowSeconds);
      for (const row of store
        .query<{ entry: number; key: number; expires_at: number }>("SELECT * FROM replay_claims")
        .iterate()) {
        claims.lastEntry = row.entry;
        claims.latestExpiry = Math.max(claims.latestExpiry, row.expires_at);
        claims.keys.add(row.key);
      }
      return { knownSince, forgottenThrough, claims };
    });
  }

  async append(entry: number, key: number, expiresAt: number): Promise<void> {
    try {
      await this.store.commit(() => this.#insert.run(entry, key, expiresAt));
    } catch (error) {
      throw new Refusal("ERR_REPLAY_AUTHORITY_UNAVAILABLE", null, { cause: Refusal.from(error).cause });
    }
  }

  forget(firstEntry: number, lastEntry: number): void {
    // Rows that a failure leaves behind go at the next start.
    this.store.commit(() => this.#delete.run(firstEntry, lastEntry)).catch(() => {});
  }
}
