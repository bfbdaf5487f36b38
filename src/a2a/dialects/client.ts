/** The sidecar as a client, of its agent or of an external one: an operation goes out, and 1.0 JSON-RPC comes back. */
import { type AdmittedJson, admitJson, isObject, type JsonObject } from "../../lib/json/admit.ts";
import type { JsonLimits } from "../../lib/json/counter.ts";
import { parseExact } from "../../lib/json/exact.ts";
import { firstIssue, jsonBytes } from "../../lib/json/text.ts";
import type { A2aOperation } from "../operation.ts";
import type { Protocol } from "../protocol.ts";
import { pushUnsupported } from "../push-config.ts";
import { InvalidReply } from "../reply.ts";
import { type A2aRequest, isPush, isSend, isStreaming } from "../request.ts";
import { RpcError } from "../rpc.ts";
import { rpcErrorOf } from "./rest-errors.ts";
import { restRequest } from "./rest-routes.ts";
import { METHOD_NAMES, V03_EXTENSIONS_HEADER } from "./v03-names.ts";
import { v03Payload, v03Task } from "./v03-read.ts";
import { v03Params } from "./v03-write.ts";

/** One interface of an agent, as its card lists it. */
export interface Endpoint {
  url: string;
  protocol: Protocol;
  /** A client must repeat the `tenant` that the interface declares (A2A 1.0 §8.3.2). */
  tenant?: string;
}

export interface EncodedRequest {
  url: string;
  headers: Record<string, string>;
  /** Without a body, the request is a GET. */
  body: Uint8Array | undefined;
}

function withTenant(bytes: Uint8Array, tenant: string): Uint8Array {
  const request = parseExact(Buffer.from(bytes).toString()) as { params?: object };
  return jsonBytes({ ...request, params: { ...request.params, tenant } });
}

function v03Request(request: A2aRequest): JsonObject {
  const params = v03Params(request);
  if (!params) throw new RpcError("UNSUPPORTED_OPERATION", `The agent speaks A2A 0.3, so it gets no ${request.method}`);
  return { jsonrpc: "2.0", id: request.id, method: METHOD_NAMES[request.method], params };
}

/**
 * The HTTP request for an operation. A translation is written from the checked request and never from its bytes, so
 * it holds no id that was not checked. Throws `RpcError` if the protocol cannot express the operation.
 */
export function encodeRequest(
  { request, bytes, extensions }: A2aOperation,
  { url, protocol, tenant }: Endpoint,
): EncodedRequest {
  const headers: Record<string, string> = {
    "a2a-version": protocol === "0.3" ? "0.3" : "1.0",
    accept: isStreaming(request) ? "text/event-stream" : "application/json",
    "content-type": "application/json",
  };
  if (extensions) headers[protocol === "0.3" ? V03_EXTENSIONS_HEADER : "a2a-extensions"] = extensions;
  if (protocol === "1.0") return { url, headers, body: tenant ? withTenant(bytes, tenant) : bytes };
  if (isPush(request)) throw pushUnsupported();
  if (protocol === "0.3") return { url, headers, body: jsonBytes(v03Request(request)) };
  const rest = restRequest(request, url, tenant);
  if (!rest.body) delete headers["content-type"];
  return { url: rest.url, headers, body: rest.body && jsonBytes(rest.body) };
}

function fromV03(response: unknown, request: A2aRequest): unknown {
  if (!isObject(response) || response.result == null) return response;
  const schema = isSend(request) || isStreaming(request) ? v03Payload(response.result) : v03Task;
  const result = schema.safeParse(response.result);
  if (!result.success) throw new InvalidReply(firstIssue(result.error, ["result"]));
  return { jsonrpc: response.jsonrpc, id: response.id, result: result.data, error: response.error ?? undefined };
}

function fromRest(body: unknown, { id }: A2aRequest): unknown {
  const error = isObject(body) ? rpcErrorOf(body.error) : undefined;
  return error ? { jsonrpc: "2.0", id, error } : { jsonrpc: "2.0", id, result: body };
}

/** A reply or an event as 1.0 JSON-RPC, which `checkReply` has yet to judge. Throws `InvalidReply` or `JsonFault`. */
export function decodeReply(
  json: AdmittedJson,
  request: A2aRequest,
  protocol: Protocol,
  limits: JsonLimits,
): AdmittedJson {
  if (protocol === "1.0") return json;
  const response = protocol === "0.3" ? fromV03(json.value, request) : fromRest(json.value, request);
  return admitJson(jsonBytes(response), limits);
}
