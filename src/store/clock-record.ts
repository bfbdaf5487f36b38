import { MAX_AHEAD_SECONDS } from "../authority/proof.ts";
import { CLAIM_RETENTION_MS } from "../authority/replay.ts";
import type { Period } from "../identity/svid.ts";
import type { Clock } from "../lib/clock.ts";
import type { Database, Schema } from "./database.ts";
import { bootId } from "./replay-journal.ts";
import { type ClockHistory, RetentionClock } from "./retention-clock.ts";

/** One row, whose `content` is a `Saved` as JSON. */
export const CLOCK_SCHEMA: Schema = {
  name: "clock",
  steps: ["CREATE TABLE clock_history (one INTEGER PRIMARY KEY CHECK (one = 1), content TEXT NOT NULL)"],
};

/** How often `ClockRecord.update` must be called. */
export const CLOCK_UPDATE_MS = 5000;
const SAVE_EVERY_MS = 60_000;
/** A reading of the database's clock that took longer says too little about the time. */
const MAX_ROUND_TRIP_MS = 250;
const MAX_CRASHES = 8;

interface Saved extends ClockHistory {
  savedAt: number;
  /** The run of the operating system in which it was saved. Absent once the sidecar has stopped in order. */
  boot?: string;
  crashes: Period[];
}

/** Keeps a site's `RetentionClock` across restarts, in its first agent's database. */
export class ClockRecord {
  readonly time: RetentionClock;
  #database: Database | undefined;
  #saved = { runningMs: 0, lastSetting: 0 };
  #crashes: Period[] = [];

  constructor(
    private readonly clock: Clock,
    private readonly boot: string = bootId(),
  ) {
    this.time = new RetentionClock(clock);
  }

  /** Call it before anything expires. `lastUsedAt` dates a state that has no history yet, and is undefined for a new one. */
  async open(database: Database, lastUsedAt: () => Promise<number | undefined>): Promise<void> {
    await database.migrate(CLOCK_SCHEMA);
    if (database.isShared) this.time.compareWith(await timeAt(database));
    const row = await database.read((tx) => tx.get<{ content: string }>("SELECT content FROM clock_history"));
    const saved = row && (JSON.parse(row.content) as Saved);
    const offset = saved ? 0 : ((await lastUsedAt()) ?? this.time.earliest(0));
    this.time.resume(saved ?? { runningMs: 0, settings: [{ since: 0, offset }] });
    this.#crashes = saved?.crashes ?? [];
    if (saved?.boot !== undefined && saved.boot !== this.boot) this.#addCrash(saved.savedAt);
    this.#database = database;
    await this.#save(this.boot);
  }

  /** Whether a proof of this date may have been used just before the machine crashed, so that its claim was lost. */
  mayHaveLostProof(issuedAtMs: number): boolean {
    return this.#crashes.some(({ from, until }) => from <= issuedAtMs && issuedAtMs < until);
  }

  /** Saves a step of the clock at once, and otherwise the running time once a minute. */
  async update(): Promise<void> {
    if (this.#database?.isShared) {
      const askedAt = this.clock.elapsed();
      const sharedNow = await timeAt(this.#database);
      if (this.clock.elapsed() - askedAt <= MAX_ROUND_TRIP_MS) this.time.compareWith(sharedNow);
    }
    const { runningMs, settings } = this.time.history();
    if (runningMs - this.#saved.runningMs >= SAVE_EVERY_MS || settings.at(-1)?.since !== this.#saved.lastSetting)
      await this.#save(this.boot);
  }

  /** It never rejects, because a run that was not saved only makes records last longer. */
  async close(): Promise<void> {
    // A stop must not wait for a database that is away, and the replicas that remain keep its history.
    if (!this.#database?.isShared) await this.#save(undefined).catch(() => {});
    this.#database = undefined;
  }

  #addCrash(savedAt: number): void {
    const [now, latest] = [this.clock.now(), savedAt + SAVE_EVERY_MS + 2 * CLOCK_UPDATE_MS + MAX_AHEAD_SECONDS * 1000];
    // Proofs from this second on are new, unless the clock now reads a time before the crash.
    const until = now >= savedAt ? Math.min(now - (now % 1000), latest) : latest;
    this.#crashes = [...this.#crashes, { from: savedAt - CLAIM_RETENTION_MS, until }].slice(-MAX_CRASHES);
  }

  async #save(boot: string | undefined): Promise<void> {
    const history = this.time.history();
    const content = JSON.stringify({
      ...history,
      savedAt: this.clock.now(),
      boot,
      crashes: this.#crashes,
    } satisfies Saved);
    const sql = "INSERT INTO clock_history VALUES (1, ?) ON CONFLICT (one) DO UPDATE SET content = excluded.content";
    await this.#database?.commit((tx) => tx.run(sql, content));
    this.#saved = { runningMs: history.runningMs, lastSetting: history.settings.at(-1)?.since ?? 0 };
  }
}

/** The time on a PostgreSQL server. */
async function timeAt(database: Database): Promise<number> {
  const sql = "SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint AS now";
  return ((await database.read((tx) => tx.get(sql))) as { now: number }).now;
}

/** When state that an earlier release wrote was last in use, as far as its contexts and outcomes show. */
export async function lastUseOf(database: Database, outcomes: Database | undefined): Promise<number | undefined> {
  const newest = async (from: Database | undefined, sql: string): Promise<number[]> => {
    const row = await from?.read((tx) => tx.get<{ newest: number | null }>(sql));
    return row?.newest ? [row.newest] : [];
  };
  const times = [
    ...(await newest(database, "SELECT max(used_at) AS newest FROM contexts")),
    ...(await newest(outcomes, "SELECT max(claimed_at) AS newest FROM outcomes")),
  ];
  return times.length > 0 ? Math.max(...times) : undefined;
}
