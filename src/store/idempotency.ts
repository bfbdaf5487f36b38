import type { Outcome } from "../a2a/duplicate.ts";
import { type ErrorCode, newRequestId, Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import { batched, rowMarks } from "./batch.ts";
import type { Database, Schema, Transaction, Work } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";
import { retryWhileAway } from "./retry.ts";

/** The totals are kept by triggers, so that a start never has to count the rows. A claim is a row with no status. */
export const IDEMPOTENCY_SCHEMA: Schema = {
  name: "outcomes",
  steps: [
    `CREATE TABLE outcomes (entry INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, fingerprint BLOB NOT NULL,
     claimed_at INTEGER NOT NULL, deadline INTEGER NOT NULL, status INTEGER, body BLOB);
   CREATE INDEX outcomes_by_age ON outcomes (claimed_at);
   CREATE TABLE outcome_totals (one INTEGER PRIMARY KEY CHECK (one = 1), entries INTEGER NOT NULL, bytes INTEGER NOT NULL);
   INSERT INTO outcome_totals VALUES (1, 0, 0);
   CREATE TRIGGER outcome_claimed AFTER INSERT ON outcomes BEGIN
     UPDATE outcome_totals SET entries = entries + 1; END;
   CREATE TRIGGER outcome_retained AFTER UPDATE OF body ON outcomes BEGIN
     UPDATE outcome_totals SET bytes = bytes + length(new.body); END;
   CREATE TRIGGER outcome_removed AFTER DELETE ON outcomes BEGIN
     UPDATE outcome_totals SET entries = entries - 1, bytes = bytes - coalesce(length(old.body), 0); END`,
  ],
  postgres: {
    1: `CREATE TABLE outcomes (entry INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, fingerprint BLOB NOT NULL,
       claimed_at INTEGER NOT NULL, deadline INTEGER NOT NULL, status INTEGER, body BLOB);
     CREATE INDEX outcomes_by_age ON outcomes (claimed_at);
     CREATE TABLE outcome_totals (one INTEGER PRIMARY KEY CHECK (one = 1), entries INTEGER NOT NULL, bytes INTEGER NOT NULL);
     INSERT INTO outcome_totals VALUES (1, 0, 0);
     CREATE FUNCTION count_outcome() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       UPDATE outcome_totals SET entries = entries + (TG_OP = 'INSERT')::int - (TG_OP = 'DELETE')::int,
         bytes = bytes + coalesce(length(new.body), 0) - coalesce(length(old.body), 0) WHERE one = 1;
       RETURN NULL; END $$;
     CREATE TRIGGER outcome_counted AFTER INSERT OR UPDATE OF body OR DELETE ON outcomes
       FOR EACH ROW EXECUTE FUNCTION count_outcome()`,
  },
};

const SWEEP_ROWS = 500;

export interface OutcomeLimits {
  retentionMs: number;
  maxEntries: number;
  maxBodyBytes: number;
  maxReservedBytes: number;
}

/** A request that may be sent at most once. */
export interface IdempotentRequest {
  key: Buffer;
  /** Differs if the same key comes with other content. */
  fingerprint: Buffer;
  /** How long its first attempt may take. */
  timeoutMs: number;
}

/** The right to send, which its holder must end in one of the two ways. */
export interface Claim {
  /** Resolves once the outcome is on disk, to what was retained. */
  retain(outcome: Outcome): Promise<Outcome>;
  /** Frees the key. Only for an operation that provably had no effect. */
  release(): Promise<void>;
}

export type Begun = { claim: Claim; retained?: undefined } | { retained: Outcome; claim?: undefined };

interface Row {
  fingerprint: Uint8Array;
  claimed_at: number;
  deadline: number;
  status: number | null;
  body: Uint8Array | null;
}

/** A claim that is dated further ahead than its attempt could last was made by a wrong clock, and must not block its id until then. */
function isWithinAttempt({ claimed_at, deadline }: Row, nowMs: number): boolean {
  return Math.abs(nowMs - claimed_at) < deadline - claimed_at;
}

/** A request on its way to a claim. It holds the claim, so that one whose commit fails can still be released. */
interface Beginning {
  request: IdempotentRequest;
  claim?: Claim;
}

export function refusalOutcome(refusal: Refusal, requestId: string): Outcome {
  return { status: refusal.status, body: Buffer.from(refusal.envelope(requestId)) };
}

function releasingOnFailure<T>(beginning: Beginning, committing: Promise<T>): Promise<T> {
  return committing.catch(async (error: unknown) => {
    await beginning.claim?.release();
    throw error;
  });
}

/** What became of every send within the retention. A claim is on disk before anything leaves, and is never evicted. */
export class IdempotencyStore {
  /** The keys that this process has claimed. Any other open claim is another replica's, or was left by a crash. */
  readonly #running = new Set<string>();
  readonly #counts = { reclaimed: 0, saturated: 0, oversize: 0, conflicts: 0, inProgress: 0, cached: 0 };
  #totals = { entries: 0, bytes: 0 };

  readonly #beginBatched = batched(
    (work) => this.database.commitDurably(work),
    (tx, beginnings: Beginning[]) => this.#beginAll(tx, beginnings),
  );
  readonly #retainBatched = batched(
    (work) => this.database.commitDurably(work),
    async (tx, ended: [key: Buffer, outcome: Outcome][]) => {
      const kept: Outcome[] = [];
      for (const [key, outcome] of ended) kept.push(await this.#retain(tx, key, outcome));
      return kept;
    },
  );

  private constructor(
    readonly database: Database,
    private readonly limits: () => OutcomeLimits,
    private readonly time: RetentionClock,
  ) {}

  static async open(database: Database, limits: () => OutcomeLimits, time: RetentionClock): Promise<IdempotencyStore> {
    const store = new IdempotencyStore(database, limits, time);
    await database.migrate(IDEMPOTENCY_SCHEMA);
    await database.read((tx) => store.#count(tx));
    return store;
  }

  get entries(): number {
    return this.#totals.entries;
  }

  /** How many outcomes fit, and the setting that decides it. */
  get capacity(): { limit: number; setting: string } {
    const { maxEntries, maxBodyBytes, maxReservedBytes } = this.limits();
    const limit = Math.min(maxEntries, Math.floor(maxReservedBytes / maxBodyBytes));
    return limit === maxEntries
      ? { limit, setting: "a2a.egress_idempotency.max_entries_per_pair" }
      : { limit, setting: "a2a.egress_idempotency.max_reserved_cached_bytes_per_pair" };
  }

  /** The pressure on the store, as `a2a_egress` events report it. */
  gauges(): Record<`egress_${string}`, number> {
    const counts = this.#counts;
    return {
      egress_entries: this.#totals.entries,
      egress_reserved_cached_bytes: this.#totals.entries * this.limits().maxBodyBytes,
      egress_cached_response_bytes: this.#totals.bytes,
      egress_expired_reclaimed_total: counts.reclaimed,
      egress_saturation_rejections_total: counts.saturated,
      egress_oversize_rejections_total: counts.oversize,
      egress_conflicts_total: counts.conflicts,
      egress_in_progress_hits_total: counts.inProgress,
      egress_cached_hits_total: counts.cached,
    };
  }

  /** The outcome of the request's first attempt, if there was one. */
  find(request: IdempotentRequest): Promise<Outcome | undefined> {
    return this.database.commitDurably((tx) => this.#find(tx, request));
  }

  /** Gives the outcome of the first attempt, or else claims the request. Either is on disk when this resolves. */
  async begin(request: IdempotentRequest): Promise<Begun> {
    const beginning: Beginning = { request };
    const isNew = await releasingOnFailure(beginning, this.#beginBatched(beginning));
    return isNew ? { claim: beginning.claim as Claim } : ((await this.beginIf(request, async () => true)) as Begun);
  }

  /** Like `begin`, but a new request is claimed only if `work`, which shares its transaction, resolves to true. */
  beginIf(request: IdempotentRequest, work: Work<boolean>): Promise<Begun | undefined> {
    const beginning: Beginning = { request };
    const begun = this.database.commitDurably(async (tx): Promise<Begun | undefined> => {
      const retained = await this.#find(tx, request);
      if (retained) return { retained };
      await this.#makeRoom(tx);
      if (await work(tx)) await this.#claimAll(tx, [beginning]);
      return beginning.claim && { claim: beginning.claim };
    });
    return releasingOnFailure(beginning, begun);
  }

  async sweep(): Promise<void> {
    while (await this.database.commit((tx) => this.#dropExpired(tx)));
  }

  /** Claims the requests whose keys are unknown, which nearly all are, and says which those were. */
  async #beginAll(tx: Transaction, beginnings: Beginning[]): Promise<boolean[]> {
    const isFull = (await this.#count(tx)) + beginnings.length > this.capacity.limit;
    const names = new Set<string>();
    const isFirst = ({ request }: Beginning): boolean => {
      const name = request.key.toString("latin1");
      return !this.#running.has(name) && names.size < names.add(name).size;
    };
    const candidates = isFull ? [] : beginnings.filter(isFirst);
    await this.#claimAll(tx, candidates);
    return beginnings.map((one) => one.claim !== undefined && candidates.includes(one));
  }

  /** Gives a claim to each of these requests whose key has no row. */
  async #claimAll(tx: Transaction, beginnings: readonly Beginning[]): Promise<void> {
    if (beginnings.length === 0) return;
    const now = this.time.latest();
    const deadlineOf = ({ timeoutMs }: IdempotentRequest): number => now + Math.ceil(timeoutMs);
    const rows = beginnings.map(({ request }) => [request.key, request.fingerprint, now, deadlineOf(request)]);
    const sql = `INSERT INTO outcomes (key, fingerprint, claimed_at, deadline) VALUES ${rowMarks(rows)}
      ON CONFLICT (key) DO NOTHING RETURNING entry, key`;
    const added = await tx.all<{ entry: number; key: Uint8Array }>(sql, ...rows.flat());
    const entries = new Map(added.map(({ entry, key }) => [Buffer.from(key).toString("latin1"), entry]));
    this.#totals.entries += added.length;
    for (const beginning of beginnings) {
      const { request } = beginning;
      const entry = entries.get(request.key.toString("latin1"));
      if (entry !== undefined) beginning.claim = this.#claim(request.key, entry, deadlineOf(request));
    }
  }

  async #find(tx: Transaction, { key, fingerprint }: IdempotentRequest): Promise<Outcome | undefined> {
    const row = await tx.get<Row>(
      "SELECT fingerprint, claimed_at, deadline, status, body FROM outcomes WHERE key = ?",
      key,
    );
    const isRunning = this.#running.has(key.toString("latin1"));
    if (row && !isRunning && row.claimed_at <= this.time.cutoff(this.limits().retentionMs)) {
      this.#counts.reclaimed++;
      return void (await this.#remove(tx, [key]));
    }
    if (row && !fingerprint.equals(row.fingerprint)) throw this.#refuse("conflicts", "ERR_EGRESS_IDEMPOTENCY_CONFLICT");
    if (isRunning || (row?.status === null && isWithinAttempt(row, this.time.latest()))) {
      throw this.#refuse("inProgress", "ERR_EGRESS_DISPATCH_IN_PROGRESS");
    }
    if (!row) return undefined;
    this.#counts.cached++;
    if (row.status !== null && row.body) return { status: row.status, body: row.body };
    const lost = new Refusal(
      "ERR_A2A_DISPATCH_UNCERTAIN",
      "the sidecar stopped or failed before it could record the outcome",
    );
    return this.#retain(tx, key, refusalOutcome(lost, newRequestId()));
  }

  async #makeRoom(tx: Transaction): Promise<void> {
    const { limit, setting } = this.capacity;
    if ((await this.#count(tx)) < limit) return;
    await this.#dropExpired(tx);
    if (this.#totals.entries >= limit) throw this.#refuse("saturated", "ERR_EGRESS_IDEMPOTENCY_SATURATED", setting);
  }

  /** Forgets a bounded number of expired outcomes, and says whether more may be due. */
  async #dropExpired(tx: Transaction): Promise<boolean> {
    const sql = "SELECT key FROM outcomes WHERE claimed_at <= ? ORDER BY claimed_at LIMIT ?";
    const rows = await tx.all<{ key: Uint8Array }>(sql, this.time.cutoff(this.limits().retentionMs), SWEEP_ROWS);
    const idle = rows.map(({ key }) => Buffer.from(key)).filter((key) => !this.#running.has(key.toString("latin1")));
    await this.#remove(tx, idle);
    this.#counts.reclaimed += idle.length;
    return idle.length === SWEEP_ROWS;
  }

  #claim(key: Buffer, entry: number, deadline: number): Claim {
    const name = key.toString("latin1");
    const end = (): void => void this.#running.delete(name);
    // If this claim was never committed, the row under its key may be another replica's claim.
    const remove = async (tx: Transaction): Promise<void> => {
      const sql = "DELETE FROM outcomes WHERE key = ? AND entry = ? AND deadline = ? AND status IS NULL";
      await tx.run(sql, key, entry, deadline);
      await this.#count(tx);
    };
    this.#running.add(name);
    return {
      retain: async (outcome) => {
        const write = (): Promise<Outcome> => this.#retainBatched([key, outcome]);
        const writeWhileClaimed = (): Promise<Outcome> => {
          const left = new Lifetime().endAfter(deadline - this.time.latest(), () => new Error("the claim has ended"));
          return retryWhileAway(left, write).finally(() => left.release());
        };
        try {
          return await (this.database.isShared ? writeWhileClaimed() : write());
        } catch (error) {
          const { cause } = Refusal.from(error);
          throw new Refusal("ERR_A2A_DISPATCH_UNCERTAIN", "its outcome could not be recorded", { cause });
        } finally {
          end();
        }
      },
      // A claim that cannot be removed stays on disk, where it only prevents a send.
      release: () => this.database.commit(remove).then(end, end),
    };
  }

  async #retain(tx: Transaction, key: Buffer, outcome: Outcome): Promise<Outcome> {
    const tooLarge = outcome.status < 400 && outcome.body.length > this.limits().maxBodyBytes;
    const kept = tooLarge
      ? refusalOutcome(this.#refuse("oversize", "ERR_EGRESS_RESPONSE_TOO_LARGE"), newRequestId())
      : outcome;
    const sql = "UPDATE outcomes SET status = ?, body = ? WHERE key = ? AND status IS NULL";
    // Past the deadline, another replica may have answered that the outcome is uncertain. One id has one answer.
    if ((await tx.run(sql, kept.status, kept.body, key)) === 0)
      return (await tx.get<Outcome>("SELECT status, body FROM outcomes WHERE key = ?", key)) ?? kept;
    this.#totals.bytes += kept.body.length;
    return kept;
  }

  async #remove(tx: Transaction, keys: readonly Buffer[]): Promise<void> {
    for (const key of keys) await tx.run("DELETE FROM outcomes WHERE key = ?", key);
    await this.#count(tx);
  }

  /** Refreshes the totals, and gives the number of entries. */
  async #count(tx: Transaction): Promise<number> {
    this.#totals = (await tx.get("SELECT entries, bytes FROM outcome_totals")) ?? this.#totals;
    return this.#totals.entries;
  }

  #refuse(counter: "conflicts" | "inProgress" | "saturated" | "oversize", code: ErrorCode, detail?: string): Refusal {
    this.#counts[counter]++;
    return new Refusal(code, detail);
  }
}
