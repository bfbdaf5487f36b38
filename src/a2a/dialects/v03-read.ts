/**
 * Turns A2A 0.3 JSON into A2A 1.0 JSON. Only the members that 0.3 defines are carried over, and their values are left
 * for the 1.0 checks to judge. The official SDK keeps its own translation private, but this one agrees with it.
 */
import * as z from "zod";
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { protoList, protoObject, protoStruct } from "../proto.ts";
import { ROLE_NAMES, STATE_NAMES, WRAPPED_DATA } from "./v03-names.ts";

const unchecked = z.unknown().optional();

/** A name that 0.3 does not define is left as it is. */
function renamed(names: Readonly<Record<string, string>>): z.ZodOptional<z.ZodType<unknown>> {
  const original = new Map<unknown, string>(Object.entries(names).map(([current, old]) => [old, current]));
  return z.transform((given: unknown) => original.get(given) ?? given).optional();
}

const part = protoObject({
  kind: z.enum(["text", "file", "data"]).optional(),
  text: unchecked,
  file: protoObject({ bytes: unchecked, uri: unchecked, mimeType: unchecked, name: unchecked }).optional(),
  data: unchecked,
  metadata: protoStruct.optional(),
}).transform(({ kind, text, file, data, metadata }): JsonObject => {
  const asFile = { raw: file?.bytes, url: file?.uri, mediaType: file?.mimeType, filename: file?.name };
  if (metadata?.[WRAPPED_DATA] === true && isObject(data) && "value" in data) {
    const { [WRAPPED_DATA]: _, ...rest } = metadata;
    return { data: data.value, metadata: Object.keys(rest).length > 0 ? rest : undefined };
  }
  // Python's SDK lets `kind` be left out.
  return { ...(kind ? { text: { text }, file: asFile, data: { data } }[kind] : { text, ...asFile, data }), metadata };
});

const parts = protoList(part).optional();

const message = protoObject({
  messageId: unchecked,
  contextId: unchecked,
  taskId: unchecked,
  role: renamed(ROLE_NAMES),
  parts,
  referenceTaskIds: unchecked,
  extensions: unchecked,
  metadata: unchecked,
});

const status = protoObject({ state: renamed(STATE_NAMES), message: message.optional(), timestamp: unchecked });

const artifact = protoObject({
  artifactId: unchecked,
  name: unchecked,
  description: unchecked,
  parts,
  extensions: unchecked,
  metadata: unchecked,
});

export const v03Task = protoObject({
  id: unchecked,
  contextId: unchecked,
  status: status.optional(),
  artifacts: protoList(artifact).optional(),
  history: protoList(message).optional(),
  metadata: unchecked,
});

const update = { taskId: unchecked, contextId: unchecked, metadata: unchecked };

const PAYLOADS = new Map<unknown, z.ZodType<JsonObject>>([
  ["task", v03Task.transform((value) => ({ task: value }))],
  ["message", message.transform((value) => ({ message: value }))],
  ["status-update", protoObject({ ...update, status }).transform((value) => ({ statusUpdate: value }))],
  [
    "artifact-update",
    protoObject({ ...update, artifact, append: unchecked, lastChunk: unchecked }).transform((value) => ({
      artifactUpdate: value,
    })),
  ],
]);

function kindOf(result: JsonObject): unknown {
  if (result.kind != null) return result.kind;
  if ("role" in result) return "message";
  if ("artifact" in result) return "artifact-update";
  return "id" in result ? "task" : "status-update";
}

/** The schema that reads this result of a send, or this event of a stream. */
export function v03Payload(result: unknown): z.ZodType {
  const schema = isObject(result) ? PAYLOADS.get(kindOf(result)) : undefined;
  return schema ?? z.never("must be an A2A 0.3 task, message or update");
}

const pushConfig = protoObject({
  id: unchecked,
  url: unchecked,
  token: unchecked,
  authentication: protoObject({ schemes: protoList(z.string()).optional(), credentials: unchecked })
    .transform(({ schemes, credentials }) => ({ scheme: schemes?.[0], credentials }))
    .optional(),
});

const sendParams = protoObject({
  message,
  configuration: protoObject({
    acceptedOutputModes: unchecked,
    historyLength: unchecked,
    blocking: z.boolean().optional(),
    pushNotificationConfig: pushConfig.optional(),
  })
    .transform(({ blocking, pushNotificationConfig, ...rest }) => ({
      ...rest,
      // Both 0.3 SDKs wait for the task unless `blocking` is false.
      returnImmediately: blocking === false || undefined,
      taskPushNotificationConfig: pushNotificationConfig,
    }))
    .optional(),
  metadata: unchecked,
});

const taskParams = protoObject({ id: unchecked, historyLength: unchecked, metadata: unchecked });

/** In 0.3, a push configuration that was given no id has its task's. */
const setPushParams = protoObject({ taskId: unchecked, pushNotificationConfig: pushConfig }).transform(
  ({ taskId, pushNotificationConfig: config }) => ({ ...config, taskId, id: config.id || taskId }),
);
const onePushParams = protoObject({ id: unchecked, pushNotificationConfigId: unchecked }).transform(
  ({ id, pushNotificationConfigId }) => ({ taskId: id, id: pushNotificationConfigId || id }),
);

/** By the 1.0 name of each method, the schema that reads its 0.3 parameters. */
export const V03_PARAMS: Readonly<Record<string, z.ZodType>> = {
  SendMessage: sendParams,
  SendStreamingMessage: sendParams,
  GetTask: taskParams,
  CancelTask: taskParams,
  SubscribeToTask: taskParams,
  CreateTaskPushNotificationConfig: setPushParams,
  GetTaskPushNotificationConfig: onePushParams,
  DeleteTaskPushNotificationConfig: onePushParams,
  ListTaskPushNotificationConfigs: protoObject({ id: unchecked }).transform(({ id }) => ({ taskId: id })),
  GetExtendedAgentCard: protoObject({}),
};
