import type { Database } from "./database.ts";
import type { Waiting } from "./hosted-tasks.ts";
import { type Account, LedgerRows } from "./ledger-rows.ts";

// Counts what is waiting in an agent's stores, for the metrics.

/** The approvals that hosted tasks wait for. It reads only the tasks that wait for something. */
export async function countApprovals(database: Database): Promise<number> {
  const sql = "SELECT waiting FROM hosted_tasks WHERE deadline IS NOT NULL";
  const rows = await database.read((tx) => tx.all<{ waiting: string }>(sql));
  return rows.flatMap((row) => JSON.parse(row.waiting) as Waiting[]).filter(({ kind }) => kind === "approval").length;
}

/** The notifications that wait in the outbox, and when the oldest was queued, in Unix milliseconds. */
export async function countOutbox(database: Database): Promise<{ count: number; oldestAt: number | undefined }> {
  const sql = "SELECT count(*) AS queued, min(created_at) AS oldest FROM push_outbox";
  const row = await database.read((tx) => tx.get<{ queued: number; oldest: number | null }>(sql));
  return { count: row?.queued ?? 0, oldestAt: row?.oldest ?? undefined };
}

/** The part of an account's limit that is reserved or spent, from 0 to 1. */
export async function shareUsed(database: Database, { name, limit }: Account): Promise<number> {
  const { reserved, spent } = await database.read((tx) => new LedgerRows(tx, 0).balance(name));
  return limit > 0n ? Number(reserved + spent) / Number(limit) : 1;
}
