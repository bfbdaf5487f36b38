import { Database } from "bun:sqlite";
import { closeSync, openSync, rmSync } from "node:fs";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { type KeptCaller, MAX_BYTES_PER_ORGANIZATION, ROW_OVERHEAD_BYTES } from "./callers.ts";
import { RetentionClock } from "./retention-clock.ts";
import type { Held } from "./usage.ts";

const SWEEP_EVERY = 64;
const SWEEP_ROWS = 2 * SWEEP_EVERY;

interface Row {
  handle: string;
  id: string;
  owner: string;
  limited: number;
  expiresAt: number;
  keepUntil: number;
  text: string;
  seals: string;
  holders: string;
  workloadKey: string | null;
  sentFor: string | null;
}

/** One organization's rows, which take consecutive ids in order of arrival. */
interface Queue {
  first: number;
  next: number;
  bytes: number;
}

function open(path: string) {
  rmSync(path, { force: true });
  closeSync(openSync(path, "wx", 0o600));
  const database = new Database(path);
  // Nothing here outlives the process, so one endless transaction spills to disk only what the cache cannot hold.
  database.run(`PRAGMA page_size = 16384; PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF; PRAGMA cache_size = -6000; BEGIN;
    CREATE TABLE grants (place INTEGER PRIMARY KEY, prefix INTEGER, keepUntil INTEGER, size INTEGER, handle, id, owner,
      limited, expiresAt, text, seals, holders, workloadKey, sentFor);
    CREATE INDEX grants_by_prefix ON grants (prefix)`);
  return {
    database,
    queues: new Map<string, Queue>(),
    insert: database.prepare("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"),
    find: database.prepare<Row, [number, number, string]>(
      "SELECT * FROM grants WHERE prefix = +?1 AND keepUntil > ?2 AND ?3 IN (id, handle) ORDER BY place DESC LIMIT 1",
    ),
    removeIfDue: database.prepare<{ size: number }, [number, number]>(
      "DELETE FROM grants WHERE place = ? AND keepUntil <= ? RETURNING size",
    ),
  };
}

/** A caller's handle starts with the same twelve digits as its token id, so one small index finds a row by either. */
function prefixOf(id: string): number {
  return Number.parseInt(id.slice(0, 12), 16);
}

/** Verified authority that the agent may continue, in a scratch file that every start replaces. */
export class Continuations {
  #scratch: ReturnType<typeof open> | undefined;
  #kept = 0;
  #latestExpiry = 0;
  /** Its own, with no history, because nothing here outlives the process. */
  readonly #time: RetentionClock;

  constructor(
    private readonly path: string,
    private readonly clock: Clock,
    private readonly maxBytes: number = MAX_BYTES_PER_ORGANIZATION,
  ) {
    this.#time = new RetentionClock(clock);
    this.#scratch = open(path);
  }

  keep(
    { handle, id, owner, isLimited, expiresAt, keepUntil, chain, workloadKey, sentFor }: KeptCaller,
    organization: string,
  ): void {
    if (!chain) return;
    try {
      this.#scratch ??= open(this.path);
      const { queues, insert } = this.#scratch;

      let queue = queues.get(organization);
      if (!queue) {
        queue = { first: queues.size * 2 ** 36, next: queues.size * 2 ** 36, bytes: 0 };
        queues.set(organization, queue);
      }
      const holders = chain.holders.join(" ");
      const size = chain.text.length + chain.seals.length + holders.length + ROW_OVERHEAD_BYTES;
      insert.run(
        queue.next++,
        prefixOf(id),
        keepUntil,
        size,
        handle,
        id,
        owner,
        Number(isLimited),
        expiresAt,
        chain.text,
        chain.seals,
        holders,
        workloadKey ?? null,
        sentFor ?? null,
      );
      queue.bytes += size;
      this.#latestExpiry = Math.max(this.#latestExpiry, keepUntil);
      while (queue.bytes > this.maxBytes && this.#removeOldest(queue, Number.MAX_SAFE_INTEGER));
      if (++this.#kept % SWEEP_EVERY === 0) this.#sweep();
    } catch (cause) {
      // Without a journal, a failed write may have damaged the file.
      this.close();
      throw new Refusal("ERR_A2A_AUTHORITY_REGISTRATION_FAILED", null, { cause });
    }
  }

  find(idOrHandle: string): KeptCaller | undefined {
    const row = this.#scratch?.find.get(prefixOf(idOrHandle), this.clock.now(), idOrHandle);
    if (!row) return undefined;
    const { handle, id, owner, limited, expiresAt, keepUntil, text, seals, holders } = row;
    return {
      handle,
      id,
      owner,
      isLimited: limited === 1,
      expiresAt,
      keepUntil,
      chain: { text, seals, holders: holders.split(" ") },
      workloadKey: row.workloadKey ?? undefined,
      sentFor: row.sentFor ?? undefined,
    };
  }

  /** The bytes that each organization has here. */
  held(): Held[] {
    return [...(this.#scratch?.queues ?? [])].map(([holder, { bytes }]) => ({ holder, used: bytes }));
  }

  /** Gives up its file and its memory if nothing in it can still be continued. The next `keep` makes a new one. */
  closeIfExpired(): void {
    if (this.#earliest() >= this.#latestExpiry) this.close();
  }

  close(): void {
    const scratch = this.#scratch;
    this.#scratch = undefined;
    if (!scratch) return;
    for (const statement of [scratch.insert, scratch.find, scratch.removeIfDue]) statement.finalize();
    scratch.database.close();
    rmSync(this.path, { force: true });
  }

  #earliest(): number {
    return this.#time.earliest(MAX_CHAIN_SECONDS * 1000);
  }

  #sweep(): void {
    const now = this.#earliest();
    for (const queue of this.#scratch?.queues.values() ?? []) {
      for (let removed = 0; removed < SWEEP_ROWS && this.#removeOldest(queue, now); ) removed++;
    }
  }

  #removeOldest(queue: Queue, dueBy: number): boolean {
    const [removed] = this.#scratch?.removeIfDue.all(queue.first, dueBy) ?? [];
    if (!removed) return false;
    queue.first++;
    queue.bytes -= removed.size;
    return true;
  }
}
