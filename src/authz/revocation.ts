import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import type { Authorizer } from "./authorizer.ts";

/** Calls in progress that must end when the access they started under is withdrawn. */
export class Revocation {
  /** A call that began under an older authorizer must also pass this one. */
  newestGate: Authorizer | undefined;
  readonly #checks = new Map<Call, (authorizer: Authorizer) => void>();

  /** `check` throws if the call may not go on. `admittedBy` is the authorizer that it has already passed. */
  watch(call: Call, admittedBy: Authorizer, check: (authorizer: Authorizer) => void): void {
    if (this.newestGate && this.newestGate !== admittedBy) check(this.newestGate);
    this.#checks.set(call, check);
    call.defer(() => this.#checks.delete(call));
  }

  /** Returns how many calls it ended. A policy that cannot be read has withdrawn nothing, so it ends none. */
  enforce(authorizer: Authorizer): number {
    this.newestGate = authorizer;
    if (!authorizer.hasPolicy) return 0;
    let ended = 0;
    for (const [call, check] of this.#checks) {
      try {
        check(authorizer);
      } catch (error) {
        if (!call.lifetime.reason) ended++;
        call.lifetime.end(Refusal.from(error));
      }
    }
    return ended;
  }
}
