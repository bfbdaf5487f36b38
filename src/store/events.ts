import { Refusal } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";

export const EVENTS_SCHEMA: Schema = {
  name: "events",
  steps: [
    `CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, type TEXT NOT NULL, created_at INTEGER NOT NULL,
     earlier TEXT, payload TEXT NOT NULL);
   CREATE TABLE event_log (one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dropped_through INTEGER NOT NULL);
   INSERT INTO event_log VALUES (1, lower(hex(randomblob(6))), 0)`,
    "ALTER TABLE events ADD COLUMN message_key BLOB",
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
/** How often a waiting reader looks for the events of other replicas. */
const POLL_MS = 100;

export type EventType = "a2a.task.created" | "a2a.task.message" | "a2a.task.canceled" | "a2a.sent_task.updated";

interface Row {
  id: number;
  type: EventType;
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

/** Gives the members of a payload that its references stand for. */
export type ReferenceReader = (tx: Transaction, references: EventReferences) => Promise<JsonObject>;

/**
 * What the agent has to hear about, in order. A cursor is the log's name and an event's number, so one from a log that
 * was replaced is refused instead of skipping events.
 */
export class EventLog {
  readonly #waiting = new Set<() => void>();
  /** When the last read ended, as a reading of `performance.now`. */
  #readAt = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly database: Database,
    private readonly time: RetentionClock,
    private readonly readReferences: ReferenceReader,
  ) {}

  /** Joins the transaction of the change that the event reports. */
  async append(
    tx: Transaction,
    type: EventType,
    payload: JsonObject,
    { earlier, messageKey }: EventReferences = {},
  ): Promise<void> {
    const sql = "INSERT INTO events (type, created_at, earlier, message_key, payload) VALUES (?, ?, ?, ?, ?)";
    const references = [earlier ? JSON.stringify(earlier) : null, messageKey ?? null];
    await tx.run(sql, type, this.time.latest(), ...references, JSON.stringify(payload));
    for (const wake of this.#waiting) wake();
  }

  /** The JSON of the events after `cursor`, waiting for one until `wait` ends. Only what is on disk is returned. */
  async read(cursor: string | undefined, wait: Lifetime): Promise<string> {
    for (;;) {
      const { promise: appended, resolve: wake } = Promise.withResolvers<void>();
      const poll = this.database.isShared ? setTimeout(wake, POLL_MS) : undefined;
      this.#waiting.add(wake);
      try {
        const { events, next } = await this.database.commitDurably((tx) => this.#page(tx, cursor));
        if (events.length > 0 || wait.reason) return `{"events":[${events.join(",")}],"cursor":"${next}"}`;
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
      const rows = await tx.all<Row>("SELECT id, created_at FROM events ORDER BY id LIMIT ?", SWEEP_ROWS);
      const kept = rows.findIndex((row) => row.created_at >= this.time.earliest() - retentionMs);
      const last = rows[(kept < 0 ? rows.length : kept) - 1];
      if (!last) return false;
      await tx.run("DELETE FROM events WHERE id <= ?", last.id);
      await tx.run("UPDATE event_log SET dropped_through = ?", last.id);
      return kept < 0;
    };
    while (await this.database.commit(step));
  }

  async #page(tx: Transaction, cursor: string | undefined): Promise<{ events: string[]; next: string }> {
    const log = (await tx.get(`SELECT name, dropped_through AS first,
      coalesce((SELECT max(id) FROM events), dropped_through) AS last FROM event_log`)) as Bounds;
    let through = cursor === undefined ? log.first : positionOf(cursor, log);
    const events: string[] = [];
    for (let bytes = 0; events.length < PAGE_EVENTS && bytes < PAGE_BYTES; ) {
      const row = await tx.get<Row>("SELECT * FROM events WHERE id > ? ORDER BY id LIMIT 1", through);
      if (!row) break;
      const createdAt = new Date(row.created_at).toISOString();
      const references = {
        earlier: row.earlier ? JSON.parse(row.earlier) : undefined,
        messageKey: row.message_key ?? undefined,
      };
      const more = JSON.stringify(await this.readReferences(tx, references));
      const payload = more === "{}" ? row.payload : `${row.payload.slice(0, -1)},${more.slice(1)}`;
      events.push(
        `{"id":"${log.name}-${row.id}","type":"${row.type}","createdAt":"${createdAt}","payload":${payload}}`,
      );
      bytes += payload.length;
      through = row.id;
    }
    return { events, next: `${log.name}-${through}` };
  }
}

type Bounds = { name: string; first: number; last: number };

function positionOf(cursor: string, log: Bounds): number {
  const [, name, number] = /^([0-9a-f]{12})-(\d{1,15})$/.exec(cursor) ?? [];
  const refuse = (problem: string, status: number): Refusal =>
    new Refusal("ERR_INVALID_REQUEST", `after: ${problem}; leave it out to start at the oldest event`, { status });
  if (name !== log.name || Number(number) > log.last) throw refuse("is not a cursor from this sidecar", 400);
  if (Number(number) < log.first) throw refuse("later events have passed a2a.tasks.retention", 410);
  return Number(number);
}
