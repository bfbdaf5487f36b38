import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import type { Authorizer } from "./authorizer.ts";

type Check = (authorizer: Authorizer) => void;

/** Ends the calls in progress whose access is withdrawn. */
export class Revocation {
  #newest: Authorizer | undefined;
  readonly #checks = new Map<Call, Check>();

  /**
   * Runs `check`, which throws if the call may not go on, now and after every change of policy or trust. It replaces
   * the call's earlier check. `authorizer` is the one that the call began under, which may be out of date already.
   */
  enforce(call: Call, authorizer: Authorizer, check: Check): void {
    check(authorizer);
    if (this.#newest && this.#newest !== authorizer) check(this.#newest);
    this.#checks.set(call, check);
    call.defer(() => this.#checks.delete(call));
  }

  /** Returns how many calls it ended. A policy that cannot be read has withdrawn nothing, so it ends none. */
  recheck(authorizer: Authorizer): number {
    this.#newest = authorizer;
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
