import * as z from "zod";
import { type AdmittedJson, isObject } from "../lib/json/admit.ts";
import { firstIssue } from "../lib/json/text.ts";
import type { Capabilities } from "./capabilities.ts";
import { holdsCredential } from "./credential-scan.ts";
import {
  type Artifact,
  type ArtifactUpdate,
  artifactUpdate,
  isTerminal,
  type Message,
  message,
  type StatusUpdate,
  statusUpdate,
  type Task,
  type TaskStatus,
  task,
  unaryPartProblem,
} from "./objects.ts";
import { hasExactlyOne, protoList, protoObject } from "./proto.ts";
import { type A2aRequest, isStreaming, taskIdOf } from "./request.ts";
import type { RpcId } from "./rpc.ts";

/** A reply breaks A2A or the profile. The message says how, and never quotes the reply. */
export class InvalidReply extends Error {}

/** What a successful reply holds. A bare Task, as GetTask gives, is under `task` too. */
export interface Result {
  task?: Task;
  message?: Message;
  statusUpdate?: StatusUpdate;
  artifactUpdate?: ArtifactUpdate;
  tasks?: Task[];
}

/** One JSON-RPC response: a whole reply, or one event of a stream. */
export interface Reply {
  bytes: Uint8Array;
  /** Empty for an error. */
  result: Result;
  /** The `result` member as it was written, with the members that `result` leaves out. */
  written?: unknown;
  errorCode?: number;
}

const envelope = protoObject({
  jsonrpc: z.literal("2.0"),
  id: z.unknown().optional(),
  result: z.unknown().optional(),
  error: z
    .object({
      code: z.int(),
      message: z.string().min(1),
      // A2A §9.5: `data` is an array of objects that each have an `@type`.
      data: z.array(z.object({ "@type": z.string().min(1) })).optional(),
    })
    .optional(),
}).refine((value) => hasExactlyOne(value, ["result", "error"]), "needs exactly one of result and error");

const payloads = protoObject({
  task: task.optional(),
  message: message.optional(),
  statusUpdate: statusUpdate.optional(),
  artifactUpdate: artifactUpdate.optional(),
});
const event = payloads.refine((value) => Object.keys(value).length === 1, "needs exactly one task, message or update");
const sendResult = event.refine((value) => value.task ?? value.message, "needs a task or a message");
const bareTask = task.transform((value) => ({ task: value }));
const page = protoObject({ tasks: protoList(task).default([]) });

function resultSchema(request: A2aRequest): z.ZodType<Result> {
  if (isStreaming(request)) return event;
  if (request.method === "SendMessage") return sendResult;
  return request.method === "ListTasks" ? page : bareTask;
}

/** The task that a result reports on, if it does. */
export function reportedTask({
  task,
  statusUpdate,
}: Result): { id: string; contextId?: string; status: TaskStatus } | undefined {
  return task ?? (statusUpdate && { ...statusUpdate, id: statusUpdate.taskId });
}

export function messagesIn(result: Result): Message[] {
  const spoken = [result.message, reportedTask(result)?.status.message].filter((one) => one !== undefined);
  return result.task?.history ? spoken.concat(result.task.history) : spoken;
}

function artifactsIn({ task, artifactUpdate }: Result): Artifact[] {
  return artifactUpdate ? [artifactUpdate.artifact] : (task?.artifacts ?? []);
}

export function resultKind({ errorCode, result }: Reply): string {
  return errorCode === undefined ? (Object.keys(result)[0] ?? "") : "error";
}

/** Builds a reply that the sidecar gives itself, instead of passing on the agent's. */
export function ownReply(id: RpcId, result: Result, written: unknown = result): Reply {
  return { bytes: Buffer.from(JSON.stringify({ jsonrpc: "2.0", id, result: written })), result, written };
}

function unaryProblem(result: Result): string | undefined {
  const messages = messagesIn(result);
  if (result.task && !isTerminal(result.task.status.state)) return "the task is not in a terminal state";
  if (result.task && !result.task.contextId) return "the task has no contextId";
  if (messages.some((one) => one.referenceTaskIds)) return "a message has referenceTaskIds";
  if (messages.some((one) => one.contextId === "")) return "a message has an empty contextId";
  return [...messages, ...artifactsIn(result)].flatMap((one) => one.parts.map(unaryPartProblem)).find(Boolean);
}

function checkResult(result: Result, request: A2aRequest, capabilities: Capabilities): void {
  const spoken = [result.message, reportedTask(result)?.status.message];
  if (spoken.some((one) => one && one.role !== "ROLE_AGENT"))
    throw new InvalidReply("its message's role is not ROLE_AGENT");
  const [asked, named] = [taskIdOf(request), reportedTask(result)?.id ?? result.artifactUpdate?.taskId];
  if (asked && named && asked !== named) throw new InvalidReply("it is about another task");
  const problem = capabilities.vendorContract && unaryProblem(result);
  if (problem) throw new InvalidReply(`${problem}, which needs a2a.profile: full`);
}

/** Checks admitted JSON as an answer to `request`. Throws `InvalidReply`. */
export function checkReply({ bytes, value }: AdmittedJson, request: A2aRequest, capabilities: Capabilities): Reply {
  const reply = envelope.safeParse(value);
  if (!reply.success) throw new InvalidReply(firstIssue(reply.error));
  const { id, error, result: written } = reply.data;
  // JSON-RPC 2.0 §5: an error has a null id if the request could not be read. The unary profile forbids that.
  const unread = error && !capabilities.vendorContract && id === undefined;
  if (id !== request.id && !unread) throw new InvalidReply("its id is not the request's");
  if (holdsCredential(value)) throw new InvalidReply("it holds something shaped like a credential");
  if (error) return { bytes, result: {}, errorCode: error.code };

  const result = resultSchema(request).safeParse(written);
  if (!result.success) {
    const isOld = isObject(written) && typeof written.kind === "string";
    throw new InvalidReply(
      isOld ? "it is A2A 0.3; upgrade the agent's SDK to 1.0 or later" : firstIssue(result.error, ["result"]),
    );
  }
  checkResult(result.data, request, capabilities);
  return { bytes, result: result.data, written };
}
