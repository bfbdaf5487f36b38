import * as z from "zod";
import { type AdmittedJson, isObject } from "../lib/json/admit.ts";
import { parseExact } from "../lib/json/exact.ts";
import { firstIssue, jsonBytes } from "../lib/json/text.ts";
import type { Capabilities } from "./capabilities.ts";
import { findCredential } from "./credential-scan.ts";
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
  taskMembers,
  taskState,
  unaryPartProblem,
} from "./objects.ts";
import { hasExactlyOne, protoList, protoObject } from "./proto.ts";
import { type A2aRequest, isStreaming, taskIdOf } from "./request.ts";
import type { RpcErrorObject, RpcId } from "./rpc.ts";
import { tolerant } from "./tolerant-objects.ts";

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

const IS_OLD = `it is A2A 0.3 where 1.0 was expected; behind a sidecar, such an agent needs a2a.agent_protocol: "0.3"`;

const typedDetails = z.array(z.looseObject({ "@type": z.string().min(1) }));

/** The schemas of a response, and of its result for each kind of request. */
function replySchemas(objects: typeof tolerant | typeof strict, error: z.ZodType<GivenError>) {
  const event = protoObject({
    task: objects.task.optional(),
    message: objects.message.optional(),
    statusUpdate: objects.statusUpdate.optional(),
    artifactUpdate: objects.artifactUpdate.optional(),
  }).refine((value) => Object.keys(value).length === 1, "needs exactly one task, message or update");
  return {
    envelope: protoObject({
      jsonrpc: z.literal("2.0"),
      id: z.unknown().optional(),
      result: z.unknown().optional(),
      error: error.optional(),
    }).refine((value) => hasExactlyOne(value, ["result", "error"]), "needs exactly one of result and error"),
    event,
    send: event.refine((value) => value.task ?? value.message, "needs a task or a message"),
    task: objects.task.transform((value) => ({ task: value })),
    page: protoObject({ tasks: protoList(objects.task).default([]) }),
  };
}

type GivenError = { code: number; message?: string | null; data?: unknown };

const strict = { task, message, statusUpdate, artifactUpdate };
const STRICT = replySchemas(
  strict,
  z.object({ code: z.int(), message: z.string().min(1), data: typedDetails.optional() }),
);
const TOLERANT = replySchemas(
  tolerant,
  z.object({ code: z.int(), message: z.string().nullish(), data: z.unknown().optional() }),
);

function resultSchema(schemas: typeof TOLERANT, request: A2aRequest): z.ZodType<Result> {
  if (isStreaming(request)) return schemas.event;
  if (request.method === "SendMessage") return schemas.send;
  return request.method === "ListTasks" ? schemas.page : schemas.task;
}

/** The task that a result reports on, if it does. */
export function reportedTask({
  task,
  statusUpdate,
}: Result): { id: string; contextId?: string; status: TaskStatus } | undefined {
  return (
    task ??
    (statusUpdate && { id: statusUpdate.taskId, contextId: statusUpdate.contextId, status: statusUpdate.status })
  );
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

export function errorReply(id: RpcId, error: RpcErrorObject): Reply {
  return { bytes: jsonBytes({ jsonrpc: "2.0", id, error }), result: {}, errorCode: error.code };
}

/** The `error` member of a checked reply that has an `errorCode`. */
export function errorOf({ bytes }: Reply): RpcErrorObject {
  return (parseExact(Buffer.from(bytes).toString()) as { error: RpcErrorObject }).error;
}

/** Stands for a task that is too large to pass on, or that fails a check. Its metadata says that it is not whole. */
export function taskSummary({ id, contextId, status }: Pick<Task, "id" | "contextId" | "status">): Task {
  const { state, timestamp } = status;
  return { id, contextId, status: { state, timestamp }, metadata: { "aac/summary": true } };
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
  if (capabilities.vendorContract && spoken.some((one) => one && one.role !== "ROLE_AGENT"))
    throw new InvalidReply("its message's role is not ROLE_AGENT");
  const [asked, named] = [taskIdOf(request), reportedTask(result)?.id ?? result.artifactUpdate?.taskId];
  if (asked && named && asked !== named) throw new InvalidReply("it is about another task");
  const problem = capabilities.vendorContract && unaryProblem(result);
  if (problem) throw new InvalidReply(`${problem}, which needs a2a.profile: full`);
}

function assertNoCredential(value: unknown, capabilities: Capabilities): void {
  const credential = findCredential(value, capabilities);
  if (credential) throw new InvalidReply(`it holds ${credential}`);
}

/** A2A §9.5 allows only typed details in `data`. Anything else is dropped, as some servers put a stack trace there. */
function checkError(
  given: GivenError,
  unchanged: AdmittedJson | undefined,
  id: RpcId,
  capabilities: Capabilities,
): Reply {
  const { code, message } = given;
  const data = typedDetails.safeParse(given.data).data;
  if (unchanged && message && (data || given.data === undefined)) {
    assertNoCredential(unchanged.value, capabilities);
    return { bytes: unchanged.bytes, result: {}, errorCode: code };
  }
  const error = { code, message: message || "The agent gave no reason", data };
  assertNoCredential({ error }, capabilities);
  return errorReply(id, error);
}

/** In a page of tasks, one that cannot be passed on is replaced by its summary, or left out if it has not even that. */
function withReadableTasks(page: unknown, capabilities: Capabilities): unknown {
  if (!isObject(page) || !Array.isArray(page.tasks)) return page;
  const isReadable = (one: unknown): boolean =>
    tolerant.task.safeParse(one).success && !findCredential(one, capabilities);
  if (page.tasks.every(isReadable)) return page;
  const tasks = page.tasks.flatMap((one: unknown) => {
    if (isReadable(one)) return [one];
    const { data } = summarized.safeParse(one);
    return data ? [taskSummary(data)] : [];
  });
  return { ...page, tasks };
}

const summarized = protoObject({
  id: taskMembers.id,
  contextId: taskMembers.contextId,
  status: protoObject({ state: taskState, timestamp: z.string().optional() }),
});

/**
 * Checks admitted JSON as an answer to `request`. The reply keeps its bytes, unless something in them had to be
 * repaired. Throws `InvalidReply`.
 */
export function checkReply({ bytes, value }: AdmittedJson, request: A2aRequest, capabilities: Capabilities): Reply {
  const { vendorContract } = capabilities;
  const schemas = vendorContract ? STRICT : TOLERANT;
  const reply = schemas.envelope.safeParse(value);
  if (!reply.success) throw new InvalidReply(firstIssue(reply.error));
  const { id, error, result: given } = reply.data;
  // JSON-RPC 2.0 §5: an error has a null id if the request could not be read. Some servers also change an id's type.
  const isTolerated =
    !vendorContract && (id === undefined ? error : typeof id !== "object" && `${id}` === `${request.id}`);
  if (id !== request.id && !isTolerated) throw new InvalidReply("its id is not the request's");
  if (error) return checkError(error, id === request.id ? { bytes, value } : undefined, request.id, capabilities);

  const written = request.method === "ListTasks" ? withReadableTasks(given, capabilities) : given;
  const isUnchanged = id === request.id && written === given;
  assertNoCredential(isUnchanged ? value : { result: written }, capabilities);
  const result = resultSchema(schemas, request).safeParse(written);
  if (!result.success) {
    const isOld = isObject(written) && typeof written.kind === "string";
    throw new InvalidReply(isOld ? IS_OLD : firstIssue(result.error, ["result"]));
  }
  checkResult(result.data, request, capabilities);
  return isUnchanged ? { bytes, result: result.data, written } : ownReply(request.id, result.data, written);
}
