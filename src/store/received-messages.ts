import { randomUUID } from "node:crypto";
import type { Outcome } from "../a2a/duplicate.ts";
import { KeyedLock } from "../lib/keyed-lock.ts";
import { batched } from "./batch.ts";
import type { Database, Schema, SqlValue, Transaction } from "./database.ts";
import type { Leases, Release } from "./leases.ts";
import type { RetentionClock } from "./retention-clock.ts";
import type { Held } from "./usage.ts";

/**
 * One row for each message that was given to a proxied agent within the repeat window. While its first copy is running,
 * `holder` names a lease of the process that runs it. `status` and `body` are its first reply, if that was kept.
 */
export const RECEIVED_MESSAGES_SCHEMA: Schema = {
  name: "received_messages",
  steps: [
    `CREATE TABLE received_messages (key BLOB PRIMARY KEY, expires_at INTEGER NOT NULL, holder TEXT, status INTEGER, body BLOB);
     CREATE INDEX received_messages_by_expiry ON received_messages (expires_at)`,
  ],
};

/** Replies may also take no more than this share of an organization's quota in each window. */
export const REPLY_SHARE_OF_QUOTA = 1 / 4;
/** How many bytes of replies are kept for one organization in one window. Past that, only the messages' keys are. */
export const MAX_REPLY_BYTES = { onDisk: 256 * 1024 * 1024, inMemory: 4 * 1024 * 1024 };
export const DEFAULT_REPEAT_WINDOW_MS = 600_000;
const SWEEP_ROWS = 500;

const CLAIM = `INSERT INTO received_messages VALUES (?1, ?2, ?3, NULL, NULL) ON CONFLICT (key) DO UPDATE
  SET expires_at = ?2, holder = ?3, status = NULL, body = NULL WHERE received_messages.expires_at < ?4`;
const FINISH =
  "UPDATE received_messages SET expires_at = ?3, holder = NULL, status = ?4, body = ?5 WHERE key = ?1 AND holder = ?2";
const FORGET = "DELETE FROM received_messages WHERE key = ? AND holder = ?";

/** What is known of a message: nothing, that its first copy is still running, or that it was delivered. */
export type Earlier = { is: "new" | "running" } | { is: "delivered"; reply: Outcome | undefined };

interface Claim {
  key: Buffer;
  keepMs: number;
}

interface Row {
  holder: string | null;
  status: number | null;
  body: Uint8Array | null;
}

/** The messages that a proxied agent has been given lately, so that no repeat reaches it. Every write survives `kill -9`. */
export class ReceivedMessages {
  /** Copies within this process wait here, and so need not ask the database again and again. */
  readonly copies = new KeyedLock();
  readonly #holder = randomUUID();
  #lease: Release | undefined;
  #running = 0;
  #replyBytes = { since: 0, byOrganization: new Map<string, number>() };

  readonly #claim = batched(
    (work) => this.database.commit(work),
    async (tx, claims: Claim[]) => {
      this.#lease ??= await this.leases.tryAcquireWithin(tx, this.#holder);
      const latest = this.time.latest();
      const counts = await Promise.all(
        claims.map(({ key, keepMs }) =>
          tx.run(CLAIM, key, latest + Math.ceil(keepMs), this.#holder, this.time.earliest(keepMs)),
        ),
      );
      const found: Earlier[] = [];
      for (const [at, { key }] of claims.entries()) found.push(counts[at] ? { is: "new" } : await this.#read(tx, key));
      return found;
    },
  );

  readonly #write = batched(
    (work) => this.database.commit(work),
    (tx, statements: [string, ...SqlValue[]][]) => Promise.all(statements.map((statement) => tx.run(...statement))),
  );

  constructor(
    private readonly database: Database,
    private readonly leases: Leases,
    private readonly time: RetentionClock,
    readonly maxReplyBytes: () => number,
    private readonly disk: { hasRoomFor(bytes: number): boolean },
  ) {}

  /** Records a new message as running, for at most `keepMs`. End such a claim with `finish` or `forget`, once. */
  async claim(key: Buffer, keepMs: number): Promise<Earlier> {
    this.#running++;
    try {
      const earlier = await this.#claim({ key, keepMs });
      if (earlier.is !== "new") this.#running--;
      return earlier;
    } catch (error) {
      // The claim may be stored although its commit went unanswered, and the lease may not be.
      this.#releaseLease();
      await this.forget(key).catch(() => {});
      throw error;
    }
  }

  /** Remembers for `windowMs` that the agent was given the message. Without a reply, its outcome is unknown. */
  async finish(key: Buffer, windowMs: number, organization: string, reply: Outcome | undefined): Promise<void> {
    const now = this.time.latest();
    const kept = reply && this.#hasRoom(organization, reply.body.length, now, windowMs) ? reply : undefined;
    await this.#end([FINISH, key, this.#holder, now + windowMs, kept?.status ?? null, kept?.body ?? null]);
  }

  /** For a message that the agent did not act on, so that a repeat is delivered. */
  forget(key: Buffer): Promise<void> {
    return this.#end([FORGET, key, this.#holder]);
  }

  async sweep(windowMs: number): Promise<void> {
    this.releaseIfIdle();
    const due = `SELECT key FROM received_messages WHERE expires_at < ? LIMIT ${SWEEP_ROWS}`;
    const step = (tx: Transaction): Promise<number> =>
      tx.run(`DELETE FROM received_messages WHERE key IN (${due})`, this.time.earliest(windowMs));
    while ((await this.database.commit(step)) === SWEEP_ROWS);
  }

  /** The bytes of replies that each organization has in the present window, the fullest first. */
  held(windowMs: number): Held[] {
    const { since, byOrganization } = this.#replyBytes;
    if (this.time.latest() - since > windowMs) return [];
    return [...byOrganization].map(([holder, used]) => ({ holder, used })).sort((a, b) => b.used - a.used);
  }

  /** Gives up the lease while no message is running, so that an idle agent renews nothing. */
  releaseIfIdle(): void {
    if (this.#running === 0) this.#releaseLease();
  }

  #releaseLease(): void {
    this.#lease?.();
    this.#lease = undefined;
  }

  async #end(statement: [string, ...SqlValue[]]): Promise<void> {
    try {
      await this.#write(statement);
    } finally {
      this.#running--;
    }
  }

  async #read(tx: Transaction, key: Buffer): Promise<Earlier> {
    const sql = "SELECT holder, status, body FROM received_messages WHERE key = ?";
    const { holder, status, body } = (await tx.get<Row>(sql, key)) as Row;
    // A copy that holds `copies` has no rival in this process, so a claim of our own is one whose end was not stored.
    if (holder && holder !== this.#holder && (await this.leases.isHeld(tx, holder))) return { is: "running" };
    return { is: "delivered", reply: status && body ? { status, body } : undefined };
  }

  #hasRoom(organization: string, bytes: number, now: number, windowMs: number): boolean {
    if (now - this.#replyBytes.since > windowMs) this.#replyBytes = { since: now, byOrganization: new Map() };
    const { byOrganization } = this.#replyBytes;
    const total = (byOrganization.get(organization) ?? 0) + bytes;
    const fits = total <= this.maxReplyBytes() && this.disk.hasRoomFor(bytes);
    if (fits) byOrganization.set(organization, total);
    return fits;
  }
}
