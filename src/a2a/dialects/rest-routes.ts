/** The routes of A2A's HTTP+JSON binding (A2A 1.0 §11), for the sidecar as a server and as a client. */
import type { JsonObject } from "../../lib/json/admit.ts";
import type { A2aRequest, PushRequest } from "../request.ts";
import { RpcError } from "../rpc.ts";

type HttpMethod = "GET" | "POST" | "DELETE";

const VARIABLE = /\{(\w+)\}/g;

/** The first match wins, so a path that ends in a verb comes before the same path without one. */
const TEMPLATES: [method: string, HttpMethod, template: string][] = [
  ["SendMessage", "POST", "/message:send"],
  ["SendStreamingMessage", "POST", "/message:stream"],
  ["CancelTask", "POST", "/tasks/{id}:cancel"],
  // The specification's text says POST and its proto file says GET.
  ["SubscribeToTask", "POST", "/tasks/{id}:subscribe"],
  ["SubscribeToTask", "GET", "/tasks/{id}:subscribe"],
  ["GetTask", "GET", "/tasks/{id}"],
  ["ListTasks", "GET", "/tasks"],
  ["CreateTaskPushNotificationConfig", "POST", "/tasks/{taskId}/pushNotificationConfigs"],
  ["ListTaskPushNotificationConfigs", "GET", "/tasks/{taskId}/pushNotificationConfigs"],
  ["GetTaskPushNotificationConfig", "GET", "/tasks/{taskId}/pushNotificationConfigs/{id}"],
  ["DeleteTaskPushNotificationConfig", "DELETE", "/tasks/{taskId}/pushNotificationConfigs/{id}"],
  ["GetExtendedAgentCard", "GET", "/extendedAgentCard"],
];

const ROUTES = TEMPLATES.map(([method, httpMethod, template]) => ({
  method,
  httpMethod,
  template,
  pattern: new RegExp(`^${template.replace(VARIABLE, "(?<$1>[^/]+)")}/?$`),
}));

function decodeSegment(segment: string): string {
  try {
    return decodeURIComponent(segment);
  } catch {
    throw new RpcError("INVALID_PARAMS", "An id in the path is not percent-encoded UTF-8");
  }
}

/** The A2A method of a request, and the ids in its path. `path` is still percent-encoded. Throws `RpcError`. */
export function matchRestRoute(httpMethod: string, path: string): { method: string; ids: [string, string][] } {
  for (const route of ROUTES) {
    const match = route.httpMethod === httpMethod && route.pattern.exec(path);
    if (!match) continue;
    const ids = Object.entries(match.groups ?? {});
    return { method: route.method, ids: ids.map(([name, segment]) => [name, decodeSegment(segment)]) };
  }
  throw new RpcError("METHOD_NOT_FOUND", "A2A 1.0 has no such route; check the HTTP method and the path");
}

/** Many servers decode or tidy a path before they route it, and would then read these ids as another task or route. */
const UNSAFE_IN_PATH = /^\.{1,2}$|[/\\%;]|:(cancel|subscribe)$/i;

function encodeSegment(id: string): string {
  if (UNSAFE_IN_PATH.test(id))
    throw new RpcError("INVALID_PARAMS", "This id cannot be sent safely in the path of an HTTP+JSON request");
  return encodeURIComponent(id);
}

/** Where a checked request goes under `baseUrl`, and its body if it is a POST. Throws `RpcError`. */
export function restRequest(
  { method, params }: Exclude<A2aRequest, PushRequest>,
  baseUrl: string,
  tenant: string | undefined,
): { url: string; body?: JsonObject } {
  const { httpMethod, template } = ROUTES.find((route) => route.method === method) as (typeof ROUTES)[number];
  const rest: JsonObject = { ...params, tenant: undefined };
  const path = template.replace(VARIABLE, (_, name: string) => {
    const id = String(rest[name]);
    rest[name] = undefined;
    return encodeSegment(id);
  });
  const url = new URL(baseUrl);
  url.pathname = url.pathname.replace(/\/$/, "") + (tenant ? `/${encodeSegment(tenant)}` : "") + path;
  if (httpMethod === "POST") return { url: url.href, body: rest };
  for (const [name, value] of Object.entries(rest))
    if (value !== undefined && typeof value !== "object") url.searchParams.set(name, String(value));
  return { url: url.href };
}
