import { createHash } from "node:crypto";
import { retrying, SidecarError } from "./loopback.ts";

/** The id that takes the place of one whose message was not delivered. It is a UUID version 4 in form. */
function successorOf(dispatchId: string): string {
  const hex = createHash("sha256").update(`successor ${dispatchId}`).digest("hex");
  return hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*$/, "$1-$2-4$3-8$4-$5");
}

function mayResend(error: unknown): boolean {
  return error instanceof SidecarError && error.undelivered && error.retryAfterSeconds !== undefined;
}

/**
 * Runs `send`, and runs it again under a new id while the peer is busy or down. The sidecar retains such a failure, so
 * the same id would only get it again.
 *
 * Each id follows from the one before. A call that is repeated after a crash therefore passes the same retained failures
 * and finds the attempt that went through. It must not give up among them, or it would call a delivered message undelivered.
 */
export function resending<T>(
  firstId: string,
  send: (dispatchId: string) => Promise<T>,
  forMs: number,
  signal?: AbortSignal,
): Promise<T> {
  const giveUpAt = performance.now() + forMs;
  let id = firstId;
  const sendUnderUnusedId = async (): Promise<T> => {
    for (;;) {
      try {
        return await send(id);
      } catch (error) {
        id = successorOf(id);
        if (!mayResend(error) || !(error as SidecarError).isRetained) throw error;
      }
    }
  };
  // The time for which the sidecar itself has waited for the peer counts too.
  const isWorthResending = (error: SidecarError): boolean => mayResend(error) && performance.now() < giveUpAt;
  return retrying(sendUnderUnusedId, isWorthResending, forMs, signal);
}
