import type { Task } from "../a2a/objects.ts";
import type { Webhook } from "../a2a/push-config.ts";
import { RpcError } from "../a2a/rpc.ts";
import { sha256 } from "../identity/keys.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Database, Transaction } from "./database.ts";
import { deleteWebhook, KEEP_FINISHED_MS, type PushOutbox, type Queue } from "./push-outbox.ts";
import { taskKey } from "./push-schema.ts";

const MAX_PER_TASK = 10;
/** These two count the webhooks whose task is open, or for which notifications wait. */
export const MAX_ACTIVE_PER_OWNER = 1000;
export const MAX_QUEUED_BYTES_PER_OWNER = 256 * 1024 * 1024;
const SWEEP_ROWS = 500;

/** A caller's webhook for one of its tasks. */
export interface Registration {
  owner: string;
  taskId: string;
  webhook: Webhook;
  /** The task as it stands, where that is to be the webhook's first notification. */
  first?: Task;
  /** Whether the task has finished, so that no change will follow. */
  hasEnded?: boolean;
}

function webhookKey(owner: string, taskId: string, configId: string): string {
  return sha256(JSON.stringify([owner, taskId, configId]));
}

/** The webhooks that callers have registered. */
export class PushWebhooks {
  constructor(
    private readonly database: Database,
    private readonly outbox: PushOutbox,
    private readonly clock: Clock,
  ) {}

  /** Throws if the caller may not have this webhook too. `taskId` is undefined for a task that does not exist yet. */
  async assertRoom(tx: Transaction, owner: string, taskId: string | undefined, { config }: Webhook): Promise<void> {
    const others = taskId ? await webhooksOf(tx, owner, taskId) : [];
    if (others.some((one) => one.config.id === config.id)) return;
    if (others.length >= MAX_PER_TASK)
      throw new RpcError("UNSUPPORTED_OPERATION", `A task takes ${MAX_PER_TASK} push configs; delete one first`);
    const used = await tx.get<{ count: number; bytes: number }>(
      `SELECT count(*) AS count, CAST(coalesce(sum(queued_bytes), 0) AS BIGINT) AS bytes FROM push_webhooks
       WHERE owner = ? AND expires_at IS NULL`,
      owner,
    );
    if (used && (used.count >= MAX_ACTIVE_PER_OWNER || used.bytes >= MAX_QUEUED_BYTES_PER_OWNER)) {
      const detail =
        "the caller has too many webhooks in use, or too many undelivered notifications; delete a push config";
      throw new Refusal("ERR_RATE_LIMITED", detail, { retryAfterSeconds: 60 });
    }
  }

  /** Adds a webhook. One with the same config id is replaced, and keeps the notifications that wait for it. */
  async add(tx: Transaction, { owner, taskId, webhook, first, hasEnded }: Registration): Promise<void> {
    const config = { ...webhook.config, id: webhook.config.id || taskId };
    const [id, text] = [webhookKey(owner, taskId, config.id), JSON.stringify({ ...webhook, config })];
    if ((await tx.run("UPDATE push_webhooks SET webhook = ? WHERE id = ?", text, id)) > 0) return;
    const isIdle = hasEnded && !first;
    await tx.run(
      `INSERT INTO push_webhooks (id, task, owner, task_id, webhook, has_ended, next_number, queued, queued_bytes,
       failures, expires_at) VALUES (?, ?, ?, ?, ?, ?, 0, 0, 0, 0, ?)`,
      ...[id, taskKey(owner, taskId), owner, taskId, text, isIdle ? 1 : 0],
      isIdle ? this.clock.now() + KEEP_FINISHED_MS : null,
    );
    const queue: Queue = { id, webhook: text, next_number: 0, queued: 0, queued_bytes: 0 };
    if (first) await this.outbox.appendTo(tx, queue, { task: first, updates: [{ task: first }] });
  }

  list(owner: string, taskId: string): Promise<Webhook[]> {
    return this.database.commitDurably((tx) => webhooksOf(tx, owner, taskId));
  }

  delete(owner: string, taskId: string, configId: string): Promise<void> {
    return this.database.commitDurably((tx) => deleteWebhook(tx, webhookKey(owner, taskId, configId)));
  }

  /** Forgets the webhooks of tasks that finished a while ago, or all of them if push has been turned off. */
  async sweep(isPushOn: boolean): Promise<void> {
    const expired = (tx: Transaction): Promise<{ id: string }[]> =>
      isPushOn
        ? tx.all(
            "SELECT id FROM push_webhooks WHERE expires_at <= ? LIMIT ?",
            this.outbox.time.earliest(KEEP_FINISHED_MS),
            SWEEP_ROWS,
          )
        : tx.all("SELECT id FROM push_webhooks LIMIT ?", SWEEP_ROWS);
    while ((await this.database.read(expired)).length > 0) {
      await this.database.commit(async (tx) => {
        for (const { id } of await expired(tx)) await deleteWebhook(tx, id);
      });
    }
  }
}

async function webhooksOf(tx: Transaction, owner: string, taskId: string): Promise<Webhook[]> {
  const sql = "SELECT webhook FROM push_webhooks WHERE task = ?";
  const rows = await tx.all<{ webhook: string }>(sql, taskKey(owner, taskId));
  return rows.map((row) => JSON.parse(row.webhook) as Webhook).sort((a, b) => (a.config.id < b.config.id ? -1 : 1));
}
