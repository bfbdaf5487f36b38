import type { Result } from "../../a2a/reply.ts";
import type { Clock } from "../../lib/clock.ts";
import type { Transaction } from "../../store/database.ts";
import type { TaskUpdateLog } from "../../store/task-updates.ts";
import { type Subscription, Subscriptions } from "./subscription.ts";

const POLL_MS = 50;

/** Takes the updates of hosted tasks to their subscribers. Both methods are called inside a unit of work that writes. */
export interface TaskFeed {
  /** The subscription hears every later update, and no earlier one. Also gives the function that ends it. */
  subscribe(tx: Transaction, taskId: string): Promise<[Subscription, () => void]>;
  /** Gives the function to call once the unit of work is on disk. */
  publish(tx: Transaction, taskId: string, updates: Result[]): Promise<() => void>;
}

/** For a sidecar that makes every update itself. */
export class LocalFeed implements TaskFeed {
  readonly #subscriptions = new Subscriptions();

  async subscribe(_tx: Transaction, taskId: string): Promise<[Subscription, () => void]> {
    return this.#subscriptions.add(taskId);
  }

  async publish(_tx: Transaction, taskId: string, updates: Result[]): Promise<() => void> {
    const subscriptions = [...this.#subscriptions.of(taskId)];
    return () => {
      for (const subscription of subscriptions) subscription.push(updates);
    };
  }
}

/**
 * For replicas. Every update goes through the database's log, this replica's own too, so all subscribers see one order.
 * The log is read only while somebody is subscribed, and reading goes on where it stopped after an outage.
 */
export class SharedFeed implements TaskFeed {
  readonly #subscriptions = new Subscriptions();
  /** For each subscription, the id through which it has had, or does not want, the log's updates. */
  readonly #positions = new Map<Subscription, number>();
  #isPolling = false;
  #isDue = false;
  #wake: (() => void) | undefined;

  constructor(
    private readonly log: TaskUpdateLog,
    private readonly clock: Clock,
  ) {}

  async subscribe(tx: Transaction, taskId: string): Promise<[Subscription, () => void]> {
    const position = await this.log.position(tx);
    const [subscription, end] = this.#subscriptions.add(taskId);
    this.#positions.set(subscription, position);
    if (!this.#isPolling) void this.#poll();
    return [subscription, () => this.#positions.delete(subscription) && end()];
  }

  async publish(tx: Transaction, taskId: string, updates: Result[]): Promise<() => void> {
    await this.log.append(tx, taskId, updates, this.clock.now());
    return () => {
      if (![...this.#subscriptions.of(taskId)].length) return;
      this.#isDue = true;
      this.#wake?.();
    };
  }

  async #poll(): Promise<void> {
    this.#isPolling = true;
    while (this.#positions.size > 0) {
      if (!this.#isDue) {
        const { promise, resolve } = Promise.withResolvers<void>();
        this.#wake = resolve;
        await promise.finally(this.clock.after(POLL_MS, resolve));
      }
      this.#isDue = false;
      if (this.#positions.size > 0) await this.#read().catch(() => {});
    }
    this.#isPolling = false;
  }

  /** A subscription that begins during the read is left for the next one. */
  async #read(): Promise<void> {
    const before = new Map(this.#positions);
    const readers = (taskId: string, id: number): Subscription[] =>
      [...this.#subscriptions.of(taskId)].filter((subscription) => (before.get(subscription) ?? id) < id);
    const oldest = before.values().reduce((a, b) => Math.min(a, b));
    const page = await this.log.after(oldest, (taskId, id) => readers(taskId, id).length > 0);
    for (const [subscription, position] of before) {
      if (position < page.droppedThrough) subscription.fallBehind();
      if (this.#positions.has(subscription)) this.#positions.set(subscription, Math.max(position, page.through));
    }
    for (const { id, taskId, updates } of page.rows) for (const reader of readers(taskId, id)) reader.push(updates);
    this.#isDue ||= page.hasMore;
  }
}
