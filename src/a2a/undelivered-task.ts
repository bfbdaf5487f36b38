import { isObject } from "../lib/json/admit.ts";
import type { Task } from "./objects.ts";

/** The `error.type` of a hosted task whose message reached neither a handler nor a worker. */
export const AGENT_UNREACHABLE = "agent_unreachable";

/** Whether a task failed before its agent heard of it, so that its message may be sent again. */
export function wasUndelivered({ status }: Pick<Task, "status">): boolean {
  const data = status.state === "TASK_STATE_FAILED" ? status.message?.parts.at(-1)?.data : undefined;
  return isObject(data) && isObject(data.error) && data.error.type === AGENT_UNREACHABLE;
}
