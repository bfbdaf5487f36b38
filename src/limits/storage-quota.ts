import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { StoredBytes } from "../store/stored-bytes.ts";
import type { Held } from "../store/usage.ts";
import type { UsageMonitor } from "./usage.ts";

/** An organization's count is exchanged with the store this often, and at once when this much of it is unsaved. */
const SYNC_MS = 1000;
const SYNC_BYTES = 1024 * 1024;
/** Messages that continue accepted work may pass the quota by this share of it, or by `MIN_GRACE_BYTES` if that is more. */
const GRACE_SHARE = 0.1;
const MIN_GRACE_BYTES = 1024 * 1024;

interface Account {
  /** The store's total, which includes what other replicas had saved when it was read. */
  saved: number;
  unsaved: number;
  /** The bytes of admitted messages whose calls have not ended. */
  held: number;
  syncedAt: number;
  syncing?: Promise<void>;
}

/**
 * Bounds what each organization makes one agent store. A call works on counts in memory, so it adds no statement to its
 * transaction. In return, a crash forgets the last second's count, and a replica learns of another's up to two seconds late.
 */
export class StorageQuota {
  readonly #accounts = new Map<string, Account>();

  constructor(
    private readonly store: StoredBytes,
    readonly limit: () => number,
    private readonly usage: UsageMonitor,
    private readonly clock: Clock,
  ) {}

  /** Throws unless the organization has room for `bytes`. Call the returned function once they are charged or dropped. */
  async admit(organization: string, bytes: number, { continuesWork }: { continuesWork: boolean }): Promise<() => void> {
    const account = this.#accountOf(organization);
    if (this.clock.elapsed() - account.syncedAt >= SYNC_MS) await this.#sync(organization, account);
    const [used, limit] = [account.saved + account.unsaved, this.limit()];
    const grace = continuesWork ? Math.max(limit * GRACE_SHARE, MIN_GRACE_BYTES) : 0;
    const hasRoom = used + account.held + bytes < limit + grace;
    this.usage.note({ name: "storage", used: used + (hasRoom ? 0 : bytes), limit, holder: `of ${organization}` });
    if (!hasRoom) {
      const detail = `the message would take ${organization} past a2a.tasks.max_bytes_per_organization (${limit} bytes); wait until its older tasks are forgotten, or ask the operator for more`;
      throw new Refusal("ERR_RATE_LIMITED", detail, { retryAfterSeconds: used + bytes < limit + grace ? 1 : 3600 });
    }
    let held = bytes;
    account.held += held;
    return () => {
      account.held -= held;
      held = 0;
    };
  }

  /** Counts bytes that have been stored. It never refuses, because the work behind them was accepted. */
  charge(organization: string, bytes: number): void {
    const account = this.#accountOf(organization);
    account.unsaved += bytes;
    // After a failure the bytes stay unsaved, and `save` reports it.
    if (account.unsaved >= SYNC_BYTES) this.#sync(organization, account).catch(() => {});
  }

  /** Saves every count, and lets go of the organizations that have nothing going on. */
  async save(): Promise<void> {
    const now = this.clock.elapsed();
    const saving = [...this.#accounts].map(async ([organization, account]) => {
      const { unsaved, held, syncing, syncedAt } = account;
      if (unsaved + held === 0 && !syncing && now - syncedAt >= 2 * SYNC_MS) this.#accounts.delete(organization);
      await syncing;
      if (account.unsaved > 0) await this.#sync(organization, account);
    });
    await Promise.all(saving);
  }

  async fullest(count: number): Promise<Held[]> {
    await this.save();
    return this.store.fullest(count);
  }

  #accountOf(organization: string): Account {
    return this.#accounts.getOrInsertComputed(organization, newAccount);
  }

  #sync(organization: string, account: Account): Promise<void> {
    const bytes = account.unsaved;
    account.syncing ??= this.store
      .add(organization, bytes)
      .then((total) => {
        account.saved = total;
        account.unsaved -= bytes;
        account.syncedAt = this.clock.elapsed();
      })
      .finally(() => {
        account.syncing = undefined;
      });
    return account.syncing;
  }
}

function newAccount(): Account {
  return { saved: 0, unsaved: 0, held: 0, syncedAt: Number.NEGATIVE_INFINITY };
}
