import { inspectAnswer } from "../a2a/answer.ts";
import { isActive } from "../a2a/objects.ts";
import type { A2aOperation } from "../a2a/operation.ts";
import { sentMessage } from "../a2a/operation.ts";
import { errorReply, reportedTask } from "../a2a/reply.ts";
import { taskBusy } from "../a2a/rpc.ts";
import type { PeerAnswer } from "../egress/delivery.ts";
import type { Call } from "../http/call.ts";
import type { Destination } from "../peers/destination.ts";
import type { AgentContext } from "./context.ts";

/**
 * Runs `send`, unless another message to the same task of an external agent is in progress. A peer's sidecar refuses
 * such a message itself. An external agent has no sidecar, so the same refusal is given here.
 */
export async function oneMessageAtATime(
  { ownership }: AgentContext,
  call: Call,
  { destination, operation }: { destination: Destination; operation: A2aOperation },
  send: () => Promise<PeerAnswer>,
): Promise<PeerAnswer> {
  const message = sentMessage(operation);
  if (destination.kind === "aac" || !message) return send();
  // No task id begins with a space, so these locks are apart from those of our own agent's tasks.
  const lock = (taskId: string): ReturnType<typeof ownership.lockTask> =>
    ownership.lockTask(` ${destination.name} ${taskId}`);
  let release = message.taskId ? await lock(message.taskId) : undefined;
  if (message.taskId && !release)
    return { reply: errorReply(operation.request.id, taskBusy().object), undelivered: true };
  call.defer(() => release?.());

  const answer = await send();
  if (!answer.events) return answer;
  let isFirst = true;
  return inspectAnswer(answer, async ({ result }) => {
    const task = reportedTask(result);
    // A continued stream opens with the task as it stood, still waiting for the message that is now in progress.
    const isSnapshot = isFirst && message.taskId && result.task;
    if (task && !isActive(task.status.state) && !isSnapshot) release?.();
    else if (task && isFirst && !message.taskId) release = await lock(task.id);
    isFirst = false;
  });
}
