import { sha256 } from "../identity/keys.ts";
import { sortedJson } from "../lib/json/text.ts";
import type { Task } from "./objects.ts";
import type { Webhook } from "./push-config.ts";
import type { Result } from "./reply.ts";

/** A change to a task: the events that a stream would carry, and the task after them, without its history. */
export interface TaskNews {
  updates: Result[];
  task: Task;
}

export function snapshotNews({ history: _, ...task }: Task): TaskNews {
  return { task, updates: [{ task }] };
}

/** Applies one event of a task's stream to the task as it was known. Undefined if the event does not fit. */
export function newsAfter(known: Task | undefined, event: Result): TaskNews | undefined {
  const { task, statusUpdate, artifactUpdate } = event;
  if (task) return snapshotNews(task);
  if (known && statusUpdate) return { task: { ...known, status: statusUpdate.status }, updates: [event] };
  if (!known || !artifactUpdate) return undefined;
  const { artifact, append } = artifactUpdate;
  const { artifacts = [] } = known;
  const earlier = artifacts.find((one) => one.artifactId === artifact.artifactId);
  const merged = earlier && append ? { ...earlier, parts: earlier.parts.concat(artifact.parts) } : artifact;
  const all = earlier ? artifacts.map((one) => (one === earlier ? merged : one)) : [...artifacts, merged];
  return { task: { ...known, artifacts: all }, updates: [event] };
}

/** Differs when the status changes, or an artifact is added or grows. */
export function fingerprintOf({ status, artifacts = [] }: Task): string {
  return sha256(sortedJson([status, artifacts.map(({ artifactId, parts }) => [artifactId, parts.length])]));
}

/** A webhook of A2A 1.0 gets each event. One of 0.3 expects the whole task, and gets it when the status changes. */
export function notificationsFor({ protocol }: Webhook, { updates, task }: TaskNews): Result[] {
  if (protocol !== "0.3") return updates;
  return updates.some((one) => !one.artifactUpdate) ? [{ task }] : [];
}
