import { Refusal } from "../lib/errors.ts";
import { withinShare } from "../lib/fair-share.ts";

/** Counts the calls in progress. */
export class ConcurrencyLimit {
  used = 0;
  readonly #held = new Map<string, number>();

  /** Returns the function that gives the slot back. With `shared`, nobody can take them all. */
  take(holder: string, limit: number, shared: boolean): () => void {
    const held = this.#held.get(holder) ?? 0;
    if (!withinShare(shared ? held : 0, limit - this.used)) {
      throw new Refusal("ERR_A2A_OVERLOADED", null, { retryAfterSeconds: 1 });
    }
    this.used++;
    this.#held.set(holder, held + 1);
    let returned = false;
    return () => {
      if (returned) return;
      returned = true;
      this.used--;
      const left = (this.#held.get(holder) ?? 1) - 1;
      if (left > 0) this.#held.set(holder, left);
      else this.#held.delete(holder);
    };
  }
}
