import { batched } from "./batch.ts";
import type { Database, Transaction } from "./database.ts";
import { type Leases, LocalLeases, type Release } from "./leases.ts";
import type {
  ContextRecord,
  OwnershipStore,
  Retention,
  TaskPage,
  TaskQuery,
  TaskRecord,
  TaskSenders,
} from "./ownership.ts";
import { type ContextClaim, OPEN_STATE_NUMBERS, OwnershipRows } from "./ownership-rows.ts";
import type { RetentionClock } from "./retention-clock.ts";

const SWEEP_OWNERS = 100;
const LOCK_RETRIES = 5;
const LOCK_RETRY_MS = 40;

/** Ownership in the agent's database. */
export class SqlOwnershipStore implements OwnershipStore {
  readonly #claimContext = batched(
    (work) => this.database.commit(work),
    (tx, claims: ContextClaim[]) => this.within(tx).claimContexts(claims),
  );

  constructor(
    private readonly database: Database,
    private readonly retention: () => Retention,
    private readonly time: RetentionClock,
    private readonly leases: Leases = new LocalLeases(),
  ) {}

  within(tx: Transaction): OwnershipRows {
    return new OwnershipRows(tx, this.retention(), this.time);
  }

  claimContext(owner: string, contextId: string, chosenId?: string): Promise<string> {
    return this.#claimContext({ owner, contextId, chosenId });
  }

  contexts(ids: readonly string[]): Promise<ContextRecord[]> {
    return this.database.read((tx) => this.within(tx).contexts(ids));
  }

  task(id: string): Promise<TaskRecord | undefined> {
    return this.database.read((tx) => this.within(tx).task(id));
  }

  recordTask(record: TaskRecord, senders?: TaskSenders): Promise<boolean> {
    return this.database.commit((tx) => this.within(tx).recordTask(record, senders));
  }

  async forgetTask(id: string): Promise<void> {
    await this.database.commit((tx) => tx.run("DELETE FROM tasks WHERE id = ?", id));
  }

  page(owner: string, query: TaskQuery): Promise<TaskPage> {
    return this.database.read((tx) => this.within(tx).page(owner, query));
  }

  async ownersWithOpenTasks(): Promise<string[]> {
    const sql = `SELECT DISTINCT name FROM owner_counts JOIN owners ON owners.id = owner WHERE state IN (${OPEN_STATE_NUMBERS}) AND count > 0`;
    return (await this.database.read((tx) => tx.all<{ name: string }>(sql))).map((row) => row.name);
  }

  openTasksSentBy(owner: string, matches: (senders: TaskSenders) => boolean, limit: number): Promise<TaskRecord[]> {
    return this.database.read((tx) => this.within(tx).openTasksSentBy(owner, matches, limit));
  }

  /** A replica answers before its release is committed, so a caller's next message gets a moment for that. */
  async lockTask(id: string): Promise<Release | undefined> {
    for (let retries = this.database.isShared ? LOCK_RETRIES : 0; ; retries--) {
      const release = await this.leases.tryAcquire(`task ${id}`);
      if (release || retries === 0) return release;
      await Bun.sleep(LOCK_RETRY_MS);
    }
  }

  /** Forgets expired records, in transactions that are small enough to leave room for calls between them. */
  async sweep(): Promise<void> {
    const sql = "SELECT id FROM owners WHERE id > ? ORDER BY id LIMIT ?";
    let sweptThrough = 0;
    const step = async (tx: Transaction): Promise<boolean> => {
      const owners = await tx.all<{ id: number }>(sql, sweptThrough, SWEEP_OWNERS);
      for (const { id } of owners) {
        if (await this.within(tx).sweep(id)) return true;
        sweptThrough = id;
      }
      return owners.length === SWEEP_OWNERS;
    };
    while (await this.database.commit(step));
  }
}
