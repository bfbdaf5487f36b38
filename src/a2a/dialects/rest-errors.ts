/** HTTP+JSON reports an error as a `google.rpc.Status` under an HTTP error status (A2A 1.0 §5.4 and §11.6). */
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { errorInfo, RPC_CODES, type RpcErrorObject, type RpcReason } from "../rpc.ts";

type Statuses = readonly [http: number, grpc: string];

const INVALID: Statuses = [400, "INVALID_ARGUMENT"];
const PRECONDITION: Statuses = [400, "FAILED_PRECONDITION"];

/** A2A 1.0.1 replaced 409, 415 and 502 by 400 and 500, but the official TCK expects them. Clients go by the reason. */
const STATUSES: Record<RpcReason, Statuses> = {
  PARSE_ERROR: INVALID,
  INVALID_REQUEST: INVALID,
  METHOD_NOT_FOUND: [404, "NOT_FOUND"],
  INVALID_PARAMS: INVALID,
  INTERNAL_ERROR: [500, "INTERNAL"],
  TASK_NOT_FOUND: [404, "NOT_FOUND"],
  TASK_NOT_CANCELABLE: [409, "FAILED_PRECONDITION"],
  PUSH_NOTIFICATION_NOT_SUPPORTED: PRECONDITION,
  UNSUPPORTED_OPERATION: PRECONDITION,
  CONTENT_TYPE_NOT_SUPPORTED: [415, "INVALID_ARGUMENT"],
  INVALID_AGENT_RESPONSE: [502, "INTERNAL"],
  EXTENDED_AGENT_CARD_NOT_CONFIGURED: PRECONDITION,
  EXTENSION_SUPPORT_REQUIRED: PRECONDITION,
  VERSION_NOT_SUPPORTED: PRECONDITION,
};

const REASONS = new Map(Object.entries(RPC_CODES).map(([reason, code]) => [code as number, reason as RpcReason]));
const CODES = new Map<unknown, number>(Object.entries(RPC_CODES));

const GRPC_STATUSES: Record<number, string> = {
  401: "UNAUTHENTICATED",
  403: "PERMISSION_DENIED",
  404: "NOT_FOUND",
  408: "DEADLINE_EXCEEDED",
  409: "ABORTED",
  429: "RESOURCE_EXHAUSTED",
  503: "UNAVAILABLE",
  504: "DEADLINE_EXCEEDED",
};

export function restStatus(errorCode: number): number {
  return STATUSES[REASONS.get(errorCode) ?? "INTERNAL_ERROR"][0];
}

function reasonsIn(details: unknown): unknown[] {
  return Array.isArray(details) ? details.filter(isObject).flatMap(({ reason }) => reason ?? []) : [];
}

/** The body for a JSON-RPC error. An A2A reason is required here, though it is optional in JSON-RPC. */
export function restError({ code, message, data = [] }: RpcErrorObject): JsonObject {
  const reason = REASONS.get(code) ?? "INTERNAL_ERROR";
  const [http, status] = STATUSES[reason];
  const details = reasonsIn(data).includes(reason) ? data : [...data, errorInfo(reason)];
  return { error: { code: http, status, message, details } };
}

/** The body for a refusal, which has an HTTP status of its own. */
export function restRefusal(http: number, { message, data }: RpcErrorObject): JsonObject {
  const status = GRPC_STATUSES[http] ?? (http < 500 ? "INVALID_ARGUMENT" : "INTERNAL");
  return { error: { code: http, status, message, details: data } };
}

/**
 * The JSON-RPC error for a body's `error` member, if that is a `google.rpc.Status`. A 404 without a reason gives
 * undefined: it may mean a wrong path, and must not pass for a task that is gone.
 */
export function rpcErrorOf(error: unknown): JsonObject | undefined {
  if (!isObject(error)) return undefined;
  const http = Number(error.code);
  const named = reasonsIn(error.details)
    .map((reason) => CODES.get(reason))
    .find(Boolean);
  if (!named && !(http >= 400 && http !== 404)) return undefined;
  const unnamed = http === 400 ? RPC_CODES.INVALID_PARAMS : RPC_CODES.INTERNAL_ERROR;
  return { code: named ?? unnamed, message: error.message, data: error.details };
}
