import type { BodyRules } from "../../a2a/answer.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { checkRequest, negotiationOf } from "../../a2a/request.ts";
import { RpcError, rpcIdOf } from "../../a2a/rpc.ts";
import { type BodyPolicy, readBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { type AdmittedJson, isPlainJson, readJson } from "../../lib/json/admit.ts";
import { JsonFault } from "../../lib/json/counter.ts";
import { isFromSidecar } from "../binding.ts";

export const A2A_MEDIA_TYPE = "application/a2a+json";

export function a2aBodyPolicy({ limits }: BodyRules): BodyPolicy {
  return { maxBytes: limits.maxBytes, limit: "a2a.max_request_body_bytes", mediaTypeCode: "ERR_INVALID_REQUEST" };
}

/** Reads the JSON body of an A2A request in any dialect, within the limits. */
export async function readA2aBody(call: HttpCall, rules: BodyRules): Promise<AdmittedJson> {
  const { vendorContract } = rules.capabilities;
  const otherMediaType = vendorContract ? undefined : A2A_MEDIA_TYPE;
  if (!vendorContract && !isPlainJson(call.request.headers, otherMediaType) && !isFromSidecar(call))
    throw new RpcError("CONTENT_TYPE_NOT_SUPPORTED", "The body must be application/json, uncompressed");
  try {
    const policy = { ...a2aBodyPolicy(rules), otherMediaType };
    const json = await readBody(call, policy, (request) => readJson(request, rules.limits, call.reserveMemory));
    call.bodyBytes = json.bytes.length;
    call.rpcId = rpcIdOf(json.value);
    return json;
  } catch (error) {
    if (!(error instanceof JsonFault)) throw error;
    call.rpcId = rpcIdOf(error.value);
    throw RpcError.fromJsonFault(error);
  }
}

/** Reads a 1.0 JSON-RPC request, and checks it against A2A and the profile. */
export async function decodeJsonRpc(call: HttpCall, rules: BodyRules): Promise<A2aOperation> {
  const json = await readA2aBody(call, rules);
  const negotiation = negotiationOf(call.request, rules.capabilities);
  const request = checkRequest(json.value, rules.capabilities, negotiation);
  return { kind: "a2a", request, bytes: json.bytes, extensions: negotiation.extensions };
}
