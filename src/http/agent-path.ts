export const AGENTS_PATH = "/agents";

/** The first path segments that a listener serves. No agent may have one as its name. */
export const RESERVED_SEGMENTS = ["a2a", "agents", "healthz", "v1"];

const SITE_ROUTE = /^\/(a2a\/|v1\/|\.well-known\/|agents(\/|$)|(healthz|readyz)$)/;

/** Where an agent's routes begin, below the site's own address. Without a name it is the first agent. */
export function agentPrefix(name: string | undefined): string {
  return name === undefined ? "" : `${AGENTS_PATH}/${name}`;
}

/** The path of a base URL, which is empty for a bare origin. */
export function basePathOf(baseUrl: string | undefined): string {
  return baseUrl ? baseUrl.slice(new URL(baseUrl).origin.length) : "";
}

/**
 * Splits a request's path into the agent's name, which is absent for the first agent, and the route below that agent.
 * `basePath` is the path of the site's public URL. A proxy in front of the site may either keep it or remove it.
 */
export function splitAgentPath(path: string, basePath: string): { name?: string; route: string } {
  const hasBase = basePath !== "" && path.startsWith(basePath) && SITE_ROUTE.test(path.slice(basePath.length));
  const route = hasBase ? path.slice(basePath.length) : path;
  const start = AGENTS_PATH.length + 1;
  if (route.length <= start || !route.startsWith(`${AGENTS_PATH}/`)) return { route };
  const end = route.indexOf("/", start);
  return end < 0
    ? { name: route.slice(start), route: "/" }
    : { name: route.slice(start, end), route: route.slice(end) };
}

export const BASE_URL_RULE =
  "an https:// URL without /a2a/v1, a query or credentials, and with only letters, digits and ._~- in its path";

/** `text` as a public base URL: https, with no trailing slash, and with a path of plain segments if it has one. */
export function baseUrlOf(text: string): string | undefined {
  const url = /^https:\/\/[^\s/?#@\\]+(\/[\w~-][\w.~-]*)*\/?$/i.test(text) ? URL.parse(text) : undefined;
  const path = url?.pathname.replace(/\/$/, "");
  // An endpoint given in place of the base would be served at /a2a/v1/a2a/v1.
  return url && !path?.endsWith("/a2a/v1") ? url.origin + path : undefined;
}

export function isBaseUrl(text: string): boolean {
  return baseUrlOf(text) === text;
}
