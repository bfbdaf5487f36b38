import { readFileSync } from "node:fs";
import { uptime } from "node:os";
import { Refusal } from "../lib/errors.ts";
import type { Database, Schema } from "./database.ts";

export const REPLAY_SCHEMA: Schema = {
  name: "replay",
  steps: [
    `CREATE TABLE replay_claims (entry INTEGER PRIMARY KEY, key INTEGER NOT NULL, expires_at INTEGER NOT NULL);
   CREATE TABLE replay_epoch (one INTEGER PRIMARY KEY CHECK (one = 1), boot TEXT NOT NULL, known_since INTEGER NOT NULL)`,
  ],
};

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
  private constructor(
    private readonly database: Database,
    /** What earlier runs left behind. */
    readonly recovered: Recovered,
  ) {}

  /** No other process has taken proofs for this journal since `ownedSince`, which may be before it is first opened. */
  static async open(
    database: Database,
    boot: string,
    nowSeconds: number,
    ownedSince: number = nowSeconds,
  ): Promise<ReplayJournal> {
    await database.migrate(REPLAY_SCHEMA);
    return database.commit(async (tx) => {
      const epoch = await tx.get<{ known_since: number }>("SELECT known_since FROM replay_epoch WHERE boot = ?", boot);
      const knownSince = Math.min(epoch?.known_since ?? ownedSince, nowSeconds);
      await tx.run("REPLACE INTO replay_epoch VALUES (1, ?, ?)", boot, knownSince);
      const claims = { keys: new Set<number>(), latestExpiry: 0, lastEntry: 0 };
      let forgottenThrough = 0;
      for (const row of await tx.all<{ entry: number; key: number; expires_at: number }>(
        "SELECT * FROM replay_claims",
      )) {
        if (row.expires_at < nowSeconds) forgottenThrough = Math.max(forgottenThrough, row.expires_at);
        else {
          claims.lastEntry = row.entry;
          claims.latestExpiry = Math.max(claims.latestExpiry, row.expires_at);
          claims.keys.add(row.key);
        }
      }
      await tx.run("DELETE FROM replay_claims WHERE expires_at < ?", nowSeconds);
      return new ReplayJournal(database, { knownSince, forgottenThrough, claims });
    });
  }

  async append(entry: number, key: number, expiresAt: number): Promise<void> {
    try {
      await this.database.commit((tx) => tx.run("INSERT INTO replay_claims VALUES (?, ?, ?)", entry, key, expiresAt));
    } catch (error) {
      throw new Refusal("ERR_REPLAY_AUTHORITY_UNAVAILABLE", null, { cause: Refusal.from(error).cause });
    }
  }

  forget(firstEntry: number, lastEntry: number): void {
    const sql = "DELETE FROM replay_claims WHERE entry BETWEEN ? AND ?";
    // Rows that a failure leaves behind go at the next start.
    this.database.commit((tx) => tx.run(sql, firstEntry, lastEntry)).catch(() => {});
  }
}
