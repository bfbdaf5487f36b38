import type { BodyRules } from "../../a2a/answer.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { checkRequest, negotiationOf } from "../../a2a/request.ts";
import { RpcError, rpcIdOf } from "../../a2a/rpc.ts";
import { type BodyPolicy, readBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { type AdmittedJson, readJson } from "../../lib/json/admit.ts";
import { JsonFault } from "../../lib/json/counter.ts";

export function a2aBodyPolicy({ limits }: BodyRules): BodyPolicy {
  return { maxBytes: limits.maxBytes, limit: "a2a.max_request_body_bytes", mediaTypeCode: "ERR_INVALID_REQUEST" };
}

/** Reads a JSON-RPC request within the limits, and checks it against A2A and the profile. */
export async function decodeJsonRpc(call: HttpCall, rules: BodyRules): Promise<A2aOperation> {
  let json: AdmittedJson;
  try {
    json = await readBody(call, a2aBodyPolicy(rules), (request) => readJson(request, rules.limits));
  } catch (error) {
    if (!(error instanceof JsonFault)) throw error;
    call.rpcId = rpcIdOf(error.value);
    throw RpcError.fromJsonFault(error);
  }
  call.bodyBytes = json.bytes.length;
  call.rpcId = rpcIdOf(json.value);
  const negotiation = negotiationOf(call.request, rules.capabilities);
  const request = checkRequest(json.value, rules.capabilities, negotiation);
  return { kind: "a2a", request, bytes: json.bytes, extensions: negotiation.extensions };
}
