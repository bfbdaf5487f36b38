import { Refusal } from "../errors.ts";
import type { Call } from "../transport/call.ts";
import type { Gate } from "./gate.ts";

/** Calls in progress that must end when the access they started under is withdrawn. */
export class Watchlist {
  /** The newest gate, which a call that began under an older one must also pass. */
  #gate: Gate | undefined;
  readonly #checks = new Map<Call, (gate: Gate) => void>();

  /** `check` throws if the call may not go on. `admittedBy` is the gate that it has already passed. */
  watch(call: Call, admittedBy: Gate, check: (gate: Gate) => void): void {
    if (this.#gate && this.#gate !== admittedBy) check(this.#gate);
    this.#checks.set(call, check);
    call.defer(() => this.#checks.delete(call));
  }

  /** Returns how many calls it ended. */
  enforce(gate: Gate): number {
    this.#gate = gate;
    let ended = 0;
    for (const [call, check] of this.#checks) {
      try {
        check(gate);
      } catch (error) {
        if (!call.lifetime.reason) ended++;
        call.lifetime.end(Refusal.from(error));
      }
    }
    return ended;
  }
}
