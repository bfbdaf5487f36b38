/** A task that is too large to pass on, or that fails a check, is reported by a summary: its ids and its state. */
import { Refusal } from "../lib/errors.ts";
import type { Answer } from "./answer.ts";
import type { Task } from "./objects.ts";
import { type A2aOperation, taskOperation } from "./operation.ts";
import { ownReply, taskSummary } from "./reply.ts";

type Ask = (operation: A2aOperation) => Promise<Answer>;

export function isUnreadable(error: unknown): error is Refusal {
  return error instanceof Refusal && error.code === "ERR_INVALID_AGENT_RESPONSE";
}

/** Asks for a task again and reads only the outline of the reply. Gives undefined if even that is unreadable. */
export async function askForSummary(id: string, ask: Ask): Promise<Task | undefined> {
  try {
    const { reply } = await ask({ ...taskOperation("GetTask", { id, historyLength: 0 }), wantsOutline: true });
    return reply?.result.task && taskSummary(reply.result.task);
  } catch (error) {
    if (!isUnreadable(error)) throw error;
    return undefined;
  }
}

/** Asks as `ask` does, except that a `CancelTask` that worked is answered with a summary if its reply is unreadable. */
export async function askOrConfirmCancel(operation: A2aOperation, ask: Ask): Promise<Answer> {
  const { request } = operation;
  try {
    return await ask(operation);
  } catch (error) {
    if (request.method !== "CancelTask" || !isUnreadable(error)) throw error;
    const task = await askForSummary(request.params.id, ask);
    if (task?.status.state !== "TASK_STATE_CANCELED") throw error;
    return { reply: ownReply(request.id, { task }, task) };
  }
}
