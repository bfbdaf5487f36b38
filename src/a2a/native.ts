import type { BodyPolicy } from "../http/body.ts";
import { Refusal } from "../lib/errors.ts";
import { JsonFault, type JsonLimits } from "../lib/json/counter.ts";

/** The vendor's bounds for every native body. */
export const NATIVE_LIMITS: JsonLimits = { maxBytes: 1_000_000, maxDepth: 512, maxNodes: 1_000_000, maxDigits: 256 };

export const NATIVE_BODY: BodyPolicy = {
  maxBytes: NATIVE_LIMITS.maxBytes,
  limit: "the limit of native delivery",
  mediaTypeCode: "ERR_UNSUPPORTED_MEDIA_TYPE",
};

/** How long a native request's body may take to arrive. */
export const BODY_DEADLINE_MS = 30_000;

/** It travels in a header, which would lose spaces at its ends. */
export const NATIVE_TASK_REF = /^(?! )[ -~]{1,256}(?<! )$/;
export const NATIVE_TASK_REF_RULE = "task_ref must be 1 to 256 printable ASCII characters, without surrounding spaces";

export function invalidNative(detail: string): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", detail, { status: 422 });
}

/** Turns a fault in a native body into its refusal, and leaves other errors as they are. */
export function nativeFault(error: unknown): unknown {
  if (!(error instanceof JsonFault)) return error;
  if (error.kind === "encoding") return new Refusal("ERR_INVALID_REQUEST_ENCODING");
  return invalidNative(error.kind === "depth" ? `the JSON nests deeper than ${NATIVE_LIMITS.maxDepth}` : error.message);
}

export const RECEIVE_PATH = "/v1/agent/receive";
