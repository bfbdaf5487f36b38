import type { Store } from "./sqlite/database.ts";

const FORMAT = [
  `CREATE TABLE followed_tasks (destination TEXT NOT NULL, taskId TEXT NOT NULL, contextId TEXT NOT NULL,
     state TEXT NOT NULL, seen TEXT NOT NULL, expiresAt INTEGER NOT NULL, cancelAt INTEGER, dueAt INTEGER NOT NULL,
     delayMs INTEGER NOT NULL, token TEXT, seals TEXT NOT NULL, bytes INTEGER NOT NULL,
     PRIMARY KEY (destination, taskId));
   CREATE INDEX followed_by_due ON followed_tasks (destination, dueAt)`,
];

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
  /** The send's token, which is useless without our identity key. Null for an outside agent. */
  token: string | null;
  seals: string;
  /** The size of the changes that were seen since the agent last sent to it. */
  bytes: number;
}

/** Every method joins a transaction or a read that the caller began. */
export class SentTaskStore {
  readonly #sql;

  constructor(store: Store) {
    store.migrate("followed_tasks", FORMAT);
    this.#sql = {
      get: store.query<SentTask>("SELECT * FROM followed_tasks WHERE destination = ? AND taskId = ?"),
      put: store.query(
        `REPLACE INTO followed_tasks VALUES ($destination, $taskId, $contextId, $state, $seen, $expiresAt, $cancelAt,
           $dueAt, $delayMs, $token, $seals, $bytes)`,
      ),
      remove: store.query("DELETE FROM followed_tasks WHERE destination = ? AND taskId = ?"),
      count: store.query<{ count: number }>("SELECT count(*) AS count FROM followed_tasks"),
      nextDestination: store.query<Key>(
        "SELECT destination FROM followed_tasks WHERE destination > ? ORDER BY destination LIMIT 1",
      ),
      due: store.query<SentTask>(
        "SELECT * FROM followed_tasks WHERE destination = ? AND dueAt <= ? ORDER BY dueAt LIMIT ?",
      ),
      stranded: store.query<SentTask>("SELECT * FROM followed_tasks WHERE destination = ? AND dueAt > ? LIMIT ?"),
    };
  }

  get({ destination, taskId }: Key): SentTask | undefined {
    return this.#sql.get.get(destination, taskId) ?? undefined;
  }

  put(task: SentTask): void {
    this.#sql.put.run({ ...task });
  }

  remove({ destination, taskId }: Key): void {
    this.#sql.remove.run(destination, taskId);
  }

  count(): number {
    return this.#sql.count.get()?.count ?? 0;
  }

  *destinations(): Generator<string> {
    const { nextDestination } = this.#sql;
    for (let row = nextDestination.get(""); row; row = nextDestination.get(row.destination)) yield row.destination;
  }

  /** Those due by `nowMs`, and those after `horizonMs`, where only a clock that was set back can have left them. */
  due(destination: string, nowMs: number, horizonMs: number, limit: number): SentTask[] {
    return [...this.#sql.due.all(destination, nowMs, limit), ...this.#sql.stranded.all(destination, horizonMs, limit)];
  }
}
