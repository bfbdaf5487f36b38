import type { Database, Schema, Transaction } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";
import type { Held } from "./usage.ts";

/** What each organization has made the agent store, in periods. `stored_at` is when a row last grew. */
export const STORED_BYTES_SCHEMA: Schema = {
  name: "stored_bytes",
  steps: [
    `CREATE TABLE stored_bytes (organization TEXT NOT NULL, period_start INTEGER NOT NULL, bytes INTEGER NOT NULL,
     stored_at INTEGER NOT NULL, PRIMARY KEY (organization, period_start)) WITHOUT ROWID;
   CREATE INDEX stored_bytes_by_age ON stored_bytes (stored_at)`,
  ],
};

/** The retention is divided into this many periods, so an organization has about as many rows however much it stores. */
const PERIODS = 32;

/** What a row's other columns and its index entries take, roughly. */
const ROW_OVERHEAD_BYTES = 256;

/** What a row that holds `text` counts for. */
export function rowBytes(text: string): number {
  return Buffer.byteLength(text) + ROW_OVERHEAD_BYTES;
}

/** Counts bytes from when they are stored until the retention has passed, which is when their task is forgotten. */
export class StoredBytes {
  constructor(
    private readonly database: Database,
    private readonly time: RetentionClock,
    private readonly retentionMs: () => number,
  ) {}

  /** Adds `bytes`, which may be 0, and gives the organization's total. */
  add(organization: string, bytes: number): Promise<number> {
    const total = async (tx: Transaction): Promise<number> => {
      const sql = "SELECT coalesce(sum(bytes), 0) AS bytes FROM stored_bytes WHERE organization = ? AND stored_at >= ?";
      return ((await tx.get(sql, organization, this.#oldest())) as { bytes: number }).bytes;
    };
    if (bytes === 0) return this.database.read(total);
    const periodMs = Math.ceil(this.retentionMs() / PERIODS);
    const now = this.time.latest();
    return this.database.commit(async (tx) => {
      const sql = `INSERT INTO stored_bytes VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT (organization, period_start) DO UPDATE SET bytes = stored_bytes.bytes + ?3, stored_at = ?4`;
      await tx.run(sql, organization, now - (now % periodMs), bytes, now);
      return total(tx);
    });
  }

  /** The organizations that have stored the most. */
  fullest(count: number): Promise<Held[]> {
    const sql = `SELECT organization AS holder, sum(bytes) AS used FROM stored_bytes WHERE stored_at >= ?
      GROUP BY organization ORDER BY used DESC LIMIT ?`;
    return this.database.read((tx) => tx.all<Held>(sql, this.#oldest(), count));
  }

  async sweep(): Promise<void> {
    const [expired, oldest] = ["FROM stored_bytes WHERE stored_at < ?", this.#oldest()];
    if (await this.database.read((tx) => tx.get(`SELECT 1 AS found ${expired} LIMIT 1`, oldest)))
      await this.database.commit((tx) => tx.run(`DELETE ${expired}`, oldest));
  }

  #oldest(): number {
    return this.time.cutoff(this.retentionMs());
  }
}
