import type { Database, Schema, Transaction } from "./database.ts";
import type { EventLog } from "./events.ts";

export const SENT_TASKS_SCHEMA: Schema = {
  name: "followed_tasks",
  steps: [
    `CREATE TABLE followed_tasks (destination TEXT NOT NULL, taskId TEXT NOT NULL, contextId TEXT NOT NULL,
     state TEXT NOT NULL, seen TEXT NOT NULL, expiresAt INTEGER NOT NULL, cancelAt INTEGER, dueAt INTEGER NOT NULL,
     delayMs INTEGER NOT NULL, token TEXT, seals TEXT NOT NULL, bytes INTEGER NOT NULL,
     PRIMARY KEY (destination, taskId));
   CREATE INDEX followed_by_due ON followed_tasks (destination, dueAt)`,
  ],
  // PostgreSQL keeps the case of a name only if it is quoted.
  postgres: {
    1: `CREATE TABLE followed_tasks (destination TEXT NOT NULL, "taskId" TEXT NOT NULL, "contextId" TEXT NOT NULL,
       state TEXT NOT NULL, seen TEXT NOT NULL, "expiresAt" INTEGER NOT NULL, "cancelAt" INTEGER, "dueAt" INTEGER NOT NULL,
       "delayMs" INTEGER NOT NULL, token TEXT, seals TEXT NOT NULL, bytes INTEGER NOT NULL,
       PRIMARY KEY (destination, "taskId"));
     CREATE INDEX followed_by_due ON followed_tasks (destination, "dueAt")`,
  },
};

export const MAX_FOLLOWED = 10_000;

interface Key {
  destination: string;
  taskId: string;
}

/** A task that is open at a peer. Times are Unix milliseconds. */
export interface SentTask extends Key {
  contextId: string;
  state: string;
  /** A fingerprint of what the agent last heard. */
  seen: string;
  expiresAt: number;
  cancelAt: number | null;
  dueAt: number;
  delayMs: number;
  /** The send's token, which is useless without our identity key. Null for an external agent. */
  token: string | null;
  seals: string;
  /** The size of the changes that were seen since the agent last sent to it. */
  bytes: number;
}

/** What a poll found: the task as it now stands (absent once it is no longer followed), and news for the agent. */
export interface SentTaskChange {
  next?: SentTask;
  news?: { state?: string; task?: unknown; spent?: string; reason?: EndReason };
}

/** Why an event is the last one about its task. */
type EndReason =
  "authority_expired" | "access_withdrawn" | "task_not_found" | "approval_deadline" | "too_many_followed";

/** The tasks that our agent opened at peers, and that we follow for it. */
export class SentTaskStore {
  constructor(
    private readonly database: Database,
    private readonly events: EventLog,
  ) {}

  follow(task: SentTask): Promise<void> {
    return this.database.commit(async (tx) => {
      const { count = 0 } = (await tx.get<{ count: number }>("SELECT count(*) AS count FROM followed_tasks")) ?? {};
      const hasRoom = count < MAX_FOLLOWED || (await read(tx, task));
      await this.#apply(tx, task, hasRoom ? { next: task } : { news: { reason: "too_many_followed" } });
    });
  }

  async forget(key: Key): Promise<void> {
    if (await this.database.read((tx) => read(tx, key))) await this.database.commit((tx) => remove(tx, key));
  }

  /** Lifts the task's `cancelAt`, if it has one, until a poll at `dueAt`. */
  async postponeCancel({ destination, taskId }: Key, dueAt: number): Promise<void> {
    const sql = `UPDATE followed_tasks SET "cancelAt" = NULL, "dueAt" = ?
      WHERE destination = ? AND "taskId" = ? AND "cancelAt" IS NOT NULL`;
    await this.database.commit((tx) => tx.run(sql, dueAt, destination, taskId));
  }

  /** Whether the task is still as it was read. Another replica may have polled it meanwhile. */
  async isCurrent(task: SentTask): Promise<boolean> {
    return !this.database.isShared || Bun.deepEquals(await this.database.read((tx) => read(tx, task)), task);
  }

  /** Does nothing if the task has changed since it was read, because a send made during a poll has the newer facts. */
  update(task: SentTask, change: SentTaskChange): Promise<void> {
    return this.database.commit(async (tx) => {
      if (Bun.deepEquals(await read(tx, task), task)) await this.#apply(tx, task, change);
    });
  }

  destinations(): Promise<string[]> {
    const sql = "SELECT destination FROM followed_tasks WHERE destination > ? ORDER BY destination LIMIT 1";
    return this.database.read(async (tx) => {
      const names: string[] = [];
      for (let row = await tx.get<Key>(sql, ""); row; row = await tx.get<Key>(sql, row.destination))
        names.push(row.destination);
      return names;
    });
  }

  /** Those due by `nowMs`, and those after `horizonMs`, where only a clock that was set back can have left them. */
  due(destination: string, nowMs: number, horizonMs: number, limit: number): Promise<SentTask[]> {
    const select = `SELECT * FROM followed_tasks WHERE destination = ? AND "dueAt"`;
    return this.database.read(async (tx) => [
      ...(await tx.all<SentTask>(`${select} <= ? ORDER BY "dueAt" LIMIT ?`, destination, nowMs, limit)),
      ...(await tx.all<SentTask>(`${select} > ? LIMIT ?`, destination, horizonMs, limit)),
    ]);
  }

  async #apply(tx: Transaction, task: SentTask, { next, news }: SentTaskChange): Promise<void> {
    const { destination, taskId, contextId, state, seen, expiresAt, cancelAt, dueAt, delayMs, token, seals, bytes } =
      next ?? task;
    const values = [
      destination,
      taskId,
      contextId,
      state,
      seen,
      expiresAt,
      cancelAt,
      dueAt,
      delayMs,
      token,
      seals,
      bytes,
    ];
    await remove(tx, task);
    if (next) await tx.run("INSERT INTO followed_tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", ...values);
    if (news) await this.events.append(tx, "a2a.sent_task.updated", { destination, taskId, contextId, state, ...news });
  }
}

function read(tx: Transaction, { destination, taskId }: Key): Promise<SentTask | undefined> {
  return tx.get(`SELECT * FROM followed_tasks WHERE destination = ? AND "taskId" = ?`, destination, taskId);
}

function remove(tx: Transaction, { destination, taskId }: Key): Promise<number> {
  return tx.run(`DELETE FROM followed_tasks WHERE destination = ? AND "taskId" = ?`, destination, taskId);
}
