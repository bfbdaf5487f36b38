import { sha256 } from "../identity/keys.ts";
import type { Schema } from "./database.ts";

/**
 * `push_webhooks` has a row for each config, and `push_outbox` its undelivered notifications. `push_watches` lists the
 * tasks that live in the agent's own server and have a webhook. Times are Unix milliseconds.
 */
export const PUSH_SCHEMA: Schema = {
  name: "push",
  steps: [
    `CREATE TABLE push_webhooks (id TEXT PRIMARY KEY, task TEXT NOT NULL, owner TEXT NOT NULL, task_id TEXT NOT NULL,
     webhook TEXT NOT NULL, has_ended INTEGER NOT NULL, next_number INTEGER NOT NULL, queued INTEGER NOT NULL,
     queued_bytes INTEGER NOT NULL, failures INTEGER NOT NULL, lease TEXT, due_at INTEGER, expires_at INTEGER);
   CREATE INDEX push_webhooks_by_task ON push_webhooks (task);
   CREATE INDEX push_webhooks_by_owner ON push_webhooks (owner, expires_at);
   CREATE INDEX push_webhooks_by_due ON push_webhooks (due_at);
   CREATE INDEX push_webhooks_by_expiry ON push_webhooks (expires_at);
   CREATE TABLE push_outbox (webhook_id TEXT NOT NULL, number INTEGER NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,
     bytes INTEGER NOT NULL, created_at INTEGER NOT NULL, PRIMARY KEY (webhook_id, number));
   CREATE TABLE push_watches (id TEXT PRIMARY KEY, owner TEXT NOT NULL, task_id TEXT NOT NULL, state TEXT NOT NULL,
     fingerprint TEXT, idle_reads INTEGER NOT NULL, lease TEXT, due_at INTEGER NOT NULL);
   CREATE INDEX push_watches_by_due ON push_watches (due_at)`,
  ],
};

/** The key includes the owner, so a task id that later passes to another caller inherits no webhook. */
export function taskKey(owner: string, taskId: string): string {
  return sha256(JSON.stringify([owner, taskId]));
}
