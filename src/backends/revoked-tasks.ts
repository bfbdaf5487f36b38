import type { AccessEvent, AuditEvent } from "../audit/events.ts";
import { openTasks } from "../authz/ownership.ts";
import { splitOwner } from "../authz/principal.ts";
import type { OwnershipStore, TaskRecord } from "../store/ownership.ts";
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

/** What the policy and the trust now say about the owner of a task. */
export interface OwnerAccess {
  hasLostAccess(owner: string): Promise<boolean>;
  withdrawnKeysOf(owner: string): ReadonlySet<string>;
}

/** A task that a withdrawn key has sent a message to counts as revoked, because nobody can tell it from a thief's. */
async function revokedTasksOf(owner: string, access: OwnerAccess, records: OwnershipStore): Promise<TaskRecord[]> {
  if (await access.hasLostAccess(owner)) return openTasks(records, owner, MAX_TASKS_PER_PASS);
  const withdrawn = access.withdrawnKeysOf(owner);
  return withdrawn.size > 0 ? records.openTasksSignedBy(owner, (key) => withdrawn.has(key), MAX_TASKS_PER_PASS) : [];
}

/** Cancels the open tasks whose owner has lost access or whose key was withdrawn, with one audit event for each owner. */
export async function cancelRevokedTasks(
  access: OwnerAccess,
  records: OwnershipStore,
  backend: A2aBackend,
): Promise<AuditEvent[]> {
  const events: AuditEvent[] = [];
  for (const owner of await records.ownersWithOpenTasks()) {
    const open = new Map((await revokedTasksOf(owner, access, records)).map((task) => [task.id, task]));
    if (open.size === 0) continue;
    events.push(await cancelTasks(owner, [...open.keys()], (id) => backend.revoke(open.get(id) as TaskRecord)));
  }
  return events;
}
