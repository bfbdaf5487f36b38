import type { Clock } from "../lib/clock.ts";
import { batched, marks, rowMarks } from "./batch.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import { type Bucket, chargeWindows, type Full, type RateCounts, type Window, windowKey } from "./rate-counts.ts";

export const RATE_COUNTS_SCHEMA: Schema = {
  name: "rate_counts",
  steps: [
    `CREATE TABLE rate_windows (key TEXT PRIMARY KEY, used INTEGER NOT NULL, ends_at INTEGER NOT NULL,
     organization TEXT NOT NULL);
   CREATE INDEX rate_windows_by_organization ON rate_windows (organization)`,
  ],
};

/** Counts in a database that replicas share. A window is timed by the clock of the replica that looks at it. */
export class SqlRateCounts implements RateCounts {
  readonly charge = batched(
    (work) => this.database.commit(work),
    (tx, messages: (readonly Bucket[])[]) => this.#chargeAll(tx, messages),
  );

  constructor(
    private readonly database: Database,
    private readonly clock: Clock,
  ) {}

  async sweep(): Promise<void> {
    await this.database.commit((tx) => tx.run("DELETE FROM rate_windows WHERE ends_at <= ?", this.clock.now()));
  }

  /** Reads the windows that the messages could touch, charges them in memory, and writes them back. */
  async #chargeAll(tx: Transaction, messages: (readonly Bucket[])[]): Promise<(Full | undefined)[]> {
    const buckets = messages.flat();
    if (buckets.length === 0) return messages.map(() => undefined);
    const keys = [...new Set(buckets.flatMap((bucket) => [windowKey(bucket, false), windowKey(bucket, true)]))];
    const select = `SELECT key, used, ends_at AS "endsAt", organization AS "group" FROM rate_windows WHERE key IN`;
    const found = await tx.all<Window & { key: string }>(`${select} ${marks(keys)}`, ...keys);
    const windows = new Map<string, Window>(found.map((window) => [window.key, window]));
    const groupSizes = new Map<string, number>();
    for (const { key, group } of buckets) {
      if (group === undefined || windows.has(key) || groupSizes.has(group)) continue;
      const sql = "SELECT count(*) AS count FROM rate_windows WHERE organization = ?";
      groupSizes.set(group, (await tx.get<{ count: number }>(sql, group))?.count ?? 0);
    }
    const results = messages.map((message) => chargeWindows({ windows, groupSizes }, message, this.clock.now()));
    if (results.every(Boolean)) return results;
    const rows = [...windows].map(([key, { used, endsAt, group }]) => [key, used, Math.ceil(endsAt), group ?? ""]);
    const sql = `INSERT INTO rate_windows VALUES ${rowMarks(rows)}
      ON CONFLICT (key) DO UPDATE SET used = excluded.used, ends_at = excluded.ends_at`;
    await tx.run(sql, ...rows.flat());
    return results;
  }
}
