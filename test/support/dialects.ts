// Writes requests in each dialect by hand, without the product's own translation.
import type { Protocol } from "../../src/a2a/protocol.ts";
import { answered, type Json, rpc } from "./messages.ts";
import type { Site } from "./site.ts";

export interface WireRequest {
  method: string;
  path: string;
  headers: Record<string, string>;
  body?: Json;
}

const V03_METHODS: Record<string, string> = {
  SendMessage: "message/send",
  SendStreamingMessage: "message/stream",
  GetTask: "tasks/get",
  CancelTask: "tasks/cancel",
  SubscribeToTask: "tasks/resubscribe",
};

export function rest(method: string, path: string, body?: Json): WireRequest {
  return { method, path: `/a2a/rest${path}`, headers: { "a2a-version": "1.0" }, body };
}

export function v03(method: string, params: Json): WireRequest {
  return { method: "POST", path: "/a2a/v1", headers: {}, body: rpc(method, params) };
}

/** A 1.0 JSON-RPC request whose message has only text parts, as a client of `protocol` would send it. */
export function inDialect(protocol: Protocol, request: Json): WireRequest {
  const { method, params } = request;
  if (protocol === "1.0") return { method: "POST", path: "/a2a/v1", headers: { "a2a-version": "1.0" }, body: request };
  if (protocol === "0.3") {
    const parts = params.message?.parts.map((part: Json) => ({ kind: "text", ...part }));
    const message = params.message && { ...params.message, kind: "message", role: "user", parts };
    return v03(V03_METHODS[method] ?? method, { ...params, message });
  }
  if (params.message) return rest("POST", method === "SendMessage" ? "/message:send" : "/message:stream", params);
  const task = `/tasks/${encodeURIComponent(params.id)}`;
  return method === "GetTask"
    ? rest("GET", task)
    : rest("POST", task + (method === "CancelTask" ? ":cancel" : ":subscribe"));
}

function initOf({ method, headers, body }: WireRequest, added: Record<string, string>): RequestInit {
  const type: Record<string, string> = body === undefined ? {} : { "content-type": "application/json" };
  return { method, headers: { ...type, ...headers, ...added }, body: body && JSON.stringify(body) };
}

/** Sends it to the site's external listener, with `credentials`. */
export function direct(site: Site, wire: WireRequest, credentials: Record<string, string>): Promise<Response> {
  return site.fetch(wire.path, initOf(wire, credentials));
}

export function mirrored(
  site: Site,
  peer: string,
  wire: WireRequest,
  headers: Record<string, string> = {},
): Promise<Response> {
  const init = initOf(wire, { authorization: `Bearer ${site.localToken}`, ...headers });
  return fetch(`${site.made.loopback_url}/peers/${peer}${wire.path}`, init);
}

export function bearer(key: string): Record<string, string> {
  return { authorization: `Bearer ${key}` };
}

/** The task or the message in a reply or an event of any dialect. */
export function payloadOf(json: Json): Json {
  const result = json.result ?? json;
  return result.task ?? result.statusUpdate ?? (result.kind ? result : (result.message ?? result));
}

/** The name of an A2A error or the code of a refusal, in any dialect. */
export function reasonIn({ error }: Json): string | undefined {
  const plain = { "-32602": "INVALID_PARAMS", "-32601": "METHOD_NOT_FOUND" }[error?.code as string];
  return (error?.details ?? error?.data)?.[0]?.reason ?? plain ?? error?.code;
}

export async function reasonOf(response: Promise<Response>): Promise<string | undefined> {
  return reasonIn((await answered(response)).json);
}
