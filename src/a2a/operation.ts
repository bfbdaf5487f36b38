import type { Message } from "./objects.ts";
import type { Protocol } from "./protocol.ts";
import { type A2aRequest, type AboutTasks, isSend } from "./request.ts";

/** An A2A request, whichever binding it came by. */
export interface A2aOperation<Request extends A2aRequest = A2aRequest> {
  kind: "a2a";
  request: Request;
  /** The request in JSON-RPC 1.0. These bytes are forwarded as they are whenever nothing has to change. */
  bytes: Uint8Array;
  /** The value of `A2A-Extensions`. */
  extensions?: string | null;

  /** Set on a `GetTask` of the sidecar's own, whose reply may be of any size because only its outline is kept. */
  wantsOutline?: boolean;
  /** What the caller spoke, if that was not 1.0 JSON-RPC. */
  protocol?: Protocol;
  /** Set if `bytes` are a translation: the base64url SHA-256 of the body that the caller sent. */
  sentBodyHash?: string;
}

/** A delivery in the vendor's own protocol, whose payload is any JSON object. */
export interface NativeOperation {
  kind: "native";
  bytes: Uint8Array;
  taskRef: string | undefined;
}

/** What a caller asks for, decoded and valid. */
export type Operation = A2aOperation | NativeOperation;

/** The A2A message that an operation carries, if it does. */
export function sentMessage(operation: Operation): Message | undefined {
  return operation.kind === "a2a" && isSend(operation.request) ? operation.request.params.message : undefined;
}

/** Whether it gives an agent work to do, as opposed to asking about earlier work. */
export function isMessage(operation: Operation): boolean {
  return operation.kind === "native" || isSend(operation.request);
}

export function isRead(operation: Operation): boolean {
  return operation.kind === "a2a" && !isSend(operation.request) && operation.request.method !== "CancelTask";
}

/** A request of the sidecar's own about tasks. */
export function taskOperation(
  method: AboutTasks["method"],
  params: AboutTasks["params"],
  id: string | number = "aac-sidecar",
): A2aOperation {
  const request = { id, method, params } as AboutTasks;
  return { kind: "a2a", request, bytes: Buffer.from(JSON.stringify({ jsonrpc: "2.0", ...request })) };
}
