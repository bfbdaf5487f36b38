// A page of `ListTasks` takes one `GetTask` to the agent for each task. A finished task never changes again in A2A, so
// what the agent answered for one is reused for a short while. Which tasks a page has is still decided by the records.
import type { ListRequest } from "../../a2a/request.ts";
import { sha256 } from "../../identity/keys.ts";
import type { Clock } from "../../lib/clock.ts";
import type { MeasuredJson } from "../../lib/json/counter.ts";
import type { TaskRecord } from "../../store/ownership.ts";

/** For this long, a task that the agent has deleted may still be listed. */
export const REUSE_MS = 30_000;
export const CAPACITY_BYTES = 8 * 1024 * 1024;
const LARGEST_TASK_BYTES = 64 * 1024;
/** What an entry takes beside its id and its JSON. */
const ENTRY_BYTES = 512;

/** These differ at every call, and say nothing of who calls or of what the caller may see. */
const PER_CALL_HEADERS = new Set(["traceparent", "tracestate", "x-aac-presenter-token-id", "x-aac-root-token-id"]);

interface Entry {
  view: string;
  record: TaskRecord;
  task: MeasuredJson;
  expiresAt: number;
  bytes: number;
}

/**
 * Names everything that an agent's answer for a task may depend on: what is asked, and what the agent is told of the
 * caller. `backend` is different for each agent, and after each change of its configuration.
 */
export function viewOf(backend: string, headers: Record<string, string>, params: ListRequest["params"]): string {
  const told = Object.entries(headers).filter(([name]) => !PER_CALL_HEADERS.has(name));
  return sha256(JSON.stringify([backend, told, params.historyLength, params.includeArtifacts]));
}

/** The finished tasks that were listed lately, for all of a site's agents. Each task has one entry at most. */
export class FinishedTasks {
  /** By task id, oldest first. */
  readonly #entries = new Map<string, Entry>();
  #bytes = 0;

  constructor(private readonly clock: Clock) {}

  /** The task as it was listed, if that was in the same view and its record has not changed since. */
  get({ id, owner, state, updatedAt }: TaskRecord, view: string): MeasuredJson | undefined {
    const entry = this.#entries.get(id);
    if (entry?.view !== view || entry.expiresAt <= this.clock.elapsed()) return undefined;
    const { record } = entry;
    return record.owner === owner && record.state === state && record.updatedAt === updatedAt ? entry.task : undefined;
  }

  keep(record: TaskRecord, view: string, task: MeasuredJson): void {
    this.forget(record.id);
    if (task.bytes.length > LARGEST_TASK_BYTES) return;
    const now = this.clock.elapsed();
    const bytes = ENTRY_BYTES + record.id.length + record.contextId.length + task.bytes.length;
    this.#entries.set(record.id, { view, record, task, expiresAt: now + REUSE_MS, bytes });
    this.#bytes += bytes;
    for (const [id, oldest] of this.#entries) {
      if (this.#bytes <= CAPACITY_BYTES && oldest.expiresAt > now) break;
      this.forget(id);
    }
  }

  forget(id: string): void {
    this.#bytes -= this.#entries.get(id)?.bytes ?? 0;
    this.#entries.delete(id);
  }
}
