import type { Database } from "./database.ts";

/** The notifications that wait in the outbox, and when the oldest was queued, in Unix milliseconds. */
export async function countOutbox(database: Database): Promise<{ count: number; oldestAt: number | undefined }> {
  const sql = "SELECT count(*) AS queued, min(created_at) AS oldest FROM push_outbox";
  const row = await database.read((tx) => tx.get<{ queued: number; oldest: number | null }>(sql));
  return { count: row?.queued ?? 0, oldestAt: row?.oldest ?? undefined };
}
