import type { AccessEvent, AuditEvent } from "../audit/events.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { openTasks } from "../authz/ownership.ts";
import { splitOwner } from "../authz/principal.ts";
import { MAX_PARTIES, type OwnershipStore, type TaskRecord, type TaskSenders } from "../store/ownership.ts";
import type { A2aBackend } from "./backend.ts";

const MAX_TASKS_PER_PASS = 10_000;
const AT_ONCE = 32;

/** Runs `cancel`, which says whether a task is now closed, on each id. Gives the audit event that lists them. */
export async function cancelTasks(
  owner: string,
  ids: readonly string[],
  cancel: (id: string) => Promise<boolean>,
): Promise<AccessEvent> {
  const [canceled, stillOpen]: [string[], string[]] = [[], []];
  for (let at = 0; at < ids.length; at += AT_ONCE) {
    await Promise.all(
      ids
        .slice(at, at + AT_ONCE)
        .map(async (id) => ((await cancel(id).catch(() => false)) ? canceled : stillOpen).push(id)),
    );
  }
  return {
    event_type: "access",
    result: stillOpen.length === 0 && ids.length < MAX_TASKS_PER_PASS ? "success" : "failure",
    change: "tasks.canceled",
    subject: splitOwner(owner)[0],
    task_ids: canceled,
    still_open_task_ids: stillOpen.length > 0 ? stillOpen : undefined,
  };
}

/** The policy and the trust that tasks are judged by. */
export interface TaskAccess {
  authorizer: Authorizer;
  /** Reads the stored policy first, since another replica may have admitted a caller under a newer one. */
  newest(): Promise<Authorizer>;
}

async function revokedTasksOf(owner: string, authorizer: Authorizer, records: OwnershipStore): Promise<TaskRecord[]> {
  if (!authorizer.endsRefusedTasks) return [];
  if (!authorizer.admitsOwner(owner)) return openTasks(records, owner, MAX_TASKS_PER_PASS);
  if (!owner.startsWith("spiffe://")) return [];
  const isRevoked = (senders: TaskSenders): boolean =>
    senders.parties.length > MAX_PARTIES || !authorizer.admitsSenders(owner, senders);
  return records.openTasksSentBy(owner, isRevoked, MAX_TASKS_PER_PASS);
}

/** Cancels the open tasks whose owner or other senders have lost access, with one audit event for each owner. */
export async function cancelRevokedTasks(
  access: TaskAccess,
  records: OwnershipStore,
  backend: A2aBackend,
): Promise<AuditEvent[]> {
  const events: AuditEvent[] = [];
  for (const owner of await records.ownersWithOpenTasks()) {
    const suspected = await revokedTasksOf(owner, access.authorizer, records);
    if (suspected.length === 0) continue;
    const newest = await access.newest();
    // The tasks were read before the policy, so each of them was admitted under that policy or an earlier one.
    const ids = new Set(suspected.map(({ id }) => id));
    const revoked = newest === access.authorizer ? suspected : await revokedTasksOf(owner, newest, records);
    const open = new Map(revoked.filter(({ id }) => ids.has(id)).map((task) => [task.id, task]));
    if (open.size === 0) continue;
    events.push(await cancelTasks(owner, [...open.keys()], (id) => backend.revoke(open.get(id) as TaskRecord)));
  }
  return events;
}
