import type { Binding } from "../binding.ts";
import { decodeJsonRpc } from "./decode.ts";

/** A2A 1.0 over JSON-RPC, which needs no translation. The routes that are not A2A answer through it too. */
export const JSON_RPC: Binding = {
  decode: decodeJsonRpc,
  encode: ({ bytes }) => bytes,
  // Python's client shows only the HTTP status of any other answer.
  errorStatus: () => 200,
  refusalBody: (refusal, requestId) => refusal.envelope(requestId),
  contentType: "application/json",
  extensionsHeader: "a2a-extensions",
};
