import { type Artifact, isOpen, type Message, type TaskStatus } from "../a2a/objects.ts";
import { DAY_MS } from "../lib/clock.ts";
import { type JsonBudget, type JsonSize, MeasuredJson } from "../lib/json/counter.ts";
import { parseExact } from "../lib/json/exact.ts";
import { marks } from "./batch.ts";
import type { Schema, Transaction } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";
import { rowBytes } from "./stored-bytes.ts";

/**
 * The rows follow the ownership records, so retention and the per-caller cap cover both. An open task is never removed.
 * If it is idle when its retention ends it falls due instead, so that both sides hear that it was given up.
 */
export const HOSTED_TASKS_SCHEMA: Schema = {
  name: "hosted_tasks",
  steps: [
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
    // The origin of a task that is open already is in the event that announced it.
    `ALTER TABLE hosted_tasks ADD COLUMN origin TEXT;
     ALTER TABLE hosted_tasks ADD COLUMN unannounced TEXT;
     UPDATE hosted_tasks SET origin = json_object('root', json_extract(payload, '$.context.chain.rootTokenId'),
         'tenant', json_extract(payload, '$.context.chain.originatorTenantId'),
         'taskRef', json_extract(payload, '$.context.predicates.task_ref'))
       FROM events WHERE hosted_tasks.id = substr(payload, 12, 36) AND open AND type = 'a2a.task.created'
         AND json_valid(payload)`,
    // When the task got its present `deadline`.
    "ALTER TABLE hosted_tasks ADD COLUMN deadline_set_at INTEGER",
    // These are a message's `JsonSize`. They are null for an older message, which is measured when it is read.
    "ALTER TABLE hosted_messages ADD COLUMN nodes INTEGER; ALTER TABLE hosted_messages ADD COLUMN deepest INTEGER",
  ],
  postgres: {
    1: `CREATE TABLE hosted_tasks (id TEXT PRIMARY KEY, owner TEXT NOT NULL, context_id TEXT NOT NULL, received INTEGER NOT NULL,
       in_handler INTEGER NOT NULL, deadline INTEGER, had_approval INTEGER NOT NULL, open INTEGER NOT NULL,
       waiting TEXT NOT NULL, status TEXT NOT NULL, artifacts TEXT NOT NULL);
     CREATE INDEX hosted_deadlines ON hosted_tasks (deadline) WHERE deadline IS NOT NULL;
     CREATE INDEX hosted_in_handler ON hosted_tasks (in_handler) WHERE in_handler <> 0;
     CREATE TABLE hosted_messages (id INTEGER PRIMARY KEY, task_id TEXT NOT NULL, repeat_key BLOB, body TEXT NOT NULL);
     CREATE INDEX hosted_history ON hosted_messages (task_id, id);
     CREATE UNIQUE INDEX hosted_repeats ON hosted_messages (repeat_key) WHERE repeat_key IS NOT NULL;
     CREATE FUNCTION remove_hosted_task() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       IF (SELECT open <> 0 FROM hosted_tasks WHERE id = old.id) THEN
         UPDATE hosted_tasks SET deadline = 0 WHERE id = old.id AND deadline IS NULL AND in_handler = 0;
         RETURN NULL;
       END IF;
       DELETE FROM hosted_tasks WHERE id = old.id;
       DELETE FROM hosted_messages WHERE task_id = old.id;
       RETURN old; END $$;
     CREATE TRIGGER hosted_task_removed BEFORE DELETE ON tasks FOR EACH ROW EXECUTE FUNCTION remove_hosted_task()`,
    2: "ALTER TABLE hosted_tasks ADD COLUMN origin TEXT, ADD COLUMN unannounced TEXT",
  },
};

const MAX_HISTORY = 1000;
const SMALL_MESSAGE_BYTES = 4096;
const DUE_AT_ONCE = 100;
/** How many messages are read together with a page of tasks. A task whose messages are not among them is read alone. */
const LISTED_MESSAGES = 500;
/** A list of ids is padded to a multiple of this, because an engine keeps a statement for each length. */
const ID_STEP = 10;

/** Gives null in place of a large value, so that reading many rows takes a bounded amount of memory. */
function ifSmall(column: string): string {
  return `CASE WHEN octet_length(${column}) <= ${SMALL_MESSAGE_BYTES} THEN ${column} END AS ${column}`;
}

/**
 * Joins a task's newest messages in the database, which is several times as fast as reading them as rows. In place of a
 * large message, or of one that an engine stores in another form, it puts the message's id between newlines. Stored JSON has none.
 */
const JOIN_HISTORY = `SELECT group_concat(piece) AS joined, sum(bytes) AS bytes, sum(nodes) AS nodes, max(deepest) AS deepest,
    count(*) - count(nodes) AS unmeasured
  FROM (SELECT id, nodes, deepest, octet_length(body) AS bytes,
      CASE WHEN octet_length(body) <= ${SMALL_MESSAGE_BYTES} AND body > ' ' THEN body ELSE '\n' || id || '\n' END AS piece
    FROM hosted_messages WHERE task_id = +?1 AND id >= coalesce(
      (SELECT id FROM hosted_messages WHERE task_id = +?1 ORDER BY id DESC LIMIT 1 OFFSET +?2), 0)
    ORDER BY id) AS newest`;

/** Messages as JSON with commas between, and their size together. */
export interface JoinedMessages extends JsonSize {
  joined: string;
}

/** A small task as it is stored. `status`, `artifacts` and each message are JSON. */
export interface TaskText {
  id: string;
  contextId: string;
  status: string;
  artifacts: string;
  /** All of its messages, oldest first, if they were read too. */
  messages?: string[];
}

export interface HostedTask extends Pending {
  id: string;
  owner: string;
  contextId: string;
  /** How many messages its owner has sent. */
  received: number;
  /** Whether a handler call is under way, whose outcome a crash would leave unknown. */
  inHandler: boolean;
  /** Absent if it was opened without a chain. */
  origin?: ChainOrigin;
  /** Its first event as JSON, for as long as that is kept from workers because a handler is being called. */
  unannounced?: string;
  status: TaskStatus;
  artifacts: Artifact[];
}

/** What ties a later chain to the one that opened a task. */
export interface ChainOrigin {
  root: string;
  tenant: string;
  taskRef: string | undefined;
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
  origin: string | null;
  unannounced: string | null;
}

/** The tables of hosted tasks and their messages, within one transaction. */
export class HostedTaskRows {
  /** The size of the rows that were read, which callers count against the memory limit. */
  bytesRead = 0;
  /** The size of the rows that were written to stay, which callers count against the owner's quota. */
  bytesWritten = 0;

  constructor(private readonly tx: Transaction) {}

  async get(id: string): Promise<HostedTask | undefined> {
    const row = await this.tx.get<Row>("SELECT * FROM hosted_tasks WHERE id = ?", id);
    if (!row) return undefined;
    this.bytesRead += row.status.length + row.artifacts.length;
    return {
      id,
      owner: row.owner,
      contextId: row.context_id,
      received: row.received,
      inHandler: row.in_handler === 1,
      hadApproval: row.had_approval === 1,
      origin: row.origin ? (JSON.parse(row.origin) as ChainOrigin) : undefined,
      unannounced: row.unannounced ?? undefined,
      waiting: JSON.parse(row.waiting) as Waiting[],
      status: parseExact(row.status) as TaskStatus,
      artifacts: parseExact(row.artifacts) as Artifact[],
    };
  }

  async put({
    id,
    owner,
    contextId,
    received,
    inHandler,
    hadApproval,
    waiting,
    status,
    artifacts,
    origin,
    unannounced,
  }: HostedTask): Promise<void> {
    const deadline = waiting.length > 0 ? Math.min(...waiting.map((item) => Date.parse(item.deadline))) : null;
    const texts = [waiting, status, artifacts].map((value) => JSON.stringify(value));
    // An open task's row is written again and again, and its last form is the one that stays.
    if (!isOpen(status.state)) for (const text of texts) this.bytesWritten += rowBytes(text);
    const flags = [hadApproval, isOpen(status.state)].map(Number);
    const sql = `INSERT INTO hosted_tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14)
      ON CONFLICT (id) DO UPDATE SET received = ?4, in_handler = ?5, deadline = ?6, had_approval = ?7, open = ?8,
        waiting = ?9, status = ?10, artifacts = ?11, unannounced = ?13,
        deadline_set_at = CASE WHEN hosted_tasks.deadline = excluded.deadline THEN hosted_tasks.deadline_set_at ELSE ?14 END`;
    const optional = [origin ? JSON.stringify(origin) : null, unannounced ?? null];
    await this.tx.run(
      sql,
      id,
      owner,
      contextId,
      received,
      Number(inHandler),
      deadline,
      ...flags,
      ...texts,
      ...optional,
      deadline === null ? null : Date.parse(status.timestamp ?? "") || null,
    );
  }

  /** The tasks whose deadline the wall clock has reached, and which has surely come. */
  async due(nowMs: number, time: RetentionClock): Promise<{ id: string; setAt: number }[]> {
    // A row from an earlier release does not say when its deadline was set.
    const sql = `SELECT id, deadline, coalesce(deadline_set_at, deadline - ${DAY_MS}) AS "setAt" FROM hosted_tasks
      WHERE deadline <= ?`;
    const rows = await this.tx.all<{ id: string; deadline: number; setAt: number }>(sql, nowMs);
    return rows
      .values()
      .filter(({ deadline, setAt }) => time.hasPassed(deadline, setAt))
      .take(DUE_AT_ONCE)
      .toArray();
  }

  inHandler(): Promise<{ id: string }[]> {
    return this.tx.all("SELECT id FROM hosted_tasks WHERE in_handler");
  }

  /** Resolves to whether the message is large. */
  async addMessage(taskId: string, message: Message, idempotencyKey: Buffer | null = null): Promise<boolean> {
    const body = JSON.stringify(message);
    this.bytesWritten += rowBytes(body);
    const { nodes, deepest } = new MeasuredJson(body).shape;
    const sql = "INSERT INTO hosted_messages (task_id, repeat_key, body, nodes, deepest) VALUES (?, ?, ?, ?, ?)";
    await this.tx.run(sql, taskId, idempotencyKey, body, nodes, deepest);
    return body.length > SMALL_MESSAGE_BYTES;
  }

  /** The id of the task that a message with this key went to. */
  async taskOf(idempotencyKey: Buffer): Promise<string | undefined> {
    const sql = "SELECT task_id FROM hosted_messages WHERE repeat_key = ?";
    return (await this.tx.get<{ task_id: string }>(sql, idempotencyKey))?.task_id;
  }

  /** Makes a repeat of the task's message count as a new message. */
  async forgetRepeats(taskId: string): Promise<void> {
    await this.tx.run("UPDATE hosted_messages SET repeat_key = NULL WHERE task_id = ?", taskId);
  }

  /** Those of an owner's tasks that are small, by id, in two statements however many there are. */
  async smallTasks(
    owner: string,
    ids: readonly string[],
    wanted: { artifacts: boolean; messages: boolean },
  ): Promise<Map<string, TaskText>> {
    const padded = ids.concat(Array(ID_STEP - 1 - ((ids.length - 1) % ID_STEP)).fill(""));
    const list = marks(padded);
    const artifacts = wanted.artifacts ? ifSmall("artifacts") : "'[]' AS artifacts";
    const ofTasks = `SELECT id, context_id AS "contextId", ${ifSmall("status")}, ${artifacts} FROM hosted_tasks
      WHERE owner = +? AND id IN ${list}`;
    const ofMessages = `SELECT task_id, ${ifSmall("body")} FROM hosted_messages WHERE task_id IN ${list}
      ORDER BY task_id, id LIMIT ${LISTED_MESSAGES}`;
    const [rows, messages] = await Promise.all([
      this.tx.all<TaskText>(ofTasks, owner, ...padded),
      wanted.messages ? this.tx.all<{ task_id: string; body: string | null }>(ofMessages, ...padded) : [],
    ]);
    const tasks = new Map<string, TaskText>();
    for (const row of rows) if (row.status && row.artifacts) tasks.set(row.id, row);
    const cutOff = messages[LISTED_MESSAGES - 1]?.task_id;
    for (const [id, group] of Map.groupBy(messages, (message) => message.task_id)) {
      const [task, bodies] = [tasks.get(id), group.map(({ body }) => body)];
      if (task && id !== cutOff && bodies.every((body) => body !== null)) task.messages = bodies;
    }
    return tasks;
  }

  /** A task's newest messages, oldest first. Gives nothing unless each has a stored size and their bytes fit the budget. */
  async joinedHistory(
    taskId: string,
    budget: JsonBudget,
    limit: number = MAX_HISTORY,
  ): Promise<JoinedMessages | undefined> {
    type Joined = JoinedMessages & { bytes: number; unmeasured: number };
    const row = await this.tx.get<Joined>(JOIN_HISTORY, taskId, Math.min(limit, MAX_HISTORY) - 1);
    if (!row?.joined || row.unmeasured > 0 || !budget.hasRoomFor(row.bytes)) return undefined;
    if (!row.joined.includes("\n")) return row;
    const pieces = row.joined.split("\n").map((piece, index) => (index % 2 === 0 ? piece : this.#body(Number(piece))));
    return { ...row, joined: (await Promise.all(pieces)).join("") };
  }

  /** The JSON of a task's newest messages that fit the budget, oldest first. `whole` is false if the budget cut it short. */
  async history(
    taskId: string,
    budget: JsonBudget,
    limit: number = MAX_HISTORY,
  ): Promise<{ messages: string[]; whole: boolean }> {
    // A large message is read only once all the newer ones are known to fit.
    const sql = `SELECT id, octet_length(body) AS bytes, ${ifSmall("body")}
      FROM hosted_messages WHERE task_id = +? ORDER BY id DESC LIMIT +?`;
    const rows = await this.tx.all<{ id: number; bytes: number; body: string | null }>(
      sql,
      taskId,
      Math.min(limit, MAX_HISTORY),
    );
    const bodies: string[] = [];
    for (const { id, bytes, body: small } of rows) {
      if (!budget.hasRoomFor(bytes)) break;
      const body = small ?? (await this.#body(id));
      this.bytesRead += bytes;
      if (!budget.take(body, 4)) break;
      bodies.push(body);
    }
    return { messages: bodies.reverse(), whole: bodies.length === rows.length };
  }

  /** The message that was stored under this key, unless its task has been removed. */
  async message(idempotencyKey: Uint8Array): Promise<Message | undefined> {
    const row = await this.tx.get<{ body: string }>(
      "SELECT body FROM hosted_messages WHERE repeat_key = ?",
      idempotencyKey,
    );
    return row && (parseExact(row.body) as Message);
  }

  async #body(id: number): Promise<string> {
    return ((await this.tx.get("SELECT body FROM hosted_messages WHERE id = ?", id)) as { body: string }).body;
  }
}

/** A question or an approval that a task waits for. */
export interface Waiting {
  id: string;
  kind: "question" | "approval";
  /** The text of what was asked. */
  prompt: string;
  /** ISO 8601. Then it is denied. */
  deadline: string;
  /** Who may decide an approval. Without this list, the task's owner does. */
  deciders?: string[];
}

/** What a task waits for. */
export interface Pending {
  waiting: Waiting[];
  /** Whether an approval of this task has been decided or has passed its deadline. */
  hadApproval: boolean;
}
