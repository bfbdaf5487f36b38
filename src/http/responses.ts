import { type ErrorCode, newRequestId, type Refusal } from "../lib/errors.ts";
import { bearerChallenge } from "./authorization.ts";

/** RFC 9110 §11.6.1 and RFC 6750 §3. */
const CHALLENGES: Partial<Record<ErrorCode, string>> = {
  ERR_ACCESS_TOKEN_INVALID: bearerChallenge({ error: "invalid_token" }),
  ERR_API_KEY_INVALID: bearerChallenge({ error: "invalid_token" }),
  ERR_MISSING_AAC_MACAROON: "AAC-Macaroon",
  ERR_MISSING_DPOP_PROOF: "AAC-Macaroon",
};

export function jsonResponse(
  body: Uint8Array | string | ReadableStream<Uint8Array>,
  status = 200,
  headers?: Record<string, string>,
): Response {
  return new Response(body, { status, headers: { "content-type": "application/json", ...headers } });
}

export function refusalHeaders(refusal: Refusal): Record<string, string> {
  const headers: Record<string, string> = {};
  if (refusal.retryAfterSeconds !== undefined) headers["retry-after"] = String(refusal.retryAfterSeconds);
  const challenge = refusal.challenge ?? CHALLENGES[refusal.code];
  if (challenge) headers["www-authenticate"] = challenge;
  return headers;
}

export function refusalResponse(refusal: Refusal, requestId: string = newRequestId()): Response {
  return jsonResponse(refusal.envelope(requestId), refusal.status, refusalHeaders(refusal));
}
