/** Turns checked A2A 1.0 objects into A2A 0.3 JSON. Nothing that was not checked is carried over. */
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { type Artifact, isTerminal, type Message, type Part, type Task, type TaskStatus } from "../objects.ts";
import type { Reply } from "../reply.ts";
import { type A2aRequest, isSend, taskIdOf } from "../request.ts";
import { ROLE_NAMES, STATE_NAMES, WRAPPED_DATA } from "./v03-names.ts";

function v03Part({ text, raw, url, data, mediaType, filename, metadata }: Part): JsonObject {
  if (raw !== undefined || url !== undefined) {
    // ProtoJSON also allows the URL-safe alphabet and no padding, which 0.3 does not.
    const bytes = raw && Buffer.from(raw, "base64").toString("base64");
    const file = { bytes, uri: url, mimeType: mediaType || undefined, name: filename || undefined };
    return { kind: "file", file, metadata };
  }
  if (data === undefined) return { kind: "text", text: text ?? "", metadata };
  // With the sender's own mark on an object, the reader would unwrap a value that was not checked as the part's data.
  if (isObject(data)) return { kind: "data", data, metadata: metadata && { ...metadata, [WRAPPED_DATA]: undefined } };
  return { kind: "data", data: { value: data }, metadata: { ...metadata, [WRAPPED_DATA]: true } };
}

function v03Message(message: Message): JsonObject {
  return {
    kind: "message",
    ...message,
    // In 1.0 an empty id means none, but a 0.3 server may look it up.
    contextId: message.contextId || undefined,
    taskId: message.taskId || undefined,
    referenceTaskIds: message.referenceTaskIds?.filter(Boolean),
    role: message.role === "ROLE_USER" ? ROLE_NAMES.ROLE_USER : ROLE_NAMES.ROLE_AGENT,
    parts: message.parts.map(v03Part),
  };
}

function v03Status({ state, message, timestamp }: TaskStatus): JsonObject {
  return { state: STATE_NAMES[state], message: message && v03Message(message), timestamp };
}

function v03Artifact(artifact: Artifact): JsonObject {
  return { ...artifact, parts: artifact.parts.map(v03Part) };
}

/** 0.3 requires a `contextId` on a task and on each update. */
export function v03TaskOf({ id, contextId = "", status, artifacts, history, metadata }: Task): JsonObject {
  return {
    kind: "task",
    id,
    contextId,
    status: v03Status(status),
    artifacts: artifacts?.map(v03Artifact),
    history: history?.map(v03Message),
    metadata,
  };
}

function v03PushConfig({ taskId, id, url, token, authentication: given }: JsonObject): JsonObject {
  const authentication = isObject(given) ? { schemes: [given.scheme], credentials: given.credentials } : undefined;
  return { taskId, pushNotificationConfig: { id, url, token, authentication } };
}

/** The `result` of a successful reply to `method`, which is given by its 1.0 name. */
export function v03Result(method: string, { result, written }: Reply): unknown {
  const { task, message, statusUpdate, artifactUpdate } = result;
  if (task) return v03TaskOf(task);
  if (message) return v03Message(message);
  if (statusUpdate) {
    const { state } = statusUpdate.status;
    // A 0.3 client stops reading at the update that is marked as final.
    const final = isTerminal(state) || state === "TASK_STATE_INPUT_REQUIRED";
    return { kind: "status-update", contextId: "", ...statusUpdate, status: v03Status(statusUpdate.status), final };
  }
  if (artifactUpdate) {
    const artifact = v03Artifact(artifactUpdate.artifact);
    return { kind: "artifact-update", contextId: "", ...artifactUpdate, artifact };
  }
  if (!isObject(written) || method === "DeleteTaskPushNotificationConfig") return null;
  if (method !== "ListTaskPushNotificationConfigs") return v03PushConfig(written);
  return Array.isArray(written.configs) ? written.configs.filter(isObject).map(v03PushConfig) : [];
}

/** The `params` of a send or of a request about one task. Other requests are not sent in 0.3. */
export function v03Params(request: A2aRequest): JsonObject | undefined {
  if (isSend(request)) {
    const { message, metadata, configuration = {} } = request.params;
    const { acceptedOutputModes, historyLength, returnImmediately } = configuration;
    return {
      message: v03Message(message),
      configuration: { acceptedOutputModes, historyLength, blocking: !returnImmediately },
      metadata,
    };
  }
  if (request.method !== "GetTask" && request.method !== "CancelTask" && request.method !== "SubscribeToTask")
    return undefined;
  const { historyLength, metadata } = request.params;
  return { id: taskIdOf(request), historyLength: request.method === "GetTask" ? historyLength : undefined, metadata };
}
