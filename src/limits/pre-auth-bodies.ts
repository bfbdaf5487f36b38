import type { CallRoute, HttpCall } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";

export const MAX_PRE_AUTH_BODIES = 64;
/** Any connection may already send this much in headers, so a body of this size needs no place. */
const SMALL_BODY_BYTES = 65_536;

function isSmall({ headers }: Request): boolean {
  return !headers.has("transfer-encoding") && Number(headers.get("content-length")) <= SMALL_BODY_BYTES;
}

/**
 * Bounds the large bodies that are read before their sender is known. A newcomer displaces the one that has waited
 * longest, so that holding connections open shuts nobody out.
 */
export class PreAuthBodyLimit {
  readonly #waiting = new Map<CallRoute, Set<HttpCall>>();

  /** How many bodies are arriving on the route that has the most. */
  get fullest(): number {
    return Math.max(0, ...[...this.#waiting.values()].map(({ size }) => size));
  }

  /** `read` must end with the call's lifetime. Each route has places of its own. */
  async during<T>(call: HttpCall, read: () => Promise<T>): Promise<T> {
    if (isSmall(call.request)) return read();
    const waiting = this.#waiting.get(call.route) ?? new Set();
    this.#waiting.set(call.route, waiting.add(call));
    const [oldest] = waiting;
    if (oldest && waiting.size > MAX_PRE_AUTH_BODIES) {
      waiting.delete(oldest);
      const detail = "too many large bodies were arriving at once, so nothing ran";
      oldest.lifetime.end(new Refusal("ERR_A2A_OVERLOADED", detail, { retryAfterSeconds: 1 }));
    }
    try {
      return await read();
    } finally {
      waiting.delete(call);
    }
  }
}
