import type { Capabilities } from "../a2a/capabilities.ts";
import { isOpen, isTerminal, OPEN_STATES, type TaskState } from "../a2a/objects.ts";
import { type A2aRequest, isSend, taskIdOf } from "../a2a/request.ts";
import { RpcError, taskFinished, taskNotFound } from "../a2a/rpc.ts";
import type { OwnershipStore, Position, TaskRecord } from "../store/ownership.ts";
import { contextKey } from "./context-key.ts";
import { type ContextNames, privateContextId } from "./private-contexts.ts";

const PAGE = 100;

async function ownTask(records: OwnershipStore, owner: string, id: string): Promise<TaskRecord> {
  const record = await records.task(id);
  if (record?.owner !== owner) throw taskNotFound();
  return record;
}

/** The private id under which the agent is to see a context, unless the context is on record as the caller's. */
async function privateNames(
  records: OwnershipStore,
  owner: string,
  chosenId: string,
): Promise<ContextNames | undefined> {
  const [record] = await records.contexts([contextKey(chosenId)]);
  return record?.owner === owner ? undefined : { chosenId, privateId: privateContextId(owner, chosenId) };
}

/**
 * Refuses a request that names another caller's task (A2A 1.0 §13.1), and gives a new context to this caller. Resolves to
 * the names of the request's context if the agent is to see another id than the caller gave.
 */
export async function checkOwnership(
  records: OwnershipStore,
  owner: string,
  request: A2aRequest,
  { openTasks, vendorContract }: Capabilities,
): Promise<ContextNames | undefined> {
  if (request.method === "ListTasks" && request.params.contextId) {
    const names = await privateNames(records, owner, request.params.contextId);
    // A decider may filter by the context of another caller's task, which is not one of its own private contexts.
    return names && (await records.page(owner, { contextId: names.privateId, limit: 1 })).total > 0 ? names : undefined;
  }
  if (!isSend(request)) {
    const id = taskIdOf(request);
    if (id !== undefined) await ownTask(records, owner, id);
    return undefined;
  }
  const { taskId, contextId, referenceTaskIds = [] } = request.params.message;
  for (const id of referenceTaskIds) if (id) await ownTask(records, owner, id);
  const task = taskId ? await ownTask(records, owner, taskId) : undefined;
  // The vendor's contract does not let the sidecar change a body.
  const mayBePrivate = contextId && contextId !== task?.contextId && !vendorContract;
  const names = mayBePrivate ? await privateNames(records, owner, contextId) : undefined;
  const context = names?.privateId ?? (contextId || task?.contextId);
  // A2A 1.0 §3.4: a message that gives both ids must give the task's own context.
  if (task?.contextId && task.contextId !== context) {
    throw new RpcError("INVALID_PARAMS", "params.message.contextId: is not the task's context");
  }
  if (task && !openTasks)
    throw isTerminal(task.state)
      ? taskFinished()
      : new RpcError("UNSUPPORTED_OPERATION", "The unary profile has no multi-turn tasks");
  if (context && (await records.claimContext(owner, contextKey(context), names?.chosenId)) !== owner) {
    throw new RpcError("INVALID_PARAMS", "params.message.contextId: cannot be used; leave it out or choose another");
  }
  return names;
}

/** Every task of an owner that was open when last seen, up to `limit`. */
export async function openTasks(
  records: OwnershipStore,
  owner: string,
  limit: number,
  states: readonly TaskState[] = OPEN_STATES,
): Promise<TaskRecord[]> {
  const found: TaskRecord[] = [];
  for (const state of states.filter(isOpen)) {
    for (let after: Position | undefined; found.length < limit; ) {
      const { records: page } = await records.page(owner, {
        state,
        after,
        limit: Math.min(PAGE, limit - found.length),
      });
      found.push(...page);
      after = page.at(-1);
      if (page.length < PAGE) break;
    }
  }
  return found;
}
