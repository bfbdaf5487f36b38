import { Refusal } from "./errors.ts";
import type { Lifetime } from "./lifetime.ts";

/** The pauses where the other side names none. Together they outlast a restart, and still report a wrong address soon. */
const PAUSES_MS = [250, 500, 1000, 2000, 4000, 8000];
/** A `Retry-After` is followed only if it leaves this much time for the next attempt. */
const LEAST_ATTEMPT_MS = 250;

/**
 * Repeats `attempt` while it fails with a refusal that `isTransient`, and for as long as the pauses fit the lifetime.
 * It throws the last refusal. If `pausesMs` is empty, it waits only after a refusal that has `retryAfterSeconds`.
 */
export async function waitOut<T>(
  lifetime: Lifetime,
  attempt: () => Promise<T>,
  pausesMs: readonly number[] = PAUSES_MS,
): Promise<T> {
  for (let pauses = 0; ; ) {
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof Refusal && error.isTransient)) throw error;
      const { retryAfterSeconds: told } = error;
      const waitMs = told === undefined ? pausesMs[pauses++] : told * 1000;
      // A pause of our own choice must leave half of the time, because a timeout would turn a certain failure into an uncertain one.
      const roomMs = told === undefined ? lifetime.remainingMs / 2 : lifetime.remainingMs - LEAST_ATTEMPT_MS;
      if (waitMs === undefined || waitMs >= roomMs) throw error;
      await lifetime.sleep(waitMs).catch(() => Promise.reject(error));
    }
  }
}
