import { fingerprintOf } from "../a2a/notification.ts";
import { isTerminal, type TaskState } from "../a2a/objects.ts";
import type { Webhook } from "../a2a/push-config.ts";
import type { Clock } from "../lib/clock.ts";
import type { Database } from "./database.ts";
import { HostedTaskRows } from "./hosted-tasks.ts";
import { PushOutbox } from "./push-outbox.ts";
import { PushWatches } from "./push-watches.ts";
import { PushWebhooks, type Registration } from "./push-webhooks.ts";
import type { RetentionClock } from "./retention-clock.ts";

/** The state of push notifications: the webhooks, what waits for them, and the tasks that are watched for them. */
export class PushStore {
  readonly outbox: PushOutbox;
  readonly webhooks: PushWebhooks;
  /** Absent where the sidecar keeps the tasks, since it then queues each change as it stores it. */
  readonly watches: PushWatches | undefined;

  constructor(
    private readonly database: Database,
    private readonly hostsTasks: boolean,
    clock: Clock,
    time: RetentionClock,
  ) {
    this.outbox = new PushOutbox(database, clock, time);
    this.webhooks = new PushWebhooks(database, this.outbox, clock);
    this.watches = hostsTasks ? undefined : new PushWatches(database, this.outbox, clock);
  }

  /** Whether a notification waits to be delivered, or a task is being watched. */
  async hasWork(): Promise<boolean> {
    const sql = "SELECT 1 AS found FROM push_outbox UNION ALL SELECT 1 AS found FROM push_watches LIMIT 1";
    return (await this.database.read((tx) => tx.get(sql))) !== undefined;
  }

  assertRoom(owner: string, taskId: string | undefined, webhook: Webhook): Promise<void> {
    return this.database.read((tx) => this.webhooks.assertRoom(tx, owner, taskId, webhook));
  }

  /**
   * Registers a webhook for a task that was last seen in `lastSeen`. With `first`, the agent has acted on the message
   * that brought the webhook, so the limits were checked before that and cannot refuse it now.
   */
  register(registration: Registration, lastSeen: TaskState): Promise<void> {
    const { owner, taskId, webhook, first } = registration;
    return this.database.commitDurably(async (tx) => {
      if (!first) await this.webhooks.assertRoom(tx, owner, taskId, webhook);
      const hosted = this.hostsTasks ? await new HostedTaskRows(tx).get(taskId) : undefined;
      const state = hosted?.status.state ?? lastSeen;
      const hasEnded = isTerminal(state);
      await this.webhooks.add(tx, { ...registration, hasEnded });
      if (!hasEnded) await this.watches?.add(tx, owner, taskId, state, first && fingerprintOf(first));
    });
  }
}
