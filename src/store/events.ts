import { randomUUID } from "node:crypto";
import type { JsonObject } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import { cursorAt, type EventPosition, type LogStart, positionOf, RESTORED } from "./event-cursors.ts";
import type { TaskSenders } from "./ownership.ts";
import { OPEN_STATE_NUMBERS, type SendersRow, sendersIn } from "./ownership-rows.ts";
import type { RetentionClock } from "./retention-clock.ts";
import { rowBytes } from "./stored-bytes.ts";

export const EVENTS_SCHEMA: Schema = {
  name: "events",
  steps: [
    `CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, type TEXT NOT NULL, created_at INTEGER NOT NULL,
     earlier TEXT, payload TEXT NOT NULL);
   CREATE TABLE event_log (one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dropped_through INTEGER NOT NULL);
   INSERT INTO event_log VALUES (1, lower(hex(randomblob(6))), 0)`,
    "ALTER TABLE events ADD COLUMN message_key BLOB",
    "ALTER TABLE events ADD COLUMN tag TEXT; ALTER TABLE event_log ADD COLUMN dropped_tag TEXT",
  ],
  postgres: {
    1: `CREATE TABLE events (id INTEGER PRIMARY KEY, type TEXT NOT NULL, created_at INTEGER NOT NULL, earlier TEXT,
       payload TEXT NOT NULL);
     CREATE TABLE event_log (one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dropped_through INTEGER NOT NULL);
     INSERT INTO event_log VALUES (1, right(gen_random_uuid()::text, 12), 0)`,
  },
};

const PAGE_EVENTS = 100;
const PAGE_BYTES = 4 * 1024 * 1024;
const SWEEP_ROWS = 500;
/** How many events one unit of work looks at, so that a long run of ended tasks holds up no call. */
const SCAN_ROWS = 200;
/** How often a waiting reader looks for the events of other replicas, or at an event that is held back. */
const POLL_MS = 100;

export type EventType = "a2a.task.created" | "a2a.task.message" | "a2a.task.canceled" | "a2a.sent_task.updated";

/** An event, and what is known about its task. */
interface Listed extends EventPosition, SendersRow {
  type: EventType | typeof RESTORED;
  /** Null unless the task is open. */
  owner: string | null;
}

/** The payload of a hosted task's event begins with its `taskId`, which is a UUID. */
const LIST = `SELECT events.id, tag, type, owners.name AS owner, signing_keys, parties FROM events
  LEFT JOIN tasks ON tasks.id = substr(payload, 12, 36) AND state IN (${OPEN_STATE_NUMBERS})
  LEFT JOIN owners ON owners.id = tasks.owner
  WHERE events.id > +? ORDER BY events.id LIMIT ${SCAN_ROWS}`;

interface Page {
  events: string[];
  next: string;
  /** What follows `next`: no event, more to look at, or an event that is held back. */
  beyond: "nothing" | "more" | "held";
}

interface Row extends EventPosition {
  created_at: number;
  earlier: string | null;
  message_key: Uint8Array | null;
  payload: string;
}

/** What an event refers to instead of holding it, so that no large message is on disk twice. */
export interface EventReferences {
  /** The ids of the tasks whose messages are the event's `history`. */
  earlier?: string[];
  /** The idempotency key of the message whose `parts` and `metadata` are the event's. */
  messageKey?: Uint8Array;
}

/** What reading needs to know about hosted tasks. */
export interface TaskReader {
  /** Gives the members of a payload that its references stand for. */
  references(tx: Transaction, references: EventReferences): Promise<JsonObject>;
  /** Whether those behind an open task still have access. */
  admits(owner: string, senders: TaskSenders): boolean;
}

/**
 * What the agent has to hear about, in order. An event that asks for work is passed over once its task has ended. It is
 * held back while its caller has no access, which lasts until the task is canceled or the access is back.
 */
export class EventLog {
  readonly #waiting = new Set<() => void>();
  /** When the last read ended, as a reading of `performance.now`. */
  #readAt = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly database: Database,
    private readonly time: RetentionClock,
    private readonly tasks: TaskReader,
  ) {}

  /** Joins the transaction of the change that the event reports. Resolves to about how many bytes the event takes. */
  async append(
    tx: Transaction,
    type: EventType,
    payload: JsonObject,
    { earlier, messageKey }: EventReferences = {},
  ): Promise<number> {
    const text = JSON.stringify(payload);
    const sql = "INSERT INTO events (type, created_at, earlier, message_key, tag, payload) VALUES (?, ?, ?, ?, ?, ?)";
    const references = [earlier ? JSON.stringify(earlier) : null, messageKey ?? null];
    await tx.run(sql, type, this.time.latest(), ...references, randomUUID().slice(-12), text);
    for (const wake of this.#waiting) wake();
    return rowBytes(text);
  }

  /** The JSON of the events after `cursor`, waiting for one until `wait` ends. Only what is on disk is returned. */
  async read(cursor: string | undefined, wait: Lifetime): Promise<string> {
    for (let after = cursor; ; ) {
      const { promise: appended, resolve: wake } = Promise.withResolvers<void>();
      let poll: ReturnType<typeof setTimeout> | undefined;
      this.#waiting.add(wake);
      try {
        const { events, next, beyond } = await this.database.commitDurably((tx) => this.#page(tx, after));
        if (events.length > 0 || (wait.reason && beyond !== "more"))
          return `{"events":[${events.join(",")}],"cursor":"${next}"}`;
        after = next;
        if (beyond === "more") continue;
        if (beyond === "held" || this.database.isShared) poll = setTimeout(wake, POLL_MS);
        await wait.race(appended).catch(() => {});
      } finally {
        clearTimeout(poll);
        this.#waiting.delete(wake);
        this.#readAt = performance.now();
      }
    }
  }

  /** Whether the agent is reading events from this process, or did so within the last `ms`. */
  wasReadWithin(ms: number): boolean {
    return this.#waiting.size > 0 || performance.now() - this.#readAt < ms;
  }

  /** Drops the events that are older than `retentionMs`. */
  async sweep(retentionMs: number): Promise<void> {
    const step = async (tx: Transaction): Promise<boolean> => {
      const rows = await tx.all<Row>("SELECT id, tag, created_at FROM events ORDER BY id LIMIT ?", SWEEP_ROWS);
      const cutoff = this.time.cutoff(retentionMs);
      // An event is older than those after it, even if a clock that was ahead dated it later.
      const last = rows.findLast((row) => row.created_at < cutoff);
      if (!last) return false;
      await tx.run("DELETE FROM events WHERE id <= ?", last.id);
      await tx.run("UPDATE event_log SET dropped_through = ?, dropped_tag = ?", last.id, last.tag);
      return last === rows.at(-1);
    };
    while (await this.database.commit(step));
  }

  async #page(tx: Transaction, cursor: string | undefined): Promise<Page> {
    const start = (await tx.get("SELECT name, dropped_through AS id, dropped_tag AS tag FROM event_log")) as LogStart;
    let through = cursor === undefined ? start : await positionOf(tx, cursor, start);
    const rows = await tx.all<Listed>(LIST, through.id);
    const events: string[] = [];
    const page = (beyond: Page["beyond"]): Page => ({ events, next: cursorAt(start, through), beyond });
    let bytes = 0;
    for (const row of rows) {
      if (events.length === PAGE_EVENTS || bytes >= PAGE_BYTES) return page("more");
      const asksForWork = row.type === "a2a.task.created" || row.type === "a2a.task.message";
      if (asksForWork && row.owner && !this.tasks.admits(row.owner, sendersIn(row))) return page("held");
      through = row;
      if (row.type === RESTORED || (asksForWork && !row.owner)) continue;
      const event = await this.#json(tx, row, cursorAt(start, row));
      events.push(event);
      bytes += event.length;
    }
    return page(rows.length === SCAN_ROWS ? "more" : "nothing");
  }

  async #json(tx: Transaction, { id, type }: Listed, cursor: string): Promise<string> {
    const row = (await tx.get("SELECT * FROM events WHERE id = ?", id)) as Row;
    const references = {
      earlier: row.earlier ? JSON.parse(row.earlier) : undefined,
      messageKey: row.message_key ?? undefined,
    };
    const more = JSON.stringify(await this.tasks.references(tx, references));
    const payload = more === "{}" ? row.payload : `${row.payload.slice(0, -1)},${more.slice(1)}`;
    const createdAt = new Date(row.created_at).toISOString();
    return `{"id":"${cursor}","type":"${type}","createdAt":"${createdAt}","payload":${payload}}`;
  }
}
