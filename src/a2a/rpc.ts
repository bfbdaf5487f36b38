import type { Refusal } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import type { JsonFault } from "../lib/json/counter.ts";

export type RpcId = string | number | null;

/** The error codes of JSON-RPC 2.0 §5.1, and those that A2A adds (A2A §9.5). */
export const RPC_CODES = {
  PARSE_ERROR: -32700,
  INVALID_REQUEST: -32600,
  METHOD_NOT_FOUND: -32601,
  INVALID_PARAMS: -32602,
  INTERNAL_ERROR: -32603,
  TASK_NOT_FOUND: -32001,
  TASK_NOT_CANCELABLE: -32002,
  PUSH_NOTIFICATION_NOT_SUPPORTED: -32003,
  UNSUPPORTED_OPERATION: -32004,
  CONTENT_TYPE_NOT_SUPPORTED: -32005,
  INVALID_AGENT_RESPONSE: -32006,
  EXTENDED_AGENT_CARD_NOT_CONFIGURED: -32007,
  EXTENSION_SUPPORT_REQUIRED: -32008,
  VERSION_NOT_SUPPORTED: -32009,
} as const;

export type RpcReason = keyof typeof RPC_CODES;

/** Whether a server that answers with this code has turned the request down. Any other error may come after it has acted. */
export function isRejection(code: number | undefined): boolean {
  if (code === RPC_CODES.INTERNAL_ERROR || code === RPC_CODES.INVALID_AGENT_RESPONSE) return false;
  return Object.values(RPC_CODES).some((known) => known === code);
}

/** The `error` member of a response. Each item of `data` has an `@type` (A2A §9.5). */
export interface RpcErrorObject {
  code: number;
  message: string;
  data?: JsonObject[];
}
const ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo";
const A2A_DOMAIN = "a2a-protocol.org";

export function errorInfo(reason: RpcReason): JsonObject {
  return { "@type": ERROR_INFO, reason, domain: A2A_DOMAIN };
}

/** An A2A protocol error that the sidecar answers itself. The message never quotes the request. */
export class RpcError extends Error {
  constructor(
    readonly reason: RpcReason,
    message: string,
  ) {
    super(message);
  }

  static fromJsonFault({ kind, message }: JsonFault): RpcError {
    return new RpcError(kind === "syntax" || kind === "encoding" ? "PARSE_ERROR" : "INVALID_REQUEST", message);
  }

  get object(): RpcErrorObject {
    const code = RPC_CODES[this.reason];
    return { code, message: this.message, data: code > -32100 ? [errorInfo(this.reason)] : undefined };
  }

  body(id: RpcId): string {
    return JSON.stringify({ jsonrpc: "2.0", id, error: this.object });
  }
}

/** Another caller's task gets the same answer as one that never existed, so that task ids cannot be probed. */
export function taskNotFound(): RpcError {
  return new RpcError("TASK_NOT_FOUND", "Task not found");
}

/** A refusal for where the error envelope cannot be used, such as a stream whose HTTP status has already been sent. */
export function refusalAsRpcError(refusal: Refusal, requestId: string): RpcErrorObject {
  const invalid = refusal.code === "ERR_INVALID_AGENT_RESPONSE";
  const info = {
    "@type": ERROR_INFO,
    reason: invalid ? "INVALID_AGENT_RESPONSE" : refusal.code,
    domain: invalid ? A2A_DOMAIN : "aac-sidecar",
    metadata: {
      code: refusal.code,
      detail: refusal.detail ?? undefined,
      requestId,
      taskId: refusal.taskId,
      ...refusal.budget,
    },
  };
  const code = invalid ? RPC_CODES.INVALID_AGENT_RESPONSE : RPC_CODES.INTERNAL_ERROR;
  return { code, message: refusal.message, data: [info] };
}

/** The id for the response: the request's own if every JSON parser reads it the same way, and otherwise null. */
export function rpcIdOf(request: unknown): RpcId {
  const id = isObject(request) ? request.id : null;
  return (typeof id === "string" && id.isWellFormed()) || Number.isSafeInteger(id) ? (id as string | number) : null;
}

export function taskBusy(): RpcError {
  return new RpcError(
    "UNSUPPORTED_OPERATION",
    "Another message to this task is in progress; wait for it, then read the task",
  );
}

export function taskFinished(): RpcError {
  return new RpcError("UNSUPPORTED_OPERATION", "The task has finished; start a new one");
}
