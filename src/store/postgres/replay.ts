import { MAX_AHEAD_SECONDS, type Proof } from "../../authority/proof.ts";
import { CLAIM_RETENTION_MS, type ReplayGuard } from "../../authority/replay.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { nextLoopIteration } from "../../lib/event-loop.ts";
import { batched } from "../batch.ts";
import type { Schema, Transaction } from "../database.ts";
import { FORGOTTEN_DETAIL, type ForgottenProofs, isForgotten, withForgotten } from "../forgotten-proofs.ts";
import { proofKey } from "../replay-memory.ts";
import type { PostgresDatabase } from "./database.ts";

/**
 * An epoch is a period in which the database has lost no claim. A failover or a restore to an earlier time may lose
 * some, and gives the server a new timeline, which begins a new epoch.
 */
export const USED_PROOFS_SCHEMA: Schema = {
  name: "used_proofs",
  steps: [
    `CREATE TABLE used_proofs (key INTEGER NOT NULL, expires_at INTEGER NOT NULL, PRIMARY KEY (key));
   CREATE INDEX used_proofs_by_expiry ON used_proofs (expires_at);
   CREATE TABLE proof_epoch (one INTEGER PRIMARY KEY CHECK (one = 1), timeline TEXT NOT NULL, known_since INTEGER NOT NULL,
     forgotten_through INTEGER NOT NULL)`,
    // `forgotten` is a `ForgottenProofs` as JSON, and takes the place of `forgotten_through`.
    `ALTER TABLE proof_epoch ADD COLUMN forgotten TEXT NOT NULL DEFAULT '[]';
     UPDATE proof_epoch SET forgotten = '[[0,' || forgotten_through || ']]'`,
  ],
};

const TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)";
const SERVER_SECONDS = "floor(extract(epoch FROM clock_timestamp()))::bigint";
const SWEEP_ROWS = 5000;

interface Epoch {
  known_since: number;
  forgotten: string;
}

/** Claims in PostgreSQL. The claims of concurrent calls are one statement, which needs no lock but its rows'. */
export class PostgresReplay implements ReplayGuard {
  readonly #claimSql: string;
  /** The statement in progress. The next one waits for it, and gathers claims meanwhile. */
  #turn: Promise<unknown> = Promise.resolve();
  readonly #claim = batched(
    (work) => {
      const { pool, schema } = this.database;
      const result = this.#turn.then(nextLoopIteration).then(() => pool.use(schema, work));
      this.#turn = result.catch(() => {});
      return result;
    },
    (tx, proofs: Proof[]) => this.#claimAll(tx, proofs),
  );

  private constructor(
    private readonly database: PostgresDatabase,
    private readonly clock: Clock,
  ) {
    const { schema } = database;
    // Keys are inserted in order, so that two replicas that are given the same proofs cannot deadlock.
    this.#claimSql = `WITH epoch AS (SELECT * FROM ${schema}.proof_epoch WHERE timeline = ${TIMELINE}),
      claimed AS (INSERT INTO ${schema}.used_proofs SELECT key, expires_at
        FROM epoch, unnest(?::bigint[], ?::bigint[]) AS proofs (key, expires_at) ORDER BY key
        ON CONFLICT DO NOTHING RETURNING key)
      SELECT known_since, forgotten, (SELECT string_agg(key::text, ',') FROM claimed) AS keys FROM epoch`;
  }

  /** `servedSince` is when the process began to serve the site, for an agent that it opens later, at its first call. */
  static async open(database: PostgresDatabase, clock: Clock, servedSince?: number): Promise<PostgresReplay> {
    await database.migrate(USED_PROOFS_SCHEMA);
    await database.administer((tx) => beginEpoch(tx, database.schema, unixSeconds(clock), servedSince));
    return new PostgresReplay(database, clock);
  }

  /** For a sidecar that keeps its claims elsewhere, after which the claims here are no longer complete. */
  static async endEpoch(database: PostgresDatabase): Promise<void> {
    await database.migrate(USED_PROOFS_SCHEMA);
    await database.administer((tx) =>
      tx.run("INSERT INTO proof_epoch VALUES (1, '', 0, 0) ON CONFLICT (one) DO UPDATE SET timeline = ''"),
    );
  }

  /** It makes a write, because a server that can only read cannot take a claim. */
  ready(): Promise<boolean> {
    const { pool, schema } = this.database;
    const touch = async (tx: Transaction): Promise<boolean> => {
      await beginEpoch(tx, schema, unixSeconds(this.clock));
      return (await tx.run(`UPDATE ${schema}.proof_epoch SET known_since = known_since`)) === 1;
    };
    return pool.use(schema, touch).catch(() => false);
  }

  async claim(proof: Proof): Promise<void> {
    const refusal = await this.#claim(proof).catch(
      (cause: unknown) => new Refusal("ERR_REPLAY_AUTHORITY_UNAVAILABLE", null, { cause }),
    );
    if (refusal) throw refusal;
  }

  /**
   * Forgets the proofs that an earlier sweep declared too old, so that no claim in progress can miss both the row and
   * the declaration. It goes by the earlier of two clocks, so that one replica's clock shuts nobody out at the others.
   */
  async sweep(): Promise<void> {
    const { pool, schema } = this.database;
    const forget = `DELETE FROM ${schema}.used_proofs WHERE key = ANY (ARRAY (SELECT key FROM ${schema}.used_proofs
      WHERE expires_at = ANY (?::bigint[]) LIMIT ? FOR UPDATE SKIP LOCKED))`;
    const due = `SELECT forgotten, (SELECT string_agg(DISTINCT expires_at::text, ',') FROM ${schema}.used_proofs
      WHERE expires_at <= (SELECT least(?, ${SERVER_SECONDS}) - ?)) AS expiries FROM ${schema}.proof_epoch`;
    // If another replica has declared meanwhile, the next sweep does it.
    const declare = `UPDATE ${schema}.proof_epoch SET forgotten = ? WHERE forgotten = ?`;
    await pool.use(schema, async (tx) => {
      // A quiet site then begins its quarantine soon after a failover, and not at its next call.
      await beginEpoch(tx, schema, unixSeconds(this.clock));
      const row = await tx.get<{ forgotten: string; expiries: string | null }>(
        due,
        unixSeconds(this.clock),
        CLAIM_RETENTION_MS / 2000,
      );
      if (!row?.expiries) return;
      const [forgotten, expiries] = [JSON.parse(row.forgotten) as ForgottenProofs, row.expiries.split(",").map(Number)];
      const declared = expiries.filter((expiry) => isForgotten(forgotten, expiry));
      while ((await tx.run(forget, `{${declared}}`, SWEEP_ROWS)) === SWEEP_ROWS);
      await tx.run(declare, JSON.stringify(withForgotten(forgotten, expiries)), row.forgotten);
    });
  }

  async #claimAll(tx: Transaction, proofs: Proof[]): Promise<(Refusal | undefined)[]> {
    const keys = proofs.map((proof) => String(proofKey(proof)));
    const lists = [keys, proofs.map((proof) => Math.ceil(proof.expiresAt))].map((list) => `{${list}}`);
    const insert = (): Promise<(Epoch & { keys: string | null }) | undefined> => tx.get(this.#claimSql, ...lists);
    const epoch =
      (await insert()) ?? (await beginEpoch(tx, this.database.schema, unixSeconds(this.clock)).then(insert));
    if (!epoch) throw new Error("the record of proofs has no epoch");
    const claimed = new Set(epoch.keys?.split(","));
    const now = unixSeconds(this.clock);
    const record = { knownSince: epoch.known_since, forgotten: JSON.parse(epoch.forgotten) as ForgottenProofs };
    // Of two copies in one batch, only the first finds its key.
    return proofs.map((proof, index) => refusalOf(proof, record, claimed.delete(keys[index] as string), now));
  }
}

/**
 * Begins an epoch, unless one is in progress on this timeline. A proof may be dated ahead of our clock, so one
 * that was used in the epoch before can be dated inside this one. The record is therefore complete only after that margin.
 * An epoch that lies ahead of both our clock and the server's was begun by a wrong clock, and begins again.
 */
async function beginEpoch(tx: Transaction, schema: string, nowSeconds: number, firstSince = nowSeconds): Promise<void> {
  const sql = `INSERT INTO ${schema}.proof_epoch AS epoch VALUES (1, ${TIMELINE}, ?1, 0) ON CONFLICT (one) DO UPDATE
    SET timeline = excluded.timeline, known_since = ?2 WHERE epoch.timeline <> excluded.timeline
      OR epoch.known_since > greatest(?2, ${SERVER_SECONDS} + ${MAX_AHEAD_SECONDS}) + ${MAX_AHEAD_SECONDS}`;
  await tx.run(sql, firstSince, nowSeconds + MAX_AHEAD_SECONDS + 1);
}

function refusalOf(
  { issuedAt, expiresAt }: Proof,
  { knownSince, forgotten }: { knownSince: number; forgotten: ForgottenProofs },
  isClaimed: boolean,
  nowSeconds: number,
): Refusal | undefined {
  if (issuedAt < knownSince && nowSeconds < knownSince)
    return new Refusal("ERR_REPLAY_AUTHORITY_QUARANTINED", null, { retryAfterSeconds: knownSince - nowSeconds });
  if (issuedAt < knownSince)
    return new Refusal("ERR_DPOP_REPLAY", "it was issued before the receiver's record of proofs begins");
  if (isForgotten(forgotten, expiresAt)) return new Refusal("ERR_DPOP_REPLAY", FORGOTTEN_DETAIL);
  return isClaimed ? undefined : new Refusal("ERR_DPOP_REPLAY");
}
