import { randomUUID } from "node:crypto";
import type { Database, Transaction } from "./database.ts";

/** How long a row stays with a process that has stopped renewing its lease. */
export const ROW_LEASE_MS = 8000;

/** No row may be postponed for longer than this. */
export const LONGEST_ROW_WAIT_MS = 300_000;
/** A row that is due further ahead was dated by a wrong clock, and is due now. */
const HORIZON_MS = LONGEST_ROW_WAIT_MS + 60_000;

/** One process's exclusive right to work on a row for a while. */
export interface RowLease {
  id: string;
  owner: string;
  token: string;
}

/**
 * Hands out the rows of a table that are due, each to one process at a time. The table has the columns `id`, `owner`,
 * `lease` and `due_at`. A leased row is due again when its lease runs out, so a crash needs no recovery step.
 */
export class RowLeases {
  constructor(
    private readonly database: Database,
    private readonly table: string,
  ) {}

  /** Leases up to `limit` rows, oldest first. No owner gets more than `maxPerOwner`, counting those that are `held`. */
  async take(nowMs: number, limit: number, maxPerOwner: number, held: readonly RowLease[]): Promise<RowLease[]> {
    const countOf = (leases: readonly RowLease[], owner: string): number =>
      leases.filter((lease) => lease.owner === owner).length;
    const busy = [...new Set(held.map(({ owner }) => owner))].filter((owner) => countOf(held, owner) >= maxPerOwner);
    const sql = `SELECT id, owner FROM ${this.table} WHERE (due_at <= ? OR due_at > ?) ${"AND owner <> ? ".repeat(busy.length)}
      ORDER BY due_at LIMIT ?`;
    const due = (tx: Transaction): Promise<Omit<RowLease, "token">[]> =>
      tx.all(sql, nowMs, nowMs + HORIZON_MS, ...busy, limit);
    // Nearly every look finds nothing, and then must not cost a write.
    if ((await this.database.read(due)).length === 0) return [];
    return this.database.commit(async (tx) => {
      const taken: RowLease[] = [];
      for (const { id, owner } of await due(tx)) {
        // A step of the clock makes a row look due while we are still working on it.
        if (held.some((lease) => lease.id === id)) continue;
        if (countOf(held, owner) + countOf(taken, owner) >= maxPerOwner) continue;
        const token = randomUUID();
        await tx.run(`UPDATE ${this.table} SET lease = ?, due_at = ? WHERE id = ?`, token, nowMs + ROW_LEASE_MS, id);
        taken.push({ id, owner, token });
      }
      return taken;
    });
  }

  /** Resolves to false if the row is gone, or another process has it now. */
  async renew({ id, token }: RowLease, nowMs: number): Promise<boolean> {
    const sql = `UPDATE ${this.table} SET due_at = ? WHERE id = ? AND lease = ?`;
    return (await this.database.commit((tx) => tx.run(sql, nowMs + ROW_LEASE_MS, id, token))) > 0;
  }
}
