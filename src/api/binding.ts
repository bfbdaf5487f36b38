import type { BodyRules } from "../a2a/answer.ts";
import type { A2aOperation } from "../a2a/operation.ts";
import type { Protocol } from "../a2a/protocol.ts";
import type { Reply } from "../a2a/reply.ts";
import { checkRequest, type Negotiation } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import { authorizationToken } from "../http/authorization.ts";
import type { HttpCall } from "../http/call.ts";
import { sha256 } from "../identity/keys.ts";
import type { Refusal } from "../lib/errors.ts";
import { admitJson, type JsonObject } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { jsonBytes } from "../lib/json/text.ts";

/**
 * The dialect of A2A that one call's caller speaks. The pipelines know only 1.0 JSON-RPC, so a binding translates the
 * request on its way in and the answer on its way out, and makes no other decision.
 */
export interface Binding {
  /** Reads the request within the limits, and checks it against A2A and the profile. */
  decode(call: HttpCall, rules: BodyRules): Promise<A2aOperation>;
  /** A reply, or one event of a stream, as the caller reads it. */
  encode(reply: Reply): Uint8Array;
  /** The HTTP status of a reply that is an A2A error. */
  errorStatus(errorCode: number): number;
  /** The body of a refusal. */
  refusalBody(refusal: Refusal, requestId: string): Uint8Array | string;
  contentType: string;
  extensionsHeader: string;
}

/** Whether the caller is another sidecar. It reads our error envelopes, and any other client reads A2A's errors. */
export function isFromSidecar({ request }: HttpCall): boolean {
  return authorizationToken(request.headers, "AAC-Macaroon") !== undefined;
}

/**
 * Checks a request that was translated to 1.0 JSON-RPC exactly as if it had arrived so. Its bytes are then written
 * from what was checked, so a member that the checks do not know never reaches the agent.
 */
export function translatedOperation(
  translated: JsonObject,
  sentBody: Uint8Array,
  protocol: Protocol,
  { capabilities, limits }: BodyRules,
  negotiation: Negotiation,
): A2aOperation {
  try {
    const request = checkRequest(admitJson(jsonBytes(translated), limits).value, capabilities, negotiation);
    const bytes = jsonBytes({ jsonrpc: "2.0", ...request });
    const sentBodyHash = sha256(sentBody, "base64url");
    return { kind: "a2a", request, bytes, extensions: negotiation.extensions, protocol, sentBodyHash };
  } catch (error) {
    throw error instanceof JsonFault ? RpcError.fromJsonFault(error) : error;
  }
}
