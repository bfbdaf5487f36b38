import * as z from "zod";
import { firstIssue } from "../lib/json/text.ts";
import type { Capabilities } from "./capabilities.ts";
import { findCredential } from "./credential-scan.ts";
import { message, optionalId, requiredId, taskState, unaryPartProblem } from "./objects.ts";
import { protoCount, protoList, protoObject, protoStruct } from "./proto.ts";
import { type PushConfig, pushConfig, pushConfigShape, pushUnsupported } from "./push-config.ts";
import { RpcError, rpcIdOf } from "./rpc.ts";

const envelope = protoObject({
  jsonrpc: z.literal("2.0"),
  id: z.unknown().optional(),
  method: z.string(),
  params: z.unknown().optional(),
});

/** A2A §8.3.2: `tenant` must be left out, as our card declares none. Some agents partition their tasks by it. */
const tenant = z.literal("", "must be left out, as this agent's card declares none").optional();
const historyLength = protoCount.optional();

const sendParams = protoObject({
  tenant,
  message,
  configuration: protoObject({
    acceptedOutputModes: protoList(z.string()).optional(),
    historyLength,
    returnImmediately: z.boolean().optional(),
    // `inlinePushConfig` reads these two, once it is known that push is on. The second is the name in A2A 0.3.
    taskPushNotificationConfig: z.unknown().optional(),
    pushNotificationConfig: z.unknown().optional(),
  }).optional(),
  metadata: protoStruct.optional(),
});

const taskParams = protoObject({ tenant, id: requiredId, historyLength, metadata: protoStruct.optional() });

const listParams = protoObject({
  tenant,
  contextId: optionalId.optional(),
  status: taskState.optional(),
  statusTimestampAfter: z.iso.datetime({ offset: true }).optional(),
  pageSize: protoCount.refine((size) => size >= 1 && size <= 100, "must be from 1 to 100").optional(),
  pageToken: z.string().max(4096).optional(),
  historyLength,
  includeArtifacts: z.boolean().optional(),
});

const createPushParams = protoObject({ ...pushConfigShape, tenant, taskId: requiredId });
const onePushParams = protoObject({ tenant, taskId: requiredId, id: requiredId });
const listPushParams = protoObject({
  tenant,
  taskId: requiredId,
  pageSize: protoCount.optional(),
  pageToken: z.string().max(4096).optional(),
});

interface Of<Method extends string, Params> {
  id: string | number;
  method: Method;
  params: Params;
}

export type SendRequest = Of<"SendMessage" | "SendStreamingMessage", z.output<typeof sendParams>>;
export type TaskRequest = Of<"GetTask" | "CancelTask" | "SubscribeToTask", z.output<typeof taskParams>>;
export type ListRequest = Of<"ListTasks", z.output<typeof listParams>>;

/**
 * A request about the webhooks of a task. Create and Get answer with a config, List with `{configs, nextPageToken}`
 * and Delete with `{}`.
 */
export type PushRequest =
  | Of<"CreateTaskPushNotificationConfig", z.output<typeof createPushParams>>
  | Of<"GetTaskPushNotificationConfig" | "DeleteTaskPushNotificationConfig", z.output<typeof onePushParams>>
  | Of<"ListTaskPushNotificationConfigs", z.output<typeof listPushParams>>;

/** A request that is valid A2A and inside the profile, with every name in camelCase. */
export type A2aRequest = SendRequest | TaskRequest | ListRequest | PushRequest;

const PARAMS = new Map<string, z.ZodType>([
  ["SendMessage", sendParams],
  ["SendStreamingMessage", sendParams],
  ["GetTask", taskParams],
  ["CancelTask", taskParams],
  ["SubscribeToTask", taskParams],
  ["ListTasks", listParams],
]);
const PUSH_PARAMS = new Map<string, z.ZodType>([
  ["CreateTaskPushNotificationConfig", createPushParams],
  ["GetTaskPushNotificationConfig", onePushParams],
  ["DeleteTaskPushNotificationConfig", onePushParams],
  ["ListTaskPushNotificationConfigs", listPushParams],
]);
const UPGRADE = "A2A 0.3 needs a2a.profile: full or hosted, and a request whose A2A-Version is absent or 0.3";
const UNARY_MODES = ["text/plain", "application/json"];

/** What the HTTP headers of a request say about its protocol. */
export interface Negotiation {
  version: string | null;
  extensions: string | null;
}

/** A2A §3.6.1 also allows the version as a query parameter. The vendor's contract accepts only the header. */
export function negotiationOf({ headers, url }: Request, capabilities: Capabilities): Negotiation {
  const fromQuery = (): string | null =>
    capabilities.vendorContract ? null : new URL(url).searchParams.get("A2A-Version");
  return { version: headers.get("a2a-version") ?? fromQuery(), extensions: headers.get("a2a-extensions") || null };
}

export function isSend(request: A2aRequest): request is SendRequest {
  return request.method === "SendMessage" || request.method === "SendStreamingMessage";
}

export function isPush(request: A2aRequest): request is PushRequest {
  return PUSH_PARAMS.has(request.method);
}

/** The webhook that a send registers for its task, if it does. Throws `RpcError` if it is not valid. */
export function inlinePushConfig(request: A2aRequest): PushConfig | undefined {
  const configuration = isSend(request) ? request.params.configuration : undefined;
  const given = configuration?.taskPushNotificationConfig ?? configuration?.pushNotificationConfig;
  if (given === undefined) return undefined;
  const { data, error } = pushConfig.safeParse(given);
  if (error)
    throw new RpcError("INVALID_PARAMS", firstIssue(error, ["params", "configuration", "taskPushNotificationConfig"]));
  return data;
}

export function isStreaming({ method }: A2aRequest): boolean {
  return method === "SendStreamingMessage" || method === "SubscribeToTask";
}

/** Whether the caller waits for the agent's work to finish: a blocking send, or a stream. */
export function isWait(request: A2aRequest): boolean {
  return isStreaming(request) || (isSend(request) && !request.params.configuration?.returnImmediately);
}

/** The task that a request is about, if it names one. */
export function taskIdOf(request: A2aRequest): string | undefined {
  if (isSend(request)) return request.params.message.taskId || undefined;
  if (isPush(request)) return request.params.taskId;
  return request.method === "ListTasks" ? undefined : request.params.id;
}

export type AboutTasks = TaskRequest | ListRequest;

function unsupported(reason: string): RpcError {
  return new RpcError("UNSUPPORTED_OPERATION", reason);
}

function checkSend({ message: sent, configuration = {} }: SendRequest["params"], capabilities: Capabilities): void {
  const namesWebhook = "taskPushNotificationConfig" in configuration || "pushNotificationConfig" in configuration;
  if (namesWebhook && !capabilities.push) throw pushUnsupported();
  if (!capabilities.vendorContract) return;
  if (sent.role !== "ROLE_USER") throw new RpcError("INVALID_PARAMS", "params.message.role: must be ROLE_USER");
  const problem =
    sent.parts.map(unaryPartProblem).find(Boolean) ??
    (sent.extensions?.length ? "extensions are not supported" : undefined) ??
    (configuration.returnImmediately ? "returnImmediately is not supported" : undefined) ??
    (configuration.acceptedOutputModes?.some((mode) => !UNARY_MODES.includes(mode))
      ? "acceptedOutputModes may hold only text/plain and application/json"
      : undefined);
  if (problem) throw unsupported(`In the unary profile, ${problem}`);
}

/** A2A §3.3.4: an operation is refused if the card does not declare its capability. */
function paramsSchema(method: string, capabilities: Capabilities): z.ZodType {
  const schema = PARAMS.get(method);
  if (schema && (capabilities.openTasks || method === "SendMessage")) return schema;
  if (schema) throw unsupported("The unary profile supports only SendMessage");
  const push = PUSH_PARAMS.get(method);
  if (push && capabilities.push) return push;
  if (push) throw pushUnsupported();
  if (method === "GetExtendedAgentCard") throw unsupported("There is no extended Agent Card");
  throw new RpcError(
    "METHOD_NOT_FOUND",
    /^(message|tasks|agent)\//.test(method) ? UPGRADE : "A2A 1.0 has no such method",
  );
}

/** Reads the JSON-RPC envelope, which is the same in A2A 0.3 and 1.0. Throws `RpcError`. */
export function readRpcEnvelope(value: unknown): { id: string | number; method: string; params: unknown } {
  if (Array.isArray(value)) throw new RpcError("INVALID_REQUEST", "Batches are not supported; send one request");
  const { data, error } = envelope.safeParse(value);
  if (error) throw new RpcError("INVALID_REQUEST", firstIssue(error));
  const id = rpcIdOf(value);
  if (id === null) throw new RpcError("INVALID_REQUEST", "id: must be a string, or an integer below 2^53");
  return { id, method: data.method, params: data.params ?? {} };
}

/** Checks admitted JSON against A2A 1.0 and the profile. Throws `RpcError`. */
export function checkRequest(
  value: unknown,
  capabilities: Capabilities,
  { version, extensions }: Negotiation,
): A2aRequest {
  const { id, method, params: given } = readRpcEnvelope(value);
  // A2A §3.6: only the major and minor version count.
  if (!/^1\.0(\.\d{1,9})?$/.test(version ?? "")) {
    throw new RpcError("VERSION_NOT_SUPPORTED", `Send exactly one A2A-Version: 1.0 header. ${UPGRADE}`);
  }
  const params = paramsSchema(method, capabilities).safeParse(given);
  if (!params.success) throw new RpcError("INVALID_PARAMS", firstIssue(params.error, ["params"]));
  const credential = findCredential(value, capabilities);
  if (credential) throw new RpcError("INVALID_PARAMS", `The request holds ${credential}; remove it`);
  if (extensions && capabilities.vendorContract)
    throw unsupported("In the unary profile, extensions are not supported");
  const request = { id, method, params: params.data } as A2aRequest;
  if (isSend(request)) checkSend(request.params, capabilities);
  return request;
}
