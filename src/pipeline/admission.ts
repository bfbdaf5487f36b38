import type { Audit } from "../audit/audit.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import type { Principal } from "../authz/principal.ts";
import type { Revocation } from "../authz/revocation.ts";
import type { Call } from "../http/call.ts";
import { type ConcurrencyLimit, holderOf } from "../limits/concurrency.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import { chargeMessage, type RateCounts, type RateLimits } from "../limits/rates.ts";

export interface AdmissionOptions {
  authorizer: Authorizer;
  revocation: Revocation;
  audit: Audit;
  slots: ConcurrencyLimit;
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
    this.options.authorizer.assertPolicyReadable();
  }

  /** Gives the call a slot and room for its body if its caller may call, and ends it if that stops being so. */
  admit(call: Call, caller: Principal): MemoryReservation {
    const { authorizer, revocation, slots, maxConcurrent, rateLimits } = this.options;
    authorizer.admit(caller);
    revocation.watch(call, authorizer, (current) => current.admit(caller));
    call.defer(slots.take(caller, maxConcurrent, rateLimits !== undefined));
    return call.chargeTo(holderOf(caller));
  }

  async countMessage(caller: Principal): Promise<void> {
    const { rateCounts, rateLimits } = this.options;
    if (rateLimits) await chargeMessage(rateCounts, rateLimits, caller);
  }
}
