import { newRequestId, type Refusal } from "../lib/errors.ts";

export function jsonResponse(
  body: Uint8Array | string | ReadableStream<Uint8Array>,
  status = 200,
  headers?: Record<string, string>,
): Response {
  return new Response(body, { status, headers: { "content-type": "application/json", ...headers } });
}

export function refusalResponse(refusal: Refusal, requestId: string = newRequestId()): Response {
  const headers: Record<string, string> = {};
  if (refusal.retryAfterSeconds !== undefined) headers["retry-after"] = String(refusal.retryAfterSeconds);
  if (/^ERR_(MISSING_|API_KEY_INVALID)/.test(refusal.code)) headers["www-authenticate"] = "AAC-Macaroon, Bearer";
  return jsonResponse(refusal.envelope(requestId), refusal.status, headers);
}
