import { randomUUID } from "node:crypto";
import { notificationsFor, type TaskNews } from "../a2a/notification.ts";
import { isTerminal } from "../a2a/objects.ts";
import type { Webhook } from "../a2a/push-config.ts";
import type { Clock } from "../lib/clock.ts";
import type { Database, Transaction } from "./database.ts";
import { taskKey } from "./push-schema.ts";
import type { RetentionClock } from "./retention-clock.ts";
import { type RowLease, RowLeases } from "./row-leases.ts";

/** Beyond either limit, one notification with the whole task replaces those that wait for a webhook. */
export const MAX_QUEUED = 1000;
export const MAX_QUEUED_BYTES = 16 * 1024 * 1024;
/** How long the config of a finished task can still be read, after its last notification. */
export const KEEP_FINISHED_MS = 86_400_000;

export interface Queue {
  id: string;
  webhook: string;
  next_number: number;
  queued: number;
  queued_bytes: number;
}

/** The oldest notification that a webhook has not acknowledged. */
export interface Notification {
  /** The same in every attempt, so that a webhook can recognize a repeat. */
  id: string;
  taskId: string;
  webhook: Webhook;
  /** A StreamResponse of A2A 1.0. */
  body: string;
  createdAt: number;
  failures: number;
}

/** The notifications that are still to be delivered. Each webhook has one queue, and one lease covers that queue. */
export class PushOutbox {
  readonly leases: RowLeases;

  constructor(
    private readonly database: Database,
    private readonly clock: Clock,
    /** Says when a notification or a webhook may be given up. */
    readonly time: RetentionClock,
  ) {
    this.leases = new RowLeases(database, "push_webhooks");
  }

  /** How many webhooks have notifications waiting because their last delivery failed. */
  async failingWebhooks(): Promise<number> {
    const sql = "SELECT count(*) AS count FROM push_webhooks WHERE due_at >= 0 AND failures > 0";
    return (await this.database.read((tx) => tx.get<{ count: number }>(sql)))?.count ?? 0;
  }

  /** Queues a change for each of the task's webhooks. It joins the transaction that stores the change. */
  async append(tx: Transaction, owner: string, taskId: string, news: () => Promise<TaskNews>): Promise<void> {
    const queues = await tx.all<Queue>(
      "SELECT id, webhook, next_number, queued, queued_bytes FROM push_webhooks WHERE task = ? AND has_ended = 0",
      taskKey(owner, taskId),
    );
    if (queues.length === 0) return;
    const change = await news();
    for (const queue of queues) await this.appendTo(tx, queue, change);
  }

  async appendTo(tx: Transaction, queue: Queue, news: TaskNews): Promise<void> {
    const now = this.clock.now();
    let { queued, queued_bytes: bytes, next_number: number } = queue;
    let bodies = notificationsFor(JSON.parse(queue.webhook) as Webhook, news);
    if (queued >= MAX_QUEUED || bytes >= MAX_QUEUED_BYTES) {
      await tx.run("DELETE FROM push_outbox WHERE webhook_id = ?", queue.id);
      [queued, bytes, bodies] = [0, 0, [{ task: news.task }]];
    }
    for (const body of bodies.map((one) => JSON.stringify(one))) {
      const size = Buffer.byteLength(body);
      await tx.run(
        "INSERT INTO push_outbox (webhook_id, number, id, body, bytes, created_at) VALUES (?, ?, ?, ?, ?, ?)",
        ...[queue.id, number++, randomUUID(), body, size, now],
      );
      queued++;
      bytes += size;
    }
    await tx.run(
      `UPDATE push_webhooks SET next_number = ?, queued = ?, queued_bytes = ?, has_ended = ?,
       due_at = coalesce(due_at, ?) WHERE id = ?`,
      ...[number, queued, bytes, isTerminal(news.task.status.state) ? 1 : 0, now, queue.id],
    );
  }

  /**
   * Removes the notification `doneId`, and gives the next one once it is on disk. If there is none, or the lease is
   * lost, the work under this lease is over.
   */
  next(lease: RowLease, doneId?: string): Promise<Notification | undefined> {
    return this.database.commitDurably(async (tx) => {
      const queue = await tx.get<{ task_id: string; webhook: string; failures: number; has_ended: number }>(
        "SELECT task_id, webhook, failures, has_ended FROM push_webhooks WHERE id = ? AND lease = ?",
        lease.id,
        lease.token,
      );
      if (!queue) return undefined;
      if (doneId) await remove(tx, lease.id, doneId);
      const row = await tx.get<{ id: string; body: string; created_at: number }>(
        "SELECT id, body, created_at FROM push_outbox WHERE webhook_id = ? ORDER BY number LIMIT 1",
        lease.id,
      );
      if (!row) {
        const expiresAt = queue.has_ended ? this.clock.now() + KEEP_FINISHED_MS : null;
        const sql = "UPDATE push_webhooks SET lease = NULL, due_at = NULL, expires_at = ? WHERE id = ?";
        await tx.run(sql, expiresAt, lease.id);
        return undefined;
      }
      const { id, body, created_at: createdAt } = row;
      const webhook = JSON.parse(queue.webhook) as Webhook;
      return { id, body, createdAt, webhook, taskId: queue.task_id, failures: doneId ? 0 : queue.failures };
    });
  }

  /** Gives the lease up, and leaves the queue as it is until `delayMs` have passed. */
  async postpone({ id, token }: RowLease, failures: number, delayMs: number): Promise<void> {
    const sql = "UPDATE push_webhooks SET lease = NULL, failures = ?, due_at = ? WHERE id = ? AND lease = ?";
    await this.database.commit((tx) => tx.run(sql, failures, this.clock.now() + delayMs, id, token));
  }

  /** Deletes a webhook with all that waits for it. */
  discard({ id }: RowLease): Promise<void> {
    return this.database.commit((tx) => deleteWebhook(tx, id));
  }
}

export async function deleteWebhook(tx: Transaction, id: string): Promise<void> {
  await tx.run("DELETE FROM push_outbox WHERE webhook_id = ?", id);
  await tx.run("DELETE FROM push_webhooks WHERE id = ?", id);
}

/** The notification is gone already if its queue overflowed while it was being delivered. */
async function remove(tx: Transaction, webhookId: string, id: string): Promise<void> {
  const head = await tx.get<{ id: string; number: number; bytes: number }>(
    "SELECT id, number, bytes FROM push_outbox WHERE webhook_id = ? ORDER BY number LIMIT 1",
    webhookId,
  );
  if (head?.id !== id) return;
  await tx.run("DELETE FROM push_outbox WHERE webhook_id = ? AND number = ?", webhookId, head.number);
  const sql =
    "UPDATE push_webhooks SET failures = 0, queued = queued - 1, queued_bytes = queued_bytes - ? WHERE id = ?";
  await tx.run(sql, head.bytes, webhookId);
}
