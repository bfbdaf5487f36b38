import type { Message } from "../../a2a/objects.ts";
import { JsonBudget, type JsonLimits } from "../../lib/json/counter.ts";
import type { HostedRows } from "../../store/hosted-tasks.ts";
import type { SqlOwnershipStore } from "../../store/ownership-sql.ts";

const MAX_EARLIER_TASKS = 50;

/** An owner's latest tasks in a context, newest first. Their ids follow the clock. */
export function earlierTasks(records: SqlOwnershipStore, owner: string, contextId: string): string[] {
  const page = records.pageNow(owner, { contextId, limit: MAX_EARLIER_TASKS });
  return page.records
    .map((record) => record.id)
    .sort()
    .reverse();
}

/** The newest turns of those tasks that fit one body, oldest first. A task's artifacts are the agent's last turn. */
export function turnsOf(rows: HostedRows, newestFirst: readonly string[], limits: JsonLimits): Message[] {
  const budget = new JsonBudget(limits);
  const turns: Message[][] = [];
  for (const taskId of newestFirst) {
    const { contextId, artifacts = [] } = rows.get(taskId) ?? {};
    const outputs = artifacts.map(
      ({ artifactId, parts }): Message => ({ messageId: artifactId, role: "ROLE_AGENT", taskId, contextId, parts }),
    );
    if (!budget.take(JSON.stringify(outputs), 3)) break;
    const { messages, whole } = rows.history(taskId, budget);
    turns.unshift([...messages, ...outputs]);
    if (!whole) break;
  }
  return turns.flat();
}
