import type { Message } from "../a2a/objects.ts";
import { RpcError } from "../a2a/rpc.ts";

/** A scheme, a plain host and a port, and then the end of the authority. URL parsers disagree about anything else. */
const PLAIN_URL = /^https?:\/\/(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:[/?#][ -~\u0080-\uffff]*)?$/i;

/** Refuses a `url` part on any other origin, because a link could make the agent fetch any address (A2A 1.0 §14.1.1). */
export function checkLinks({ parts }: Message, allowedOrigins: ReadonlySet<string>): void {
  const isAllowed = (url: string): boolean => PLAIN_URL.test(url) && allowedOrigins.has(URL.parse(url)?.origin ?? "");
  const at = parts.findIndex(({ url }) => url !== undefined && !isAllowed(url));
  if (at < 0) return;
  throw new RpcError(
    "UNSUPPORTED_OPERATION",
    `params.message.parts.${at}.url: is not on an origin in this agent's a2a.allowed_url_origins; send the file as a raw part`,
  );
}
