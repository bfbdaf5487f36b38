import type { BodyRules } from "../../a2a/answer.ts";
import { REST_PATH } from "../../a2a/card.ts";
import { restError, restRefusal, restStatus } from "../../a2a/dialects/rest-errors.ts";
import { matchRestRoute } from "../../a2a/dialects/rest-routes.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { snakeCase } from "../../a2a/proto.ts";
import { errorOf, type Reply } from "../../a2a/reply.ts";
import { negotiationOf } from "../../a2a/request.ts";
import { RpcError, refusalAsRpcError } from "../../a2a/rpc.ts";
import { pathOf } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { memberBytes } from "../../lib/json/member.ts";
import { jsonBytes } from "../../lib/json/text.ts";
import { type Binding, translatedOperation } from "../binding.ts";
import { A2A_MEDIA_TYPE, readA2aBody } from "../jsonrpc/decode.ts";

/** A query holds only text. ProtoJSON reads counts from text, but neither booleans nor the numbers of enums. */
function queryValue(name: string, text: string): unknown {
  if (/^include_?[aA]rtifacts$/.test(name) && /^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  return name === "status" && /^\d$/.test(text) ? Number(text) : text || null;
}

function queryParams(url: string): JsonObject {
  const given = [...new URL(url).searchParams];
  if (new Set(given.map(([name]) => name)).size < given.length)
    throw new RpcError("INVALID_PARAMS", "The query has the same parameter twice");
  return Object.fromEntries(given.map(([name, text]) => [name, queryValue(name, text)]));
}

const NO_BODY = new Uint8Array();

/** A POST has its parameters in its body, and any other request has them in its query. */
async function readParams(call: HttpCall, rules: BodyRules): Promise<{ params: JsonObject; bytes: Uint8Array }> {
  const { method, url, headers, body } = call.request;
  if (method !== "POST") return { params: queryParams(url), bytes: NO_BODY };
  if (!body || headers.get("content-length") === "0") return { params: {}, bytes: NO_BODY };
  const { value, bytes } = await readA2aBody(call, rules);
  if (!isObject(value)) throw new RpcError("INVALID_REQUEST", "The body must be a JSON object");
  return { params: value, bytes };
}

async function decodeRest(call: HttpCall, rules: BodyRules): Promise<A2aOperation> {
  const { request } = call;
  const path = pathOf(request.url);
  const route = path.slice(path.indexOf(`${REST_PATH}/`) + REST_PATH.length);
  const { method, ids } = matchRestRoute(request.method, route);
  const { params, bytes } = await readParams(call, rules);
  for (const [name, id] of ids) {
    for (const spelling of [name, snakeCase(name)]) {
      if ((params[spelling] || id) !== id) throw new RpcError("INVALID_PARAMS", `${name}: differs from the path's`);
      delete params[spelling];
    }
    params[name] = id;
  }
  // HTTP+JSON has no request id, so the call's own serves as one.
  call.rpcId = call.id;
  const negotiation = negotiationOf(request, rules.capabilities);
  return translatedOperation({ jsonrpc: "2.0", id: call.id, method, params }, bytes, "1.0-rest", rules, negotiation);
}

function encodeRest(reply: Reply): Uint8Array {
  if (reply.errorCode !== undefined) return jsonBytes(restError(errorOf(reply)));
  return isObject(reply.written) ? memberBytes(reply.bytes, "result") : jsonBytes({});
}

/** A2A 1.0 over HTTP+JSON. Clients from before A2A had a media type of its own are answered with plain JSON. */
export function restBinding({ headers }: Request): Binding {
  return {
    decode: decodeRest,
    encode: encodeRest,
    errorStatus: restStatus,
    refusalBody: (refusal, requestId) => jsonBytes(restRefusal(refusal.status, refusalAsRpcError(refusal, requestId))),
    contentType: headers.get("accept")?.includes(A2A_MEDIA_TYPE) ? A2A_MEDIA_TYPE : "application/json",
    extensionsHeader: "a2a-extensions",
  };
}
