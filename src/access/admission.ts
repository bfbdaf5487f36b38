import type { Audit } from "../telemetry/audit.ts";
import type { Hold } from "../transport/byte-budget.ts";
import type { Call } from "../transport/call.ts";
import type { Caller } from "./caller.ts";
import type { Gate } from "./gate.ts";
import { chargeMessage, type RateCounts, type RateLimits } from "./rate-limits.ts";
import { holderOf, type Slots } from "./slots.ts";
import type { Watchlist } from "./watchlist.ts";

export interface AdmissionOptions {
  gate: Gate;
  watchlist: Watchlist;
  audit: Audit;
  slots: Slots;
  maxConcurrent: number;
  rateCounts: RateCounts;
  /** Present with an `access` block, which also keeps one caller from taking every slot. */
  rateLimits: RateLimits | undefined;
}

/** The steps that every way in shares, between knowing who calls and reading what they sent. */
export class Admission {
  constructor(private readonly options: AdmissionOptions) {}

  /** Throws while no call could be decided or recorded. */
  assertOpen(): void {
    this.options.audit.assertWritable();
    this.options.gate.assertPolicyReadable();
  }

  /** Gives the call a slot and room for its body if its caller may call, and ends it if that stops being so. */
  admit(call: Call, caller: Caller): Hold {
    const { gate, watchlist, slots, maxConcurrent, rateLimits } = this.options;
    gate.admit(caller);
    watchlist.watch(call, gate, (current) => current.admit(caller));
    call.defer(slots.take(caller, maxConcurrent, rateLimits !== undefined));
    return call.chargeTo(holderOf(caller));
  }

  async countMessage(caller: Caller): Promise<void> {
    const { rateCounts, rateLimits } = this.options;
    if (rateLimits) await chargeMessage(rateCounts, rateLimits, caller);
  }
}
