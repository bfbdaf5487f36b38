import type { Message, Task } from "../../a2a/objects.ts";
import { type A2aOperation, taskOperation } from "../../a2a/operation.ts";
import type { Reply } from "../../a2a/reply.ts";
import type { Audit } from "../../audit/audit.ts";
import { sortedJson } from "../../lib/json/text.ts";
import type { OwnershipStore } from "../../store/ownership.ts";
import { cancelTasks } from "../revoked-tasks.ts";

const STATES = ["TASK_STATE_SUBMITTED", "TASK_STATE_WORKING"] as const;
const MAX_PAGES = 100;

/** Sends the agent a request of the sidecar's own, and records nothing of its reply. */
type Ask = (owner: string, operation: A2aOperation) => Promise<Reply>;

/** Agents fill in a message's ids and media types before they store it, so those are left out. */
function markOf({ messageId, parts }: Message): string {
  return sortedJson([messageId, parts.map(({ text }) => text ?? "")]);
}

/**
 * A blocking send names its task only in the reply. When access is withdrawn before then, the task is looked up in the
 * agent's own list by its first message, and canceled. That match is not proof enough to record an owner.
 */
export class UnnamedTasks {
  /** For each owner, the marks of its sends that were just cut off. */
  readonly #due = new Map<string, string[]>();

  constructor(
    private readonly ownership: OwnershipStore,
    private readonly audit: Audit,
    private readonly ask: Ask,
  ) {}

  cancelTaskOf(owner: string, sent: Message): void {
    const marks = this.#due.get(owner) ?? [];
    if (marks.push(markOf(sent)) > 1) return;
    this.#due.set(owner, marks);
    setImmediate(() => {
      this.#due.delete(owner);
      void this.#cancel(owner, marks);
    });
  }

  async #cancel(owner: string, marks: string[]): Promise<void> {
    const { ask, audit } = this;
    const sends = Map.groupBy(marks, (mark) => mark);
    const found = await this.#find(owner, sends).catch(() => new Map<string, Set<string>>());
    // More tasks than sends means that another caller sent the same, and we cannot tell whose is whose.
    const ids = [...found].flatMap(([mark, tasks]) => (tasks.size <= (sends.get(mark)?.length ?? 0) ? [...tasks] : []));
    const cancel = async (id: string): Promise<boolean> =>
      (await ask(owner, taskOperation("CancelTask", { id }))).errorCode === undefined;
    const event = await cancelTasks(owner, ids, cancel);
    const missed = marks.length - ids.length;
    await audit.record(missed > 0 ? { ...event, result: "failure", sends_without_task_id: missed } : event);
  }

  async #find(owner: string, sends: ReadonlyMap<string, unknown>): Promise<Map<string, Set<string>>> {
    const found = new Map<string, Set<string>>();
    for await (const { id, history: [first] = [] } of this.#activeTasks(owner)) {
      const mark = first && markOf(first);
      if (mark && sends.has(mark) && !(await this.ownership.task(id))) {
        found.set(mark, (found.get(mark) ?? new Set<string>()).add(id));
      }
    }
    return found;
  }

  async *#activeTasks(owner: string): AsyncGenerator<Task> {
    for (const status of STATES) {
      let pageToken: string | undefined;
      for (let page = 0; page < MAX_PAGES && pageToken !== ""; page++) {
        const params = { status, pageToken, historyLength: 1000 };
        const { result, written } = await this.ask(owner, taskOperation("ListTasks", params));
        yield* result.tasks ?? [];
        pageToken = (written as { nextPageToken?: string } | undefined)?.nextPageToken ?? "";
      }
    }
  }
}
