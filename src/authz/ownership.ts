import { isOpen, isTerminal, OPEN_STATES, type Profile, type TaskState } from "../a2a/objects.ts";
import { messagesIn, type Result, reportedTask } from "../a2a/reply.ts";
import { type A2aRequest, isSend } from "../a2a/request.ts";
import { RpcError, taskNotFound } from "../a2a/rpc.ts";
import type { OwnershipStore, Position, TaskRecord } from "../store/ownership.ts";
import { contextKey } from "./context-key.ts";

const PAGE = 100;

export function taskBusy(): RpcError {
  return new RpcError(
    "UNSUPPORTED_OPERATION",
    "Another message to this task is in progress; wait for it, then read the task",
  );
}

export function taskFinished(): RpcError {
  return new RpcError("UNSUPPORTED_OPERATION", "The task has finished; start a new one");
}

async function ownTask(records: OwnershipStore, owner: string, id: string): Promise<TaskRecord> {
  const record = await records.task(id);
  if (record?.owner !== owner) throw taskNotFound();
  return record;
}

/** Refuses a request that names anything of another caller's, and gives an unseen context to this one. */
export async function checkOwnership(
  records: OwnershipStore,
  owner: string,
  request: A2aRequest,
  profile: Profile,
): Promise<void> {
  if (!isSend(request)) {
    if (request.method !== "ListTasks") await ownTask(records, owner, request.params.id);
    return;
  }
  const { taskId, contextId, referenceTaskIds = [] } = request.params.message;
  for (const id of referenceTaskIds) if (id) await ownTask(records, owner, id);
  const task = taskId ? await ownTask(records, owner, taskId) : undefined;
  if (task?.contextId && contextId && task.contextId !== contextId) {
    throw new RpcError("INVALID_PARAMS", "params.message.contextId: is not the task's context");
  }
  if (task && profile === "unary")
    throw isTerminal(task.state)
      ? taskFinished()
      : new RpcError("UNSUPPORTED_OPERATION", "The unary profile has no multi-turn tasks");
  const context = contextId || task?.contextId;
  if (context && !(await records.claimContext(owner, contextKey(context)))) {
    throw new RpcError("INVALID_PARAMS", "params.message.contextId: cannot be used; leave it out or choose another");
  }
}

/** Gives one caller the ids that the replies to one call name. */
export class ReplyRecorder {
  readonly #contexts = new Set<string>();
  /** The state last written for each task, so that a stream writes once for each change and not for each event. */
  readonly #tasks = new Map<string, TaskState>();

  constructor(
    private readonly records: OwnershipStore,
    private readonly owner: string,
    /** A context that the request has already claimed. */
    claimed?: string,
    /** The task that a read is about. Without a timestamp from the agent, reading it must not move it in the list. */
    private readonly known?: TaskRecord,
  ) {
    if (claimed) this.#contexts.add(claimed);
  }

  /** False if the result names something that is another caller's. */
  async record(result: Result, nowMs: number): Promise<boolean> {
    const { records, owner } = this;
    const writes: Promise<boolean>[] = [];
    const context = (id: string | undefined): void => {
      if (id && !this.#contexts.has(id) && this.#contexts.add(id))
        writes.push(records.claimContext(owner, contextKey(id)));
    };
    const task = (
      id: string | undefined,
      contextId = "",
      state: TaskState = "TASK_STATE_UNSPECIFIED",
      updatedAt = nowMs,
    ): void => {
      const written = this.#tasks.get(id ?? "");
      if (!id || (written && (state === written || state === "TASK_STATE_UNSPECIFIED"))) return;
      this.#tasks.set(id, state);
      writes.push(records.recordTask({ id, owner, contextId, state, updatedAt }));
    };
    const reported = reportedTask(result);
    const named = [...messagesIn(result), ...(result.artifactUpdate ? [result.artifactUpdate] : [])];
    for (const { contextId } of [reported ?? {}, ...named]) context(contextId);
    // A task in someone else's context must not become this caller's.
    const mayOwnTasks = reported !== undefined || named.some((one) => one.taskId);
    if (mayOwnTasks && !(await Promise.all(writes)).every(Boolean)) return false;
    if (reported) {
      const { state, timestamp = "" } = reported.status;
      const unstamped = this.known?.state === state ? this.known.updatedAt : nowMs;
      task(reported.id, reported.contextId, state, Date.parse(timestamp) || unstamped);
    }
    for (const one of named) task(one.taskId, one.contextId);
    for (const id of messagesIn(result).flatMap((one) => one.referenceTaskIds ?? [])) task(id);
    return (await Promise.all(writes)).every(Boolean);
  }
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
