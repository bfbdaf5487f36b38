import * as z from "zod";
import { optionalId } from "./objects.ts";
import { protoObject } from "./proto.ts";
import { RpcError } from "./rpc.ts";

/** These values become HTTP headers of a notification. */
const headerValue = z
  .string()
  .max(8192)
  .regex(/^(?:[!-~](?:[ -~]*[!-~])?)?$/, "must be printable ASCII, without surrounding spaces");

/** The members of A2A's TaskPushNotificationConfig, which says where a task's notifications go. */
export const pushConfigShape = {
  id: optionalId.optional(),
  taskId: optionalId.optional(),
  url: z.string().min(1).max(2048),
  token: headerValue.optional(),
  authentication: protoObject({
    scheme: z.string().regex(/^[\w!#$%&'*+.^`|~-]{1,64}$/, "must be an HTTP authentication scheme, such as Bearer"),
    credentials: headerValue.optional(),
  }).optional(),
};

export const pushConfig = protoObject(pushConfigShape);
export type PushConfig = z.output<typeof pushConfig>;

/** A config that the sidecar accepted, as it is stored. */
export interface Webhook {
  /** An empty id stands for the id of a task that does not exist yet. */
  config: Omit<PushConfig, "taskId"> & { id: string };
  /** The version of A2A whose notifications it expects. */
  protocol: "1.0" | "0.3";
  /** The hash of the API key's secret with which it was registered, if it was. */
  keyHash?: string;
  /** The fingerprint of the workload's key with which it was registered, if it was. */
  workloadKey?: string;
}

export function pushUnsupported(): RpcError {
  return new RpcError(
    "PUSH_NOTIFICATION_NOT_SUPPORTED",
    "Push notifications are not supported; stream or poll instead",
  );
}
