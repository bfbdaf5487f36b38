import { randomUUID } from "node:crypto";
import type { Clock } from "../lib/clock.ts";
import type { KeptCaller } from "./callers.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import type { Ledger } from "./ledger.ts";
import { type RowLease, RowLeases } from "./row-leases.ts";

/**
 * One row for each native forward that has been acknowledged and has not ended. `owner` is its destination's name.
 * `is_sending` is 1 from before a request leaves until it is known that the request was not delivered.
 */
export const FORWARDS_SCHEMA: Schema = {
  name: "forwards",
  steps: [
    `CREATE TABLE forwards (id TEXT PRIMARY KEY, owner TEXT NOT NULL, lease TEXT, due_at INTEGER NOT NULL,
       is_sending INTEGER NOT NULL, failures INTEGER NOT NULL, cause TEXT, bytes INTEGER NOT NULL, content TEXT NOT NULL,
       payload BLOB NOT NULL);
     CREATE INDEX forwards_by_due ON forwards (due_at, bytes)`,
  ],
};

/** A chain as it is stored. It is useless without our identity key. */
export type StoredChain = NonNullable<KeptCaller["chain"]> & { tokenId: string };

/** A forward whose token is signed. Every attempt presents that token. */
export interface Forward {
  destination: string;
  taskRef: string | undefined;
  payload: Uint8Array;
  chain: StoredChain;
  /** The chain that it continues, with the workload that presented that and the fingerprint of its key. */
  received: StoredChain & { presenter: string; workloadKey?: string };
  /** Whether the ledger has reserved an amount for its token. */
  isFunded: boolean;
  trace: Record<string, string>;
}

export interface StoredForward extends Forward {
  /** An attempt began and its end was never recorded, so the peer may have it. */
  wasSending: boolean;
  /** How many attempts provably delivered nothing, and why the last did not. */
  failures: number;
  cause: string | null;
}

interface Row {
  is_sending: number;
  failures: number;
  cause: string | null;
  content: string;
  payload: Uint8Array;
}

/** A forward and its amount are stored together and removed together, so a crash can separate neither from the other. */
export class ForwardStore {
  readonly leases: RowLeases;

  constructor(
    private readonly database: Database,
    private readonly ledger: Ledger,
    private readonly clock: Clock,
  ) {
    this.leases = new RowLeases(database, "forwards");
  }

  add(forward: Forward): Promise<void> {
    return this.database.commitDurably((tx) => this.addWithin(tx, forward));
  }

  /** For a forward that has an amount, in the transaction that reserves it. */
  async addWithin(tx: Transaction, { payload, ...rest }: Forward): Promise<void> {
    const content = JSON.stringify(rest);
    const sql = "INSERT INTO forwards VALUES (?, ?, NULL, ?, 0, 0, NULL, ?, ?, ?)";
    const dueAt = Math.floor(this.clock.now());
    await tx.run(sql, randomUUID(), rest.destination, dueAt, payload.length + content.length, content, payload);
  }

  async totals(): Promise<{ count: number; bytes: number }> {
    const sql = "SELECT count(*) AS count, CAST(coalesce(sum(bytes), 0) AS BIGINT) AS bytes FROM forwards";
    return (await this.database.read((tx) => tx.get<{ count: number; bytes: number }>(sql))) ?? { count: 0, bytes: 0 };
  }

  /** Undefined if the lease was lost. */
  async read({ id, token }: RowLease): Promise<StoredForward | undefined> {
    const sql = "SELECT is_sending, failures, cause, content, payload FROM forwards WHERE id = ? AND lease = ?";
    const row = await this.database.read((tx) => tx.get<Row>(sql, id, token));
    if (!row) return undefined;
    const { is_sending, content, ...rest } = row;
    return { ...JSON.parse(content), ...rest, wasSending: is_sending === 1 };
  }

  /** Resolves to true once it is on disk that a request may leave, and to false if the lease was lost. */
  async beginSending({ id, token }: RowLease): Promise<boolean> {
    const sql = "UPDATE forwards SET is_sending = 1 WHERE id = ? AND lease = ?";
    return (await this.database.commitDurably((tx) => tx.run(sql, id, token))) > 0;
  }

  /** Only after an attempt that provably delivered nothing. */
  async postpone({ id, token }: RowLease, dueAt: number, cause: string): Promise<void> {
    const sql = `UPDATE forwards SET lease = NULL, is_sending = 0, failures = failures + 1, due_at = ?, cause = ?
      WHERE id = ? AND lease = ?`;
    await this.database.commit((tx) => tx.run(sql, Math.ceil(dueAt), cause, id, token));
  }

  /** Ends a forward. With `unspentTokenId`, it provably was not delivered, and that token's amount is released. */
  async remove({ id, token }: RowLease, unspentTokenId?: string): Promise<void> {
    const { settlements } = await this.database.commit(async (tx) => {
      const change = this.ledger.within(tx);
      const wasHeld = (await tx.run("DELETE FROM forwards WHERE id = ? AND lease = ?", id, token)) > 0;
      const send = wasHeld && unspentTokenId ? await change.rows.send(unspentTokenId) : undefined;
      if (send) await change.settleSend(send, 0n);
      return change;
    });
    this.ledger.onSettled(settlements);
  }
}
