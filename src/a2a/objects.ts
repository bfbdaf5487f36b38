import * as z from "zod";
import { hasOnlyBase64Characters } from "../lib/base64.ts";
import { protoEnum, protoList, protoObject, protoStruct } from "./proto.ts";

export const TASK_STATES = [
  "TASK_STATE_UNSPECIFIED",
  "TASK_STATE_SUBMITTED",
  "TASK_STATE_WORKING",
  "TASK_STATE_COMPLETED",
  "TASK_STATE_FAILED",
  "TASK_STATE_CANCELED",
  "TASK_STATE_INPUT_REQUIRED",
  "TASK_STATE_REJECTED",
  "TASK_STATE_AUTH_REQUIRED",
] as const;
export type TaskState = (typeof TASK_STATES)[number];

const ACTIVE: readonly TaskState[] = ["TASK_STATE_SUBMITTED", "TASK_STATE_WORKING"];
export const OPEN_STATES: readonly TaskState[] = [...ACTIVE, "TASK_STATE_INPUT_REQUIRED", "TASK_STATE_AUTH_REQUIRED"];

export function isActive(state: TaskState): boolean {
  return ACTIVE.includes(state);
}

export function isOpen(state: TaskState): boolean {
  return OPEN_STATES.includes(state);
}

export function isTerminal(state: TaskState): boolean {
  return state !== "TASK_STATE_UNSPECIFIED" && !isOpen(state);
}

const MAX_ID_LENGTH = 1024;

/** Some agents trim an id or cut it at a NUL, and would then find another caller's. */
function isPlainId(text: string): boolean {
  return text.length <= MAX_ID_LENGTH && !/^\s|\s$|[\p{Cc}\p{Cs}]/u.test(text);
}

/** The empty string means absent. */
export const optionalId = z
  .string()
  .refine(isPlainId, `must be at most ${MAX_ID_LENGTH} characters, without control characters or surrounding spaces`);
export const requiredId = optionalId.refine((text) => text !== "", "must not be empty");

/** ProtoJSON reads `"data": null` as a value. Beside other content it can only mean that `data` is not set. */
export function withoutUnsetData<Value extends { data?: unknown }>(value: Value): Value {
  if (value.data === null && contentCount(value) > 1) delete value.data;
  return value;
}

export function contentCount(value: object): number {
  return +("text" in value) + +("raw" in value) + +("url" in value) + +("data" in value);
}

export const partMembers = {
  text: z.string().optional(),
  raw: z.string().refine(hasOnlyBase64Characters, "must be base64").optional(),
  url: z.string().optional(),
  data: z.unknown().optional(),
  mediaType: z.string().optional(),
  filename: z.string().optional(),
  metadata: protoStruct.optional(),
};

/** An agent that speaks both versions could find a link in 0.3's `file`, where the check of links does not look. */
export const part = protoObject({ ...partMembers, file: z.never("belongs to A2A 0.3; use raw or url").optional() })
  .transform(withoutUnsetData)
  .refine((value) => contentCount(value) === 1, "needs exactly one of text, raw, url and data");

export const parts = protoList(part).refine((list) => list.length > 0, "needs at least one part");

export const role = protoEnum(["ROLE_UNSPECIFIED", "ROLE_USER", "ROLE_AGENT"]);

export const messageMembers = {
  messageId: requiredId,
  contextId: optionalId.optional(),
  taskId: optionalId.optional(),
  role: role.refine((name): boolean => name !== "ROLE_UNSPECIFIED", "must be ROLE_USER or ROLE_AGENT"),
  parts,
  referenceTaskIds: protoList(optionalId)
    .refine((ids) => ids.length <= 100, "may name at most 100 tasks")
    .optional(),
  extensions: protoList(z.string()).optional(),
  metadata: protoStruct.optional(),
};
export const message = protoObject(messageMembers);

export const taskState = protoEnum(TASK_STATES);

const status = protoObject({
  state: taskState.refine((state): boolean => state !== "TASK_STATE_UNSPECIFIED", "must be set"),
  message: message.optional(),
  timestamp: z.string().optional(),
});

export const artifactMembers = {
  artifactId: z.string().min(1),
  name: z.string().optional(),
  description: z.string().optional(),
  parts,
  extensions: protoList(z.string()).optional(),
  metadata: protoStruct.optional(),
};
const artifact = protoObject(artifactMembers);

export const taskMembers = {
  id: requiredId,
  contextId: optionalId.optional(),
  status,
  artifacts: protoList(artifact).optional(),
  history: protoList(message).optional(),
  metadata: protoStruct.optional(),
};
export const task = protoObject(taskMembers);

export const updateMembers = { taskId: requiredId, contextId: optionalId.optional(), metadata: protoStruct.optional() };
export const statusUpdate = protoObject({ ...updateMembers, status });
export const artifactUpdate = protoObject({
  ...updateMembers,
  artifact,
  append: z.boolean().optional(),
  lastChunk: z.boolean().optional(),
});

export type Part = z.output<typeof part>;
export type Message = z.output<typeof message>;
export type TaskStatus = z.output<typeof status>;
export type Artifact = z.output<typeof artifact>;
export type Task = z.output<typeof task>;
export type StatusUpdate = z.output<typeof statusUpdate>;
export type ArtifactUpdate = z.output<typeof artifactUpdate>;

/** Why the unary profile does not take a part, if it does not. */
export function unaryPartProblem(value: Part): string | undefined {
  if ("raw" in value || "url" in value) return "only text and data parts are supported";
  const isJson = !("data" in value) || !value.mediaType || value.mediaType === "application/json";
  return isJson ? undefined : "a data part's mediaType must be application/json";
}
