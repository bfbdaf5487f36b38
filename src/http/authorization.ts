/**
 * The credential of an `Authorization` header with this scheme (RFC 9110 §11.6.2, RFC 6750 §2.1). Repeated headers
 * arrive joined by commas, so a request with two has none.
 */
export function authorizationToken(headers: Headers, scheme: "Bearer" | "AAC-Macaroon"): string | undefined {
  const [, given, token] = /^(\S+) +([^\s,]+)$/.exec(headers.get("authorization") ?? "") ?? [];
  return given?.toLowerCase() === scheme.toLowerCase() ? token : undefined;
}

/** A challenge for `WWW-Authenticate` (RFC 6750 §3). The values are our own constants, so none needs escaping. */
export function bearerChallenge(parameters: { error?: string; scope?: string } = {}): string {
  const pairs = Object.entries({ realm: "a2a", ...parameters }).map(([name, value]) => `${name}="${value}"`);
  return `Bearer ${pairs.join(", ")}`;
}
