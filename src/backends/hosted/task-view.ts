// A task as callers see it. Its messages go from the store into the reply as text, because parsing and printing a long
// history would cost several times as much as reading it.
import type { Message, Task } from "../../a2a/objects.ts";
import type { Reply } from "../../a2a/reply.ts";
import type { RpcId } from "../../a2a/rpc.ts";
import { JsonBudget, type JsonLimits, type JsonSize, MeasuredJson } from "../../lib/json/counter.ts";
import { parseExact } from "../../lib/json/exact.ts";
import type { HostedTaskRows } from "../../store/hosted-tasks.ts";

/** How many containers stand around a task in the reply to a send. */
const TASK_DEPTH = 2;

export interface TaskView {
  /** The task without its history. */
  head: Task;
  /** The whole task. */
  json: Uint8Array;
}

function withHistory(head: string, joined: string, shape?: JsonSize): MeasuredJson {
  return new MeasuredJson(`${head.slice(0, -1)},"history":[${joined}]}`, shape);
}

async function withStoredHistory(
  rows: HostedTaskRows,
  limits: JsonLimits,
  { id, head }: { id: string; head: string },
  historyLength: number | undefined,
): Promise<MeasuredJson | undefined> {
  const history = await rows.joinedHistory(id, new JsonBudget(limits), historyLength);
  if (!history) return undefined;
  const { nodes, deepest } = new MeasuredJson(head).shape;
  // The list is one more node, and a message lies inside it and the task.
  return withHistory(head, history.joined, {
    nodes: nodes + 1 + history.nodes,
    deepest: Math.max(deepest, history.deepest + 2),
  });
}

/**
 * Adds a task's history to the JSON of the rest of it. Old messages are left out where a reply would otherwise pass the
 * body limits. `known` is all of the task's messages, if they have been read already.
 */
export async function taskJson(
  rows: HostedTaskRows,
  limits: JsonLimits,
  { id, head, known }: { id: string; head: string; known?: readonly string[] },
  historyLength: number | undefined,
): Promise<MeasuredJson> {
  if (historyLength === 0) return new MeasuredJson(head);
  // Nearly every history fits whole, so that is tried first.
  const whole = known
    ? withHistory(head, known.slice(-(historyLength ?? known.length)).join(","))
    : await withStoredHistory(rows, limits, { id, head }, historyLength);
  if (whole && new JsonBudget(limits).take(whole, TASK_DEPTH)) return whole;
  const budget = new JsonBudget(limits);
  budget.take(head, TASK_DEPTH);
  return withHistory(head, (await rows.history(id, budget, historyLength)).messages.join(","));
}

export function wholeTask({ json }: Pick<TaskView, "json">): Task {
  return parseExact(Buffer.from(json).toString()) as Task;
}

/** The reply that carries a task: bare, as `GetTask` gives it, or else as the `task` member of the result. */
export function taskReply(id: RpcId, { head, json }: TaskView, form: "bare" | "member"): Reply {
  const [before, after] = form === "bare" ? ["", "}"] : ['{"task":', "}}"];
  const start = Buffer.from(`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":${before}`);
  const bytes = Buffer.concat([start, json, Buffer.from(after)]);
  const written = bytes.subarray(start.length, -after.length);
  const task = {
    ...head,
    // Only a translation into another dialect reads this.
    get history(): Message[] | undefined {
      return wholeTask({ json: written }).history;
    },
  };
  return { bytes, result: { task }, written: form === "bare" ? task : { task } };
}
