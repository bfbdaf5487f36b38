import type { Result } from "../a2a/reply.ts";
import { parseExact } from "../lib/json/exact.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";

/** `task_update_log` has one row, with the highest id that was dropped. */
export const TASK_UPDATES_SCHEMA: Schema = {
  name: "task_updates",
  steps: [
    `CREATE TABLE task_updates (id INTEGER PRIMARY KEY AUTOINCREMENT, task_id TEXT NOT NULL, created_at INTEGER NOT NULL,
     updates TEXT NOT NULL);
   CREATE TABLE task_update_log (dropped_through INTEGER NOT NULL);
   INSERT INTO task_update_log VALUES (0)`,
  ],
};

const RETENTION_MS = 120_000;
const PAGE_ROWS = 1000;
const SWEEP_ROWS = 5000;

export interface UpdatePage {
  rows: { id: number; taskId: string; updates: Result[] }[];
  /** The id of the last row that was looked at. */
  through: number;
  /** A reader whose position is before this has missed updates. */
  droppedThrough: number;
  hasMore: boolean;
}

/** The latest stream events of hosted tasks, in the order of their commits, for the replicas that did not make them. */
export class TaskUpdateLog {
  constructor(private readonly database: Database) {}

  async append(tx: Transaction, taskId: string, updates: Result[], nowMs: number): Promise<void> {
    const sql = "INSERT INTO task_updates (task_id, created_at, updates) VALUES (?, ?, ?)";
    await tx.run(sql, taskId, nowMs, JSON.stringify(updates));
  }

  /** Every later update has a higher id. */
  async position(tx: Transaction): Promise<number> {
    const sql = "SELECT coalesce((SELECT max(id) FROM task_updates), dropped_through) AS id FROM task_update_log";
    return ((await tx.get(sql)) as { id: number }).id;
  }

  /** Reads the content only for the tasks that somebody here follows. */
  after(position: number, isWanted: (taskId: string, id: number) => boolean): Promise<UpdatePage> {
    return this.database.read(async (tx) => {
      const list = "SELECT id, task_id FROM task_updates WHERE id > ? ORDER BY id LIMIT ?";
      const [listed, log] = await Promise.all([
        tx.all<{ id: number; task_id: string }>(list, position, PAGE_ROWS),
        tx.get<{ dropped_through: number }>("SELECT dropped_through FROM task_update_log"),
      ]);
      const wanted = listed.filter((row) => isWanted(row.task_id, row.id));
      const rows = wanted.map(async ({ id, task_id: taskId }) => {
        const { updates } = (await tx.get("SELECT updates FROM task_updates WHERE id = ?", id)) as { updates: string };
        return { id, taskId, updates: parseExact(updates) as Result[] };
      });
      return {
        rows: await Promise.all(rows),
        through: listed.at(-1)?.id ?? position,
        droppedThrough: log?.dropped_through ?? 0,
        hasMore: listed.length === PAGE_ROWS,
      };
    });
  }

  async sweep(time: RetentionClock): Promise<void> {
    const step = async (tx: Transaction): Promise<boolean> => {
      const sql = `SELECT max(id) AS id, count(*) AS count
        FROM (SELECT id, created_at FROM task_updates ORDER BY id LIMIT ?) AS oldest WHERE created_at < ?`;
      const { id, count } = (await tx.get(sql, SWEEP_ROWS, time.cutoff(RETENTION_MS))) as { id: number; count: number };
      if (count === 0) return false;
      await tx.run("DELETE FROM task_updates WHERE id <= ?", id);
      await tx.run("UPDATE task_update_log SET dropped_through = ?", id);
      return count === SWEEP_ROWS;
    };
    while (await this.database.commit(step));
  }
}
