/** What A2A 0.3 calls things. Each table is keyed by the 1.0 name. */
import type { TaskState } from "../objects.ts";

/** 0.3 has no JSON-RPC method that lists tasks. */
export const METHOD_NAMES: Readonly<Record<string, string>> = {
  SendMessage: "message/send",
  SendStreamingMessage: "message/stream",
  GetTask: "tasks/get",
  CancelTask: "tasks/cancel",
  SubscribeToTask: "tasks/resubscribe",
  CreateTaskPushNotificationConfig: "tasks/pushNotificationConfig/set",
  GetTaskPushNotificationConfig: "tasks/pushNotificationConfig/get",
  ListTaskPushNotificationConfigs: "tasks/pushNotificationConfig/list",
  DeleteTaskPushNotificationConfig: "tasks/pushNotificationConfig/delete",
  GetExtendedAgentCard: "agent/getAuthenticatedExtendedCard",
};

export const ROLE_NAMES = { ROLE_USER: "user", ROLE_AGENT: "agent" } as const;

export const STATE_NAMES: Readonly<Record<TaskState, string>> = {
  TASK_STATE_UNSPECIFIED: "unknown",
  TASK_STATE_SUBMITTED: "submitted",
  TASK_STATE_WORKING: "working",
  TASK_STATE_COMPLETED: "completed",
  TASK_STATE_FAILED: "failed",
  TASK_STATE_CANCELED: "canceled",
  TASK_STATE_INPUT_REQUIRED: "input-required",
  TASK_STATE_REJECTED: "rejected",
  TASK_STATE_AUTH_REQUIRED: "auth-required",
};

export const V03_EXTENSIONS_HEADER = "x-a2a-extensions";

/**
 * A 0.3 data part must hold an object. The official SDKs send any other value as `{"value": …}`, and set this key in
 * the part's metadata.
 */
export const WRAPPED_DATA = "data_part_compat";
