import { Database } from "bun:sqlite";
import { closeSync, openSync, rmSync } from "node:fs";
import type { Grant } from "../authority/grant.ts";
import { expiryOf, limitsOf } from "../authority/limits.ts";
import { decodeToken, tokenId } from "../authority/token.ts";
import type { VerifiedGrant } from "../authority/verifier.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";

/** Past this, an organization's oldest authority makes room for its newest. Nobody else's is touched. */
const MAX_BYTES_PER_ORGANIZATION = 256 * 1024 * 1024;
const SWEEP_EVERY = 64;
const SWEEP_ROWS = 2 * SWEEP_EVERY;
const ROW_OVERHEAD_BYTES = 64;

interface Row {
  text: string;
  seals: string;
  holders: string;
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
    CREATE TABLE grants (id INTEGER PRIMARY KEY, handle INTEGER, expires_at INTEGER, size INTEGER, text, seals, holders);
    CREATE INDEX grants_by_handle ON grants (handle)`);
  return {
    database,
    queues: new Map<string, Queue>(),
    insert: database.prepare("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?, ?)"),
    find: database.prepare<Row, [number, number]>(
      "SELECT text, seals, holders FROM grants WHERE handle = +? AND expires_at > ? ORDER BY id DESC",
    ),
    removeIfDue: database.prepare<{ size: number }, [number, number]>(
      "DELETE FROM grants WHERE id = ? AND expires_at <= ? RETURNING size",
    ),
  };
}

function handleOf(id: string): number {
  return Number.parseInt(id.slice(0, 12), 16);
}

/** Verified authority that the agent may continue, in a scratch file that every start replaces. */
export class Continuations {
  #scratch: ReturnType<typeof open> | undefined;
  #kept = 0;

  constructor(
    private readonly path: string,
    private readonly clock: Clock,
    private readonly maxBytes: number = MAX_BYTES_PER_ORGANIZATION,
  ) {
    this.#scratch = open(path);
  }

  async keep(grant: VerifiedGrant, retentionMs: number): Promise<void> {
    try {
      this.#scratch ??= open(this.path);
      const { queues, insert } = this.#scratch;
      const organization = trustDomainOf(grant.presenter);
      let queue = queues.get(organization);
      if (!queue) {
        queue = { first: queues.size * 2 ** 36, next: queues.size * 2 ** 36, bytes: 0 };
        queues.set(organization, queue);
      }
      const holders = grant.holders.join(" ");
      const size = grant.text.length + grant.seals.length + holders.length + ROW_OVERHEAD_BYTES;
      const expiresAt = Math.min(this.clock.now() + retentionMs, expiryOf(grant.limits) * 1000);
      insert.run(queue.next++, handleOf(grant.tokenId), expiresAt, size, grant.text, grant.seals, holders);
      queue.bytes += size;
      while (queue.bytes > this.maxBytes && this.#removeOldest(queue, Number.MAX_SAFE_INTEGER));
      if (++this.#kept % SWEEP_EVERY === 0) this.#sweep();
    } catch (cause) {
      // Without a journal, a failed write may have damaged the file.
      this.close();
      throw new Refusal("ERR_A2A_AUTHORITY_REGISTRATION_FAILED", null, { cause });
    }
  }

  async find(presenterTokenId: string, taskRef: string): Promise<Grant | undefined> {
    for (const { text, seals, holders } of this.#scratch?.find.all(handleOf(presenterTokenId), this.clock.now()) ??
      []) {
      const { token } = decodeToken(text);
      const limits = limitsOf(token);
      if (tokenId(token) !== presenterTokenId || limits.predicates.get("task_ref") !== taskRef) continue;
      return {
        token,
        text,
        limits,
        seals,
        holders: holders.split(" "),
        rootTokenId: tokenId(token, 0),
        tokenId: presenterTokenId,
      };
    }
    return undefined;
  }

  close(): void {
    const scratch = this.#scratch;
    this.#scratch = undefined;
    if (!scratch) return;
    for (const statement of [scratch.insert, scratch.find, scratch.removeIfDue]) statement.finalize();
    scratch.database.close();
    rmSync(this.path, { force: true });
  }

  #sweep(): void {
    const now = this.clock.now();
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
