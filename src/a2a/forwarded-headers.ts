import type { Capabilities } from "./capabilities.ts";
import { findCredential } from "./credential-scan.ts";
import { RpcError } from "./rpc.ts";

/** Our callers' credentials, the verified context, and the headers that the sidecar writes or that steer HTTP itself. */
const RESERVED =
  /^(authorization|x-api-key|dpop|(x-)?(aac|a2a)-.*|trace(parent|state)|host|accept(-encoding)?|content-.*|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|range|if-.*|proxy-.*|x-(http-)?method(-override)?|x-(original|rewrite)-url)$/i;

/** Underscores are refused, because CGI and WSGI servers read `X_AAC_Caller` as `X-AAC-Caller`. */
export function isForwardable(name: string): boolean {
  return /^[a-z\d-]{1,128}$/i.test(name) && !RESERVED.test(name);
}

/** The caller's headers among `names`, which are in lower case. Throws `RpcError` if one holds a credential of ours. */
export function forwardedHeaders(
  headers: Headers,
  names: readonly string[],
  capabilities: Capabilities,
): Record<string, string> {
  const forwarded: Record<string, string> = {};
  for (const name of names) {
    const value = headers.get(name);
    if (value === null) continue;
    const credential = findCredential(value, capabilities);
    if (credential) throw new RpcError("INVALID_REQUEST", `The header ${name} holds ${credential}; remove it`);
    forwarded[name] = value;
  }
  return forwarded;
}
