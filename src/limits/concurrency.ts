import type { Principal } from "../authz/principal.ts";
import { Refusal } from "../lib/errors.ts";
import { withinShare } from "../lib/fair-share.ts";

/** Whose share a call uses. Keys are made by the operator, so each counts for itself. */
export function holderOf(caller: Principal): string {
  return caller.key ? caller.owner : caller.organization;
}

/** Counts the calls in progress. */
export class ConcurrencyLimit {
  used = 0;
  readonly #held = new Map<string, number>();

  /** Returns the function that gives the slot back. With `shared`, nobody can take them all. */
  take(caller: Principal, limit: number, shared: boolean): () => void {
    const holder = holderOf(caller);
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
