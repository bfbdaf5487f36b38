import { splitOwner } from "../access/caller.ts";
import type { Gate } from "../access/gate.ts";
import type { AuditEvent } from "../telemetry/audit.ts";
import type { Agent } from "./agent.ts";
import { openTasks } from "./ownership.ts";
import type { OwnerRecords } from "./records.ts";

const MAX_TASKS_PER_PASS = 10_000;
const AT_ONCE = 32;

/** Cancels the open tasks of every owner that the gate no longer admits, with one audit event for each owner. */
export async function cancelRevokedTasks(gate: Gate, records: OwnerRecords, agent: Agent): Promise<AuditEvent[]> {
  const events: AuditEvent[] = [];
  for (const owner of await records.ownersWithOpenTasks()) {
    if (gate.admitsOwner(owner)) continue;
    const open = await openTasks(records, owner, MAX_TASKS_PER_PASS);
    const [canceled, stillOpen]: [string[], string[]] = [[], []];
    for (let at = 0; at < open.length; at += AT_ONCE) {
      await Promise.all(
        open
          .slice(at, at + AT_ONCE)
          .map(async (task) => ((await agent.revoke(task).catch(() => false)) ? canceled : stillOpen).push(task.id)),
      );
    }
    events.push({
      event_type: "access",
      result: stillOpen.length === 0 && open.length < MAX_TASKS_PER_PASS ? "success" : "failure",
      change: "tasks.canceled",
      subject: splitOwner(owner)[0],
      task_ids: canceled,
      still_open_task_ids: stillOpen.length > 0 ? stillOpen : undefined,
    });
  }
  return events;
}
