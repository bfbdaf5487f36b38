import { lstatSync, statSync } from "node:fs";
import type { Clock } from "../lib/clock.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { POLICY_ITEM } from "../store/lost-state.ts";
import { markPolicy, policyPath } from "../store/policy.ts";
import type { Policy } from "../store/policy-schema.ts";
import { type PolicyPlace, readLocalPolicy } from "../store/policy-store.ts";
import { type PostgresPolicyStore, parseStoredPolicy, SHARED_POLICY_FRESH_MS } from "../store/postgres/policy.ts";
import { isAnotherUsers, othersMayWrite } from "../store/private-paths.ts";
import type { Log } from "../telemetry/log.ts";

/** A read of the database's policy that takes longer than this has failed. */
const CONFIRM_WITHIN_MS = 700;

/** Where a running sidecar gets its policy. `stamp` and `read` never wait, because every call may use them. */
export interface PolicySource {
  /** What messages call it. */
  readonly name: string;
  /** Differs whenever `read` would. */
  stamp(): string;
  /** Undefined if there never was a policy. Throws if it cannot be read. */
  read(earlier: Policy | undefined): Policy | undefined;
}

export class FilePolicySource implements PolicySource {
  readonly name: string;

  constructor(
    private readonly place: PolicyPlace,
    private readonly log: Log,
  ) {
    this.name = policyPath(place.stateDir);
  }

  stamp(): string {
    return fileStamp(this.name);
  }

  /** A policy that was restored or copied in has not been marked by any command. */
  read(earlier: Policy | undefined): Policy | undefined {
    const policy = readLocalPolicy(this.place, earlier);
    const file = lstatSync(this.name, { throwIfNoEntry: false });
    if (file && isAnotherUsers(file) && othersMayWrite(statSync(this.place.stateDir)))
      throw new OperatorError(`${this.name} belongs to user ${file.uid}. Check it, and give it to the sidecar's user.`);
    try {
      if (policy) markPolicy(this.place.stateDir);
      if (policy) this.place.inventory.add(POLICY_ITEM);
    } catch (error) {
      this.log.warn("a restart would not notice if the policy file were lost", { cause: messageOf(error) });
    }
    return policy;
  }
}

/** A replica's copy of the policy in the database. It counts as unreadable while it cannot be confirmed. */
export class SharedPolicySource implements PolicySource {
  readonly name = "The policy in the database";
  #stored: { revision: string; content: string } | undefined;
  #failure: string | undefined;
  #confirmedAt = Number.NEGATIVE_INFINITY;
  #reading: Promise<void> | undefined;

  constructor(
    private readonly store: PostgresPolicyStore,
    private readonly clock: Clock,
  ) {}

  /** Whether a call may be decided by this copy as it is. Without a confirmed policy, the call is refused at once. */
  get isCurrent(): boolean {
    return this.#failure !== undefined || this.clock.elapsed() - this.#confirmedAt < SHARED_POLICY_FRESH_MS;
  }

  get isAway(): boolean {
    return this.#failure !== undefined;
  }

  /** Resolves once a read has failed, or one has succeeded that began at most `maxAgeMs` before now. It never rejects. */
  async refresh(maxAgeMs: number = SHARED_POLICY_FRESH_MS): Promise<void> {
    const wanted = this.clock.elapsed() - maxAgeMs;
    do {
      this.#reading ??= this.#confirm().finally(() => {
        this.#reading = undefined;
      });
      await this.#reading;
    } while (this.#failure === undefined && this.#confirmedAt < wanted);
  }

  stamp(): string {
    return this.#failure ?? this.#stored?.revision ?? "absent";
  }

  read(earlier: Policy | undefined): Policy | undefined {
    if (this.#failure !== undefined) throw new OperatorError(this.#failure);
    return this.#stored && parseStoredPolicy(this.#stored.content, earlier);
  }

  async #confirm(): Promise<void> {
    const began = this.clock.elapsed();
    const { promise: overdue, reject } = Promise.withResolvers<never>();
    // If it was this process that paused, the answer is waiting in the socket, and gets a moment to be read.
    let cancel = this.clock.after(CONFIRM_WITHIN_MS, () => {
      cancel = this.clock.after(50, () => reject(new Error("PostgreSQL did not answer in time")));
    });
    try {
      const row = await Promise.race([this.store.poll(this.#stored?.revision), overdue]);
      if (!row || row.content !== null) this.#stored = row && { revision: row.revision, content: row.content ?? "" };
      [this.#failure, this.#confirmedAt] = [undefined, began];
    } catch (error) {
      this.#failure = messageOf(error);
    } finally {
      cancel();
    }
  }
}
