import type { AuditFields } from "../audit/audit.ts";
import { type ErrorCode, newRequestId, Refusal } from "../lib/errors.ts";
import type { RetentionClock } from "./retention-clock.ts";
import type { Store } from "./sqlite/database.ts";

/** The totals are kept by triggers, so that a start never has to count the rows. A claim is a row with no status. */
const FORMAT = [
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
];

const SWEEP_ROWS = 500;

export interface OutcomeLimits {
  retentionMs: number;
  maxEntries: number;
  maxBodyBytes: number;
  maxReservedBytes: number;
}

/** An HTTP answer, exactly as it was first given. */
export interface Outcome {
  status: number;
  body: Uint8Array;
}

/** One operation that may happen at most once. */
export interface Operation {
  key: Buffer;
  /** Differs if the same key comes with other content. */
  fingerprint: Buffer;
  /** How long its first attempt may take. */
  timeoutMs: number;
  /** Runs only for a new operation, just before the claim. If it throws, nothing is recorded. */
  permit(): void;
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
  entry: number;
  fingerprint: Uint8Array;
  claimed_at: number;
  deadline: number;
  status: number | null;
  body: Uint8Array | null;
}

export function refusalOutcome(refusal: Refusal, requestId: string): Outcome {
  return { status: refusal.status, body: Buffer.from(refusal.envelope(requestId)) };
}

/** What became of every send within the retention. A claim is on disk before anything leaves, and is never evicted. */
export class IdempotencyStore {
  readonly #sql;
  /** The claims that this process holds. One on disk that is not here was orphaned by a crash. */
  readonly #running = new Map<string, PromiseWithResolvers<void>>();
  readonly #counts = { reclaimed: 0, saturated: 0, oversize: 0, conflicts: 0, inProgress: 0, cached: 0 };
  #totals = { entries: 0, bytes: 0 };

  constructor(
    private readonly store: Store,
    private readonly limits: () => OutcomeLimits,
    private readonly time: RetentionClock,
  ) {
    store.migrate("outcomes", FORMAT);
    this.#sql = {
      find: store.query<Row>(
        "SELECT entry, fingerprint, claimed_at, deadline, status, body FROM outcomes WHERE key = ?",
      ),
      claim: store.query("INSERT INTO outcomes (key, fingerprint, claimed_at, deadline) VALUES (?, ?, ?, ?)"),
      retain: store.query("UPDATE outcomes SET status = ?, body = ? WHERE entry = ? AND key = ? AND status IS NULL"),
      remove: store.query("DELETE FROM outcomes WHERE key = ?"),
      totals: store.query<{ entries: number; bytes: number }>("SELECT entries, bytes FROM outcome_totals"),
      expired: store.query<{ key: Uint8Array }>(
        "SELECT key FROM outcomes WHERE claimed_at <= ? ORDER BY claimed_at LIMIT ?",
      ),
    };
    const readTotals = (): void => {
      this.#totals = this.#sql.totals.get() ?? this.#totals;
    };
    readTotals();
    store.onRollback(() => queueMicrotask(() => this.#quietly(readTotals)));
  }

  get entries(): number {
    return this.#totals.entries;
  }

  /** The pressure on the store, as `a2a_egress` events report it. */
  gauges(): AuditFields {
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

  /** Resolves when this process's attempt at `key` ends, if there is one. */
  running(key: Buffer): Promise<void> | undefined {
    return this.#running.get(key.toString("latin1"))?.promise;
  }

  /** Gives the first outcome of an operation, or else claims it. Either is on disk when this resolves. */
  async begin(operation: Operation): Promise<Begun> {
    const begun = this.store.write(() => this.#beginNow(operation));
    try {
      await this.store.durably(() => {});
    } catch (error) {
      await begun.claim?.release();
      throw error;
    }
    return begun;
  }

  /** Forgets a bounded number of expired outcomes, and says whether more may be due. */
  sweepNow(): boolean {
    const rows = this.#sql.expired.all(this.time.earliest() - this.limits().retentionMs, SWEEP_ROWS);
    const idle = rows.map(({ key }) => Buffer.from(key)).filter((key) => !this.running(key));
    for (const key of idle) this.#removeNow(key);
    this.#counts.reclaimed += idle.length;
    return idle.length === SWEEP_ROWS;
  }

  #beginNow({ key, fingerprint, timeoutMs, permit }: Operation): Begun {
    const row = this.#sql.find.get(key);
    const isRunning = this.running(key) !== undefined;
    if (row && (isRunning || row.claimed_at > this.time.earliest() - this.limits().retentionMs)) {
      if (!fingerprint.equals(row.fingerprint)) throw this.#refuse("conflicts", "ERR_EGRESS_IDEMPOTENCY_CONFLICT");
      if (isRunning || (row.status === null && this.time.latest() < row.deadline)) {
        throw this.#refuse("inProgress", "ERR_EGRESS_DISPATCH_IN_PROGRESS");
      }
      this.#counts.cached++;
      if (row.status !== null && row.body) return { retained: { status: row.status, body: row.body } };
      const lost = new Refusal(
        "ERR_A2A_DISPATCH_UNCERTAIN",
        "the sidecar stopped or failed before it could record the outcome",
      );
      return { retained: this.#retainNow(row.entry, key, refusalOutcome(lost, newRequestId())) };
    }
    if (isRunning) throw this.#refuse("inProgress", "ERR_EGRESS_DISPATCH_IN_PROGRESS");
    permit();
    if (row) {
      this.#removeNow(key);
      this.#counts.reclaimed++;
    }
    this.#makeRoomNow();
    const now = this.time.latest();
    const entry = Number(this.#sql.claim.run(key, fingerprint, now, now + Math.ceil(timeoutMs)).lastInsertRowid);
    this.#totals.entries++;
    return { claim: this.#hold(entry, key) };
  }

  #makeRoomNow(): void {
    const { maxEntries, maxBodyBytes, maxReservedBytes } = this.limits();
    const capacity = Math.min(maxEntries, Math.floor(maxReservedBytes / maxBodyBytes));
    if (this.#totals.entries >= capacity) this.sweepNow();
    if (this.#totals.entries < capacity) return;
    const setting = capacity === maxEntries ? "max_entries_per_pair" : "max_reserved_cached_bytes_per_pair";
    throw this.#refuse("saturated", "ERR_EGRESS_IDEMPOTENCY_SATURATED", `a2a.egress_idempotency.${setting}`);
  }

  #hold(entry: number, key: Buffer): Claim {
    const name = key.toString("latin1");
    const attempt = Promise.withResolvers<void>();
    this.#running.set(name, attempt);
    const end = (): void => {
      this.#running.delete(name);
      attempt.resolve();
    };
    return {
      retain: async (outcome) => {
        try {
          return await this.store.durably(() => this.#retainNow(entry, key, outcome));
        } catch (error) {
          const { cause } = Refusal.from(error);
          throw new Refusal("ERR_A2A_DISPATCH_UNCERTAIN", "its outcome could not be recorded", { cause });
        } finally {
          end();
        }
      },
      // A claim that cannot be removed is left as an orphan, which sends nothing.
      release: () => this.store.commit(() => this.#removeNow(key)).then(end, end),
    };
  }

  #retainNow(entry: number, key: Buffer, outcome: Outcome): Outcome {
    const tooLarge = outcome.status < 400 && outcome.body.length > this.limits().maxBodyBytes;
    const kept = tooLarge
      ? refusalOutcome(this.#refuse("oversize", "ERR_EGRESS_RESPONSE_TOO_LARGE"), newRequestId())
      : outcome;
    this.#sql.retain.run(kept.status, kept.body, entry, key);
    this.#totals.bytes += kept.body.length;
    return kept;
  }

  #removeNow(key: Buffer): void {
    this.#sql.remove.run(key);
    this.#totals = this.#sql.totals.get() ?? this.#totals;
  }

  #refuse(counter: "conflicts" | "inProgress" | "saturated" | "oversize", code: ErrorCode, detail?: string): Refusal {
    this.#counts[counter]++;
    return new Refusal(code, detail);
  }

  #quietly(work: () => void): void {
    try {
      work();
    } catch {
      // The totals stay too high until the next removal, which only refuses sooner.
    }
  }
}
