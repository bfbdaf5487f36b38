import { readFileSync } from "node:fs";
import { uptime } from "node:os";
import { Refusal } from "../lib/errors.ts";
import { batched, rowMarks } from "./batch.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import { type ForgottenProofs, withForgotten } from "./forgotten-proofs.ts";

export const REPLAY_SCHEMA: Schema = {
  name: "replay",
  steps: [
    `CREATE TABLE replay_claims (entry INTEGER PRIMARY KEY, key INTEGER NOT NULL, expires_at INTEGER NOT NULL);
   CREATE TABLE replay_epoch (one INTEGER PRIMARY KEY CHECK (one = 1), boot TEXT NOT NULL, known_since INTEGER NOT NULL)`,
    // A `ForgottenProofs` as JSON.
    "ALTER TABLE replay_epoch ADD COLUMN forgotten TEXT NOT NULL DEFAULT '[]'",
  ],
};

export interface Recovered {
  knownSince: number;
  forgotten: ForgottenProofs;
  claims: { keys: Set<number>; expiries: Set<number>; lastEntry: number };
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
  readonly #insert = batched(
    (work) => this.database.commit(work),
    async (tx, rows: number[][]) => {
      await tx.run(`INSERT INTO replay_claims VALUES ${rowMarks(rows)}`, ...rows.flat());
      return rows;
    },
  );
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
      const epoch = await tx.get<{ boot: string; known_since: number; forgotten: string }>(
        "SELECT * FROM replay_epoch",
      );
      const knownSince = epoch?.boot === boot ? Math.min(epoch.known_since, ownedSince) : ownedSince;
      const claims = { keys: new Set<number>(), expiries: new Set<number>(), lastEntry: 0 };
      const expired = new Set<number>();
      for (const row of await tx.all<{ entry: number; key: number; expires_at: number }>(
        "SELECT * FROM replay_claims",
      )) {
        if (row.expires_at < nowSeconds) expired.add(row.expires_at);
        else {
          claims.lastEntry = row.entry;
          claims.expiries.add(row.expires_at);
          claims.keys.add(row.key);
        }
      }
      await tx.run("DELETE FROM replay_claims WHERE expires_at < ?", nowSeconds);
      const forgotten = withForgotten(JSON.parse(epoch?.forgotten ?? "[]"), expired);
      await tx.run("REPLACE INTO replay_epoch VALUES (1, ?, ?, ?)", boot, knownSince, JSON.stringify(forgotten));
      return new ReplayJournal(database, { knownSince, forgotten, claims });
    });
  }

  async append(entry: number, key: number, expiresAt: number): Promise<void> {
    try {
      await this.#insert([entry, key, expiresAt]);
    } catch (error) {
      throw new Refusal("ERR_REPLAY_AUTHORITY_UNAVAILABLE", null, { cause: Refusal.from(error).cause });
    }
  }

  /** Drops these entries. `forgotten` must cover them. */
  forget(firstEntry: number, lastEntry: number, forgotten: ForgottenProofs): void {
    const work = async (tx: Transaction): Promise<void> => {
      await tx.run("DELETE FROM replay_claims WHERE entry BETWEEN ? AND ?", firstEntry, lastEntry);
      await tx.run("UPDATE replay_epoch SET forgotten = ?", JSON.stringify(forgotten));
    };
    // Rows that a failure leaves behind go at the next start.
    this.database.commit(work).catch(() => {});
  }
}
