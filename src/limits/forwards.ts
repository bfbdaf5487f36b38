import { Refusal } from "../lib/errors.ts";

export const MAX_PENDING = 4096;
export const MAX_PENDING_BYTES = 64 * 1024 * 1024;

/** The forwards that have been acknowledged and have not ended. */
export class PendingForwards {
  count = 0;
  bytes = 0;

  /** Checked before the agent is called, so that a decision is never taken that cannot be carried out. */
  assertRoom(): void {
    if (this.count >= MAX_PENDING || this.bytes >= MAX_PENDING_BYTES) {
      throw new Refusal("ERR_A2A_OVERLOADED", "too many forwards are under way", {
        retryAfterSeconds: 1,
        undelivered: true,
      });
    }
  }

  async during(bytes: number, work: Promise<void>): Promise<void> {
    this.count++;
    this.bytes += bytes;
    await work;
    this.count--;
    this.bytes -= bytes;
  }
}
