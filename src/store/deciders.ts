import type { Schema, Transaction } from "./database.ts";
import type { HostedTask } from "./hosted-tasks.ts";
import type { TaskPage, TaskQuery } from "./ownership.ts";

/** One row for each decider of each task that is waiting for an approval. A row goes when the waiting ends. */
export const DECIDERS_SCHEMA: Schema = {
  name: "deciders",
  steps: [
    `CREATE TABLE task_deciders (decider TEXT NOT NULL, task_id TEXT NOT NULL, requester TEXT NOT NULL,
       context_id TEXT NOT NULL, updated_at INTEGER NOT NULL, PRIMARY KEY (decider, task_id));
     CREATE INDEX task_deciders_by_task ON task_deciders (task_id)`,
  ],
};

const WAITING = "TASK_STATE_INPUT_REQUIRED";

/** A caller's name, and the pattern that covers it (or its name again). */
export type DeciderNames = [name: string, pattern: string];

export interface WaitingRow {
  id: string;
  deadline: number;
  owner: string;
  waiting: string;
}

/** The index from deciders to the tasks that wait for them, within one transaction. */
export class DeciderRows {
  constructor(private readonly tx: Transaction) {}

  /** Makes the index agree with what the task is waiting for now. */
  async put({ id, contextId, status, waiting }: HostedTask, requester: string): Promise<void> {
    await this.tx.run("DELETE FROM task_deciders WHERE task_id = ?", id);
    const [sql, updatedAt] = ["INSERT INTO task_deciders VALUES (?, ?, ?, ?, ?)", Date.parse(status.timestamp ?? "")];
    for (const decider of new Set(waiting.flatMap((item) => item.deciders ?? [])))
      await this.tx.run(sql, decider, id, requester, contextId, updatedAt);
  }

  /** Whether a task that someone else requested lists this caller as a decider. */
  async lists(names: DeciderNames, taskId: string): Promise<boolean> {
    const sql = "SELECT task_id FROM task_deciders WHERE decider IN (?1, ?2) AND task_id = ?3 AND requester != ?1";
    return (await this.tx.get(sql, ...names, taskId)) !== undefined;
  }

  /** The tasks of other requesters that list this caller, in the order of `OwnershipStore.page`. */
  async page(
    names: DeciderNames,
    { contextId = "", state, updatedSince = 0, after, limit }: TaskQuery,
  ): Promise<TaskPage> {
    if (state && state !== WAITING) return { records: [], total: 0 };
    const matching = `FROM task_deciders WHERE decider IN (?1, ?2) AND requester != ?1
      AND (?3 = '' OR context_id = ?3) AND updated_at >= ?4`;
    const filter = [...names, contextId, updatedSince];
    const counted = await this.tx.get<{ total: number }>(
      `SELECT count(DISTINCT task_id) AS total ${matching}`,
      ...filter,
    );
    if (!counted?.total) return { records: [], total: 0 };
    const rows = await this.tx.all<{ task_id: string; context_id: string; updated_at: number }>(
      `SELECT DISTINCT task_id, context_id, updated_at ${matching} AND (updated_at, task_id) < (?5, ?6)
        ORDER BY updated_at DESC, task_id DESC LIMIT ?7`,
      ...filter,
      after?.updatedAt ?? Number.MAX_SAFE_INTEGER,
      after?.id ?? "",
      limit,
    );
    return {
      records: rows.map((row) => ({
        id: row.task_id,
        owner: "",
        contextId: row.context_id,
        state: WAITING,
        updatedAt: row.updated_at,
      })),
      total: counted.total,
    };
  }

  /** A page of the tasks that wait for anything, with the nearest deadline first. `waiting` is the stored JSON. */
  waitingTasks(after: WaitingRow | undefined, limit: number): Promise<WaitingRow[]> {
    const sql = `SELECT id, deadline, owner, waiting FROM hosted_tasks
      WHERE deadline >= ?1 AND (deadline > ?1 OR id > ?2) ORDER BY deadline, id LIMIT ?3`;
    return this.tx.all<WaitingRow>(sql, after?.deadline ?? 1, after?.id ?? "", limit);
  }
}
