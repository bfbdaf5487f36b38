import { Refusal } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import { StoreFault } from "./database.ts";

const FIRST_PAUSE_MS = 20;
const LONGEST_PAUSE_MS = 500;

/**
 * For a write that follows the agent's or a peer's reply, which would be lost if the call failed now. While the store
 * is away, it tries again for as long as the call may last. A failed attempt may still have been committed, so `write`
 * must be safe to repeat.
 */
export async function retryWhileAway<T>(lifetime: Lifetime, write: () => Promise<T>): Promise<T> {
  for (let pauseMs = FIRST_PAUSE_MS; ; pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS)) {
    try {
      return await write();
    } catch (error) {
      if (!(error instanceof Refusal && error.cause instanceof StoreFault && error.cause.isPassing)) throw error;
      await lifetime.sleep(pauseMs).catch(() => Promise.reject(error));
    }
  }
}
