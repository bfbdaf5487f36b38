import type { Message } from "../../a2a/objects.ts";
import { wasUndelivered } from "../../a2a/undelivered-task.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { JsonBudget, type JsonLimits } from "../../lib/json/counter.ts";
import { parseExact } from "../../lib/json/exact.ts";
import type { EventReferences } from "../../store/events.ts";
import type { HostedTaskRows } from "../../store/hosted-tasks.ts";
import type { OwnershipRows } from "../../store/ownership-rows.ts";

const MAX_EARLIER_TASKS = 50;

/** An owner's latest tasks in a context, newest first. Their ids follow the clock. */
export async function earlierTasks(ownership: OwnershipRows, owner: string, contextId: string): Promise<string[]> {
  const page = await ownership.page(owner, { contextId, limit: MAX_EARLIER_TASKS });
  return page.records
    .map((record) => record.id)
    .sort()
    .reverse();
}

export async function readReferences(
  rows: HostedTaskRows,
  { earlier, messageKey }: EventReferences,
  limits: JsonLimits,
): Promise<JsonObject> {
  const history = earlier && (await turnsOf(rows, earlier, new JsonBudget(limits)));
  if (!messageKey) return { history };
  const { parts = [], metadata } = (await rows.message(messageKey)) ?? {};
  return { parts, metadata, history };
}

/** The newest turns of those tasks that fit the budget, oldest first. A task's artifacts are the agent's last turn. */
export async function turnsOf(
  rows: HostedTaskRows,
  newestFirst: readonly string[],
  budget: JsonBudget,
): Promise<Message[]> {
  const turns: Message[][] = [];
  for (const taskId of newestFirst) {
    const task = await rows.get(taskId);
    // The agent never had that message, and may now be getting its repeat.
    if (!task || wasUndelivered(task)) continue;
    const { contextId, artifacts } = task;
    const outputs = artifacts.map(
      ({ artifactId, parts }): Message => ({ messageId: artifactId, role: "ROLE_AGENT", taskId, contextId, parts }),
    );
    if (!budget.take(JSON.stringify(outputs), 3)) break;
    const { messages, whole } = await rows.history(taskId, budget);
    turns.unshift([...(parseExact(`[${messages}]`) as Message[]), ...outputs]);
    if (!whole) break;
  }
  return turns.flat();
}
