import { Refusal } from "../errors.ts";
import type { Call } from "../transport/call.ts";
import type { Gate } from "./gate.ts";

/** Calls in progress that must end when the access they started under is withdrawn. */
export class Watchlist {
  /** A call that began under an older gate must also pass this one. */
  newestGate: Gate | undefined;
  readonly #checks = new Map<Call, (gate: Gate) => void>();

  /** `check` throws if the call may not go on. `admittedBy` is the gate that it has already passed. */
  watch(call: Call, admittedBy: Gate, check: (gate: Gate) => void): void {
    if (this.newestGate && this.newestGate !== admittedBy) check(this.newestGate);
    this.#checks.set(call, check);
    call.defer(() => this.#checks.delete(call));
  }

  /** Returns how many calls it ended. A policy that cannot be read has withdrawn nothing, so it ends none. */
  enforce(gate: Gate): number {
    this.newestGate = gate;
    if (!gate.hasPolicy) return 0;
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
