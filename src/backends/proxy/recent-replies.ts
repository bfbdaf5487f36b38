import type { Outcome } from "../../a2a/duplicate.ts";
import type { Clock } from "../../lib/clock.ts";

export const REMEMBERED = { forMs: 600_000, replyBytes: 256 * 1024, totalBytes: 16 * 1024 * 1024 };
/** What an entry costs beside its reply, so that small replies are bounded too. */
const ENTRY_BYTES = 256;

/** First replies, by the message that they answered. The oldest make room for new ones. */
export class RecentReplies {
  readonly #entries = new Map<string, Outcome & { forgetAt: number }>();
  #bytes = 0;

  constructor(private readonly clock: Clock) {}

  get(key: string): Outcome | undefined {
    this.#trim();
    return this.#entries.get(key);
  }

  add(key: string, { status, body }: Outcome): void {
    if (body.length > REMEMBERED.replyBytes || this.#entries.has(key)) return;
    // A copy, since the reply may be a view that keeps a larger buffer alive.
    this.#entries.set(key, { status, body: new Uint8Array(body), forgetAt: this.clock.elapsed() + REMEMBERED.forMs });
    this.#bytes += body.length + ENTRY_BYTES;
    this.#trim();
  }

  #trim(): void {
    for (const [key, { body, forgetAt }] of this.#entries) {
      if (this.#bytes <= REMEMBERED.totalBytes && this.clock.elapsed() < forgetAt) return;
      this.#entries.delete(key);
      this.#bytes -= body.length + ENTRY_BYTES;
    }
  }
}
