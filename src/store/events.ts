import { Refusal } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { RetentionClock } from "./retention-clock.ts";
import type { Store } from "./sqlite/database.ts";

const FORMAT = [
  `CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, type TEXT NOT NULL, created_at INTEGER NOT NULL,
     earlier TEXT, payload TEXT NOT NULL);
   CREATE TABLE event_log (one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dropped_through INTEGER NOT NULL);
   INSERT INTO event_log VALUES (1, lower(hex(randomblob(6))), 0)`,
];

const PAGE_EVENTS = 100;
const PAGE_BYTES = 4 * 1024 * 1024;
const SWEEP_ROWS = 500;

export type EventType = "a2a.task.created" | "a2a.task.message" | "a2a.task.canceled" | "a2a.sent_task.updated";

interface Row {
  id: number;
  type: EventType;
  created_at: number;
  earlier: string | null;
  payload: string;
}

/**
 * What the agent has to hear about, in order. A cursor is the log's name and an event's number, so one from a log that
 * was replaced is refused instead of skipping events.
 */
export class EventLog {
  /** Gives the turns of earlier tasks. Events hold only their ids, or each short message would store a whole context. */
  historyOf: (taskIds: string[]) => unknown[] = () => [];
  readonly #name: string;
  readonly #insert;
  readonly #after;
  readonly #bounds;
  readonly #waiting = new Set<() => void>();

  constructor(
    private readonly store: Store,
    private readonly time: RetentionClock,
  ) {
    store.migrate("events", FORMAT);
    this.#name = store.query<{ name: string }>("SELECT name FROM event_log").get()?.name ?? "";
    this.#insert = store.query("INSERT INTO events (type, created_at, earlier, payload) VALUES (?, ?, ?, ?)");
    this.#after = store.query<Row>("SELECT * FROM events WHERE id > ? ORDER BY id LIMIT 1");
    this.#bounds = store.query<{ first: number; last: number }>(
      "SELECT dropped_through AS first, coalesce((SELECT max(id) FROM events), dropped_through) AS last FROM event_log",
    );
  }

  /** Joins the transaction of the change that the event reports. With `earlier`, its payload gains a `history`. */
  appendNow(type: EventType, payload: JsonObject, earlier?: string[]): void {
    this.#insert.run(type, this.time.latest(), earlier ? JSON.stringify(earlier) : null, JSON.stringify(payload));
    for (const wake of this.#waiting) wake();
  }

  /** The JSON of the events after `cursor`, waiting for one until `wait` ends. Only what is on disk is returned. */
  async read(cursor: string | undefined, wait: Lifetime): Promise<string> {
    for (;;) {
      const { promise: appended, resolve: wake } = Promise.withResolvers<void>();
      this.#waiting.add(wake);
      try {
        const { events, through } = await this.store.durably(() => this.#page(cursor));
        if (events.length > 0 || wait.reason)
          return `{"events":[${events.join(",")}],"cursor":"${this.#name}-${through}"}`;
        await wait.race(appended).catch(() => {});
      } finally {
        this.#waiting.delete(wake);
      }
    }
  }

  /** Drops a bounded number of events older than `retentionMs`, and says whether more may be due. */
  sweepNow(retentionMs: number): boolean {
    const before = this.time.earliest() - retentionMs;
    using oldest = this.store.query<{ id: number; created_at: number }>(
      "SELECT id, created_at FROM events ORDER BY id LIMIT ?",
    );
    const rows = oldest.all(SWEEP_ROWS);
    const kept = rows.findIndex((row) => row.created_at >= before);
    const last = rows[(kept < 0 ? rows.length : kept) - 1];
    if (!last) return false;
    for (const sql of ["DELETE FROM events WHERE id <= ?", "UPDATE event_log SET dropped_through = ?"]) {
      using statement = this.store.query(sql);
      statement.run(last.id);
    }
    return kept < 0;
  }

  #page(cursor: string | undefined): { events: string[]; through: number } {
    let through = this.#position(cursor);
    const events: string[] = [];
    for (let bytes = 0; events.length < PAGE_EVENTS && bytes < PAGE_BYTES; ) {
      const row = this.#after.get(through);
      if (!row) break;
      const createdAt = new Date(row.created_at).toISOString();
      const payload = this.#payloadOf(row);
      events.push(
        `{"id":"${this.#name}-${row.id}","type":"${row.type}","createdAt":"${createdAt}","payload":${payload}}`,
      );
      bytes += payload.length;
      through = row.id;
    }
    return { events, through };
  }

  #payloadOf({ payload, earlier }: Row): string {
    if (earlier === null) return payload;
    return `${payload.slice(0, -1)},"history":${JSON.stringify(this.historyOf(JSON.parse(earlier)))}}`;
  }

  #position(cursor: string | undefined): number {
    const { first, last } = this.#bounds.get() ?? { first: 0, last: 0 };
    if (cursor === undefined) return first;
    const [, name, number] = /^([0-9a-f]{12})-(\d{1,15})$/.exec(cursor) ?? [];
    if (name !== this.#name || Number(number) > last) {
      throw new Refusal(
        "ERR_INVALID_REQUEST",
        "after: is not a cursor from this sidecar; leave it out to start at the oldest event",
      );
    }
    if (Number(number) < first) {
      throw new Refusal(
        "ERR_INVALID_REQUEST",
        "after: later events have passed a2a.tasks.retention; leave it out to start at the oldest event",
        { status: 410 },
      );
    }
    return Number(number);
  }
}
