import type { Answer } from "../../a2a/answer.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { ownReply } from "../../a2a/reply.ts";
import { isSend, isStreaming, taskIdOf } from "../../a2a/request.ts";
import { RpcError } from "../../a2a/rpc.ts";
import { assertScope, assertUnexpired, type Principal } from "../../authz/principal.ts";
import type { OwnershipStore } from "../../store/ownership.ts";
import type { DeciderCall } from "../backend.ts";
import { taskReply } from "./task-view.ts";
import type { HostedTasks } from "./tasks.ts";

/**
 * Answers a request about another caller's task that is waiting for this caller's verdict. Gives nothing for any other
 * request. A decider may read the task and send a verdict, and nothing else that it sends reaches the agent.
 */
export async function answerDecider(
  tasks: HostedTasks,
  { call, principal, operation: { request }, memory }: DeciderCall<A2aOperation>,
): Promise<Answer | undefined> {
  const id = taskIdOf(request);
  if (!id || !(await tasks.listsDecider(id, principal))) return undefined;
  assertUnexpired(principal, tasks.clock.now());
  if (request.method === "GetTask") {
    assertScope(principal, "read", request.method);
    const view = await tasks.viewAsDecider(id, principal, {
      call,
      memory,
      historyLength: () => request.params.historyLength,
    });
    return { reply: taskReply(request.id, view, "bare") };
  }
  if (!isSend(request))
    throw new RpcError("UNSUPPORTED_OPERATION", "A decider can only read this task and send a verdict");
  call.lifetime.throwIfEnded();
  call.acted = true;
  const { contextId, status } = await tasks.decide(id, principal, request.params.message);
  // The verdict ends the decider's access, so the answer neither waits for the outcome nor shows it.
  const reply = ownReply(request.id, {
    task: { id, contextId, status: { state: status.state, timestamp: status.timestamp } },
  });
  return isStreaming(request) ? { events: [reply] } : { reply };
}

/** What `ListTasks` pages through: the caller's own tasks, and those that are waiting for its verdict. */
export function visibleTasks(tasks: HostedTasks, principal: Principal): Pick<OwnershipStore, "page"> {
  return {
    async page(owner, query) {
      const [own, awaiting] = await Promise.all([tasks.ownership.page(owner, query), tasks.awaiting(principal, query)]);
      if (awaiting.total === 0) return own;
      const records = [...own.records, ...awaiting.records].sort(
        (a, b) => b.updatedAt - a.updatedAt || (a.id < b.id ? 1 : -1),
      );
      return { records: records.slice(0, query.limit), total: own.total + awaiting.total };
    },
  };
}
