import { fingerprintOf, type TaskNews } from "../a2a/notification.ts";
import { isActive, isTerminal, type TaskState } from "../a2a/objects.ts";
import type { Clock } from "../lib/clock.ts";
import type { Database, Transaction } from "./database.ts";
import type { PushOutbox } from "./push-outbox.ts";
import { taskKey } from "./push-schema.ts";
import { type RowLease, RowLeases } from "./row-leases.ts";

const FIRST_DELAY_MS = 100;
/** A task that waits for its caller rarely moves by itself, and the caller's next message wakes its watch. */
const LONGEST_DELAY_MS = { active: 2000, interrupted: 30_000 };

interface Watch {
  task_id: string;
  /** What the task's webhooks were last told. Without a fingerprint, only the state is known. */
  state: TaskState;
  fingerprint: string | null;
  idle_reads: number;
  lease: string | null;
}

function watchOf(tx: Transaction, id: string): Promise<Watch | undefined> {
  return tx.get("SELECT task_id, state, fingerprint, idle_reads, lease FROM push_watches WHERE id = ?", id);
}

/** The open tasks in the agent's own server that have a webhook, and so must be read again and again. */
export class PushWatches {
  readonly leases: RowLeases;

  constructor(
    private readonly database: Database,
    private readonly outbox: PushOutbox,
    private readonly clock: Clock,
  ) {
    this.leases = new RowLeases(database, "push_watches");
  }

  async add(tx: Transaction, owner: string, taskId: string, state: TaskState, fingerprint?: string): Promise<void> {
    await tx.run(
      `INSERT INTO push_watches (id, owner, task_id, state, fingerprint, idle_reads, due_at)
       VALUES (?, ?, ?, ?, ?, 0, ?) ON CONFLICT (id) DO NOTHING`,
      ...[taskKey(owner, taskId), owner, taskId, state, fingerprint ?? null, this.clock.now()],
    );
  }

  /**
   * Notes that a call of the owner's may have changed a task, so that it is read at once. `final` is the finished task.
   * Nothing can follow it, so it is queued here without a lease and without breaking the order.
   */
  async wake(owner: string, taskId: string, final?: TaskNews): Promise<void> {
    const id = taskKey(owner, taskId);
    if (!(await this.database.read((tx) => watchOf(tx, id)))) return;
    await this.database.commit(async (tx) => {
      if (final) return this.#queue(tx, owner, taskId, final);
      await tx.run("UPDATE push_watches SET idle_reads = 0 WHERE id = ?", id);
      await tx.run("UPDATE push_watches SET due_at = ? WHERE id = ? AND lease IS NULL", this.clock.now(), id);
    });
  }

  /** Begins a read. Gives nothing if the lease is lost, or if no webhook is left, which ends the watch. */
  begin(lease: RowLease): Promise<{ taskId: string; state: TaskState } | undefined> {
    return this.#holding(lease, async (tx, watch) => {
      const { id } = lease;
      if (await tx.get("SELECT id FROM push_webhooks WHERE task = ? AND has_ended = 0 LIMIT 1", id)) {
        await tx.run("UPDATE push_watches SET idle_reads = idle_reads + 1 WHERE id = ?", id);
        return { taskId: watch.task_id, state: watch.state };
      }
      await tx.run("DELETE FROM push_watches WHERE id = ?", id);
      return undefined;
    });
  }

  /** Queues what was read, unless it is a snapshot that the webhooks know already. */
  async report(lease: RowLease, news: TaskNews): Promise<void> {
    await this.#holding(lease, async (tx, { task_id: taskId, state, fingerprint }) => {
      const { task, updates } = news;
      const isSame = fingerprint === null ? state === task.status.state : fingerprint === fingerprintOf(task);
      if (!isSame || !updates[0]?.task) return this.#queue(tx, lease.owner, taskId, news);
      await tx.run("UPDATE push_watches SET fingerprint = ? WHERE id = ?", fingerprintOf(task), lease.id);
    });
  }

  /** Gives the lease up. The longer a task has stood still, the later it is read again. */
  async release(lease: RowLease): Promise<void> {
    await this.#holding(lease, async (tx, { state, idle_reads: reads }) => {
      const longest = LONGEST_DELAY_MS[isActive(state) ? "active" : "interrupted"];
      const dueAt = this.clock.now() + Math.min(FIRST_DELAY_MS * 2 ** reads, longest);
      await tx.run("UPDATE push_watches SET lease = NULL, due_at = ? WHERE id = ?", dueAt, lease.id);
    });
  }

  /** Ends the watch of a task that is gone, or that its owner may no longer read. Its webhooks then run out. */
  async abandon(lease: RowLease): Promise<void> {
    await this.#holding(lease, async (tx) => {
      await tx.run("DELETE FROM push_watches WHERE id = ?", lease.id);
      const sql =
        "UPDATE push_webhooks SET has_ended = 1, due_at = coalesce(due_at, ?) WHERE task = ? AND has_ended = 0";
      await tx.run(sql, this.clock.now(), lease.id);
    });
  }

  async #queue(tx: Transaction, owner: string, taskId: string, news: TaskNews): Promise<void> {
    const [id, { state }] = [taskKey(owner, taskId), news.task.status];
    await this.outbox.append(tx, owner, taskId, async () => news);
    if (isTerminal(state)) await tx.run("DELETE FROM push_watches WHERE id = ?", id);
    else {
      const sql = "UPDATE push_watches SET state = ?, fingerprint = ?, idle_reads = 0 WHERE id = ?";
      await tx.run(sql, state, fingerprintOf(news.task), id);
    }
  }

  #holding<T>(lease: RowLease, work: (tx: Transaction, watch: Watch) => Promise<T>): Promise<T | undefined> {
    return this.database.commit(async (tx) => {
      const watch = await watchOf(tx, lease.id);
      return watch?.lease === lease.token ? work(tx, watch) : undefined;
    });
  }
}
