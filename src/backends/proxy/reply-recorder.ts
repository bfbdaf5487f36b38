import type { TaskState } from "../../a2a/objects.ts";
import { messagesIn, type Result, reportedTask } from "../../a2a/reply.ts";
import { contextKey } from "../../authz/context-key.ts";
import type { Lifetime } from "../../lib/lifetime.ts";
import type { OwnershipStore, TaskRecord, TaskSenders } from "../../store/ownership.ts";
import { retryWhileAway } from "../../store/retry.ts";

/** Gives one caller the ids that the replies to one call name. */
export class ReplyRecorder {
  readonly #contexts = new Set<string>();
  /** The state last written for each task, so that a stream writes once for each change and not for each event. */
  readonly #tasks = new Map<string, TaskState>();

  constructor(
    private readonly records: OwnershipStore,
    readonly owner: string,
    /** While the store is away, a write is tried again for this long. */
    private readonly lifetime: Lifetime,
    /** For a message: the context that it has already claimed, and who is behind it. */
    private readonly sent?: { contextId: string | undefined; senders: TaskSenders | undefined },
    /** The task that a read is about. Without a timestamp from the agent, reading it must not move it in the list. */
    private readonly known?: TaskRecord,
  ) {
    if (sent?.contextId) this.#contexts.add(sent.contextId);
  }

  /** Resolves to the other callers whose tasks or contexts the result names. */
  async record(result: Result, nowMs: number): Promise<string[]> {
    const { records, owner, lifetime } = this;
    const writes: Promise<string>[] = [];
    const others = async (): Promise<string[]> => (await Promise.all(writes)).filter((one) => one !== owner);
    const context = (id: string | undefined): void => {
      if (id && !this.#contexts.has(id) && this.#contexts.add(id))
        writes.push(retryWhileAway(lifetime, () => records.claimContext(owner, contextKey(id))));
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
      const record = { id, owner, contextId, state, updatedAt };
      // A task that the reply only refers to has not had the message.
      const senders = id === reported?.id || !reported ? this.sent?.senders : undefined;
      const write = async (): Promise<string> =>
        (await records.recordTask(record, senders)) ? owner : ((await records.task(id))?.owner ?? "");
      writes.push(retryWhileAway(lifetime, write));
    };
    const reported = reportedTask(result);
    const named = [...messagesIn(result), ...(result.artifactUpdate ? [result.artifactUpdate] : [])];
    for (const { contextId } of [reported ?? {}, ...named]) context(contextId);
    // A task in someone else's context must not become this caller's.
    const mayOwnTasks = reported !== undefined || named.some((one) => one.taskId);
    if (mayOwnTasks && (await others()).length > 0) return others();
    if (reported) {
      const { state, timestamp = "" } = reported.status;
      const unstamped = this.known?.state === state ? this.known.updatedAt : nowMs;
      task(reported.id, reported.contextId, state, Date.parse(timestamp) || unstamped);
    }
    for (const one of named) task(one.taskId, one.contextId);
    for (const id of messagesIn(result).flatMap((one) => one.referenceTaskIds ?? [])) task(id);
    return others();
  }
}
