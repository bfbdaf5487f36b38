import { type Artifact, isOpen, type Message, type Task, type TaskStatus } from "../a2a/objects.ts";
import type { Pending, Waiting } from "../backends/hosted/waiting.ts";
import { JsonBudget, type JsonLimits } from "../lib/json/counter.ts";
import { parseExact } from "../lib/json/exact.ts";
import type { Store } from "./sqlite/database.ts";

/**
 * The rows follow the ownership records, so retention and the per-caller cap cover both. An open task is never removed.
 * If it is idle when its retention ends it falls due instead, so that both sides hear that it was given up.
 */
const FORMAT = [
  `CREATE TABLE hosted_tasks (id TEXT PRIMARY KEY, owner TEXT NOT NULL, context_id TEXT NOT NULL, received INTEGER NOT NULL,
     in_handler INTEGER NOT NULL, deadline INTEGER, had_approval INTEGER NOT NULL, open INTEGER NOT NULL,
     waiting TEXT NOT NULL, status TEXT NOT NULL, artifacts TEXT NOT NULL);
   CREATE INDEX hosted_deadlines ON hosted_tasks (deadline) WHERE deadline IS NOT NULL;
   CREATE INDEX hosted_in_handler ON hosted_tasks (in_handler) WHERE in_handler;
   CREATE TABLE hosted_messages (id INTEGER PRIMARY KEY, task_id TEXT NOT NULL, repeat_key BLOB, body TEXT NOT NULL);
   CREATE INDEX hosted_history ON hosted_messages (task_id);
   CREATE UNIQUE INDEX hosted_repeats ON hosted_messages (repeat_key) WHERE repeat_key IS NOT NULL;
   CREATE TRIGGER hosted_task_kept BEFORE DELETE ON tasks WHEN (SELECT open FROM hosted_tasks WHERE id = old.id) BEGIN
     UPDATE hosted_tasks SET deadline = 0 WHERE id = old.id AND deadline IS NULL AND NOT in_handler;
     SELECT RAISE(IGNORE); END;
   CREATE TRIGGER hosted_task_removed AFTER DELETE ON tasks BEGIN
     DELETE FROM hosted_tasks WHERE id = old.id;
     DELETE FROM hosted_messages WHERE task_id = old.id; END`,
];

const MAX_HISTORY = 1000;
const DUE_AT_ONCE = 100;

export interface HostedTask extends Pending {
  id: string;
  owner: string;
  contextId: string;
  /** How many messages its owner has sent. */
  received: number;
  /** Whether a handler call is under way, whose outcome a crash would leave unknown. */
  inHandler: boolean;
  status: TaskStatus;
  artifacts: Artifact[];
}

interface Row {
  id: string;
  owner: string;
  context_id: string;
  received: number;
  in_handler: number;
  had_approval: number;
  waiting: string;
  status: string;
  artifacts: string;
}

/** Hosted tasks and their messages in SQLite. Every method joins a transaction or a read that the caller began. */
export class HostedRows {
  readonly #sql;
  #charactersRead = 0;

  constructor(store: Store) {
    store.migrate("hosted_tasks", FORMAT);
    this.#sql = {
      get: store.query<Row>("SELECT * FROM hosted_tasks WHERE id = ?"),
      put: store.query(
        `INSERT INTO hosted_tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11) ON CONFLICT DO UPDATE
         SET received = ?4, in_handler = ?5, deadline = ?6, had_approval = ?7, open = ?8, waiting = ?9, status = ?10, artifacts = ?11`,
      ),
      due: store.query<{ id: string }>("SELECT id FROM hosted_tasks WHERE deadline <= ? LIMIT ?"),
      inHandler: store.query<{ id: string }>("SELECT id FROM hosted_tasks WHERE in_handler"),
      addMessage: store.query("INSERT INTO hosted_messages (task_id, repeat_key, body) VALUES (?, ?, ?)"),
      repeated: store.query<{ task_id: string }>("SELECT task_id FROM hosted_messages WHERE repeat_key = ?"),
      previous: store.query<{ id: number; body: string }>(
        "SELECT id, body FROM hosted_messages WHERE task_id = +? AND id < ? ORDER BY id DESC LIMIT 1",
      ),
    };
  }

  /** Runs `work`, and also gives the size of the rows that it read. */
  measured<T>(work: () => T): [result: T, bytes: number] {
    const before = this.#charactersRead;
    return [work(), this.#charactersRead - before];
  }

  get(id: string): HostedTask | undefined {
    const row = this.#sql.get.get(id);
    if (!row) return undefined;
    this.#charactersRead += row.status.length + row.artifacts.length;
    return {
      id,
      owner: row.owner,
      contextId: row.context_id,
      received: row.received,
      inHandler: row.in_handler === 1,
      hadApproval: row.had_approval === 1,
      waiting: JSON.parse(row.waiting) as Waiting[],
      status: parseExact(row.status) as TaskStatus,
      artifacts: parseExact(row.artifacts) as Artifact[],
    };
  }

  put({ id, owner, contextId, received, inHandler, hadApproval, waiting, status, artifacts }: HostedTask): void {
    const deadline = waiting.length > 0 ? Math.min(...waiting.map((item) => Date.parse(item.deadline))) : null;
    const texts = [waiting, status, artifacts].map((value) => JSON.stringify(value));
    const flags = [hadApproval, isOpen(status.state)].map(Number);
    this.#sql.put.run(id, owner, contextId, received, Number(inHandler), deadline, ...flags, ...texts);
  }

  dueBy(nowMs: number): string[] {
    return this.#sql.due.all(nowMs, DUE_AT_ONCE).map((row) => row.id);
  }

  inHandler(): string[] {
    return this.#sql.inHandler.all().map((row) => row.id);
  }

  addMessage(taskId: string, message: Message, idempotencyKey: Buffer | null = null): void {
    this.#sql.addMessage.run(taskId, idempotencyKey, JSON.stringify(message));
  }

  /** The task that an earlier message with this key went to. */
  repeated(key: Buffer): string | undefined {
    return this.#sql.repeated.get(key)?.task_id;
  }

  /** The newest messages of a task that fit the budget, oldest first. `whole` is false if the budget cut it short. */
  history(taskId: string, budget: JsonBudget, limit: number = MAX_HISTORY): { messages: Message[]; whole: boolean } {
    const messages: Message[] = [];
    for (let before = Number.MAX_SAFE_INTEGER; messages.length < Math.min(limit, MAX_HISTORY); ) {
      const row = this.#sql.previous.get(taskId, before);
      if (!row) break;
      this.#charactersRead += row.body.length;
      if (!budget.take(row.body, 4)) return { messages: messages.reverse(), whole: false };
      messages.push(parseExact(row.body) as Message);
      before = row.id;
    }
    return { messages: messages.reverse(), whole: true };
  }

  /** A task as its owner sees it. Old history is left out where the reply would otherwise pass the body limits. */
  view(task: HostedTask, limits: JsonLimits, metadata: Task["metadata"], historyLength?: number): Task {
    const { id, contextId, status, artifacts } = task;
    const view: Task = { id, contextId, status, artifacts: artifacts.length > 0 ? artifacts : undefined, metadata };
    if (historyLength === 0) return view;
    const budget = new JsonBudget(limits);
    budget.take(JSON.stringify(view), 2);
    return { ...view, history: this.history(id, budget, historyLength).messages };
  }
}
