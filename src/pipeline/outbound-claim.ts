import type { Outcome } from "../a2a/duplicate.ts";
import type { Begun, Claim, IdempotentRequest } from "../store/idempotency.ts";
import type { SendReservation } from "../store/sends.ts";
import type { AgentContext } from "./context.ts";

/** Ends the stages of a request whose first attempt has an outcome already. */
export class AlreadyAnswered {
  constructor(readonly outcome: Outcome) {}
}

/**
 * The claim of one request. It is taken after the request is signed, so that it can be stored together with the
 * amount of its token. Each method that looks for an earlier attempt throws `AlreadyAnswered` if there was one.
 */
export class OutboundClaim {
  #claim: Claim | undefined;
  /** Whether the store has been asked for the claim and has not given it. Nothing is retained then. */
  isRefused = false;

  /** `request` is absent for a read, which needs no claim. */
  constructor(
    private readonly agent: AgentContext,
    private readonly request: IdempotentRequest | undefined,
  ) {}

  /** Reserves an amount, and takes the claim with it. Resolves as `SendStore.reserve` does. */
  async reserve(reservation: SendReservation): Promise<number> {
    const { sends, sending } = this.agent;
    if (!this.request || !sending || this.#claim) return sends.reserve(reservation);
    const result = await this.#ask(sends.claimAndReserve(sending.idempotency, this.request, reservation));
    return result.repeats;
  }

  /** Takes the claim, unless a reservation has. */
  async take(): Promise<void> {
    const store = this.agent.sending?.idempotency;
    if (this.request && store && !this.#claim) await this.#ask(store.begin(this.request));
  }

  /** Frees the request's key. If the request failed before it was claimed, this looks for an earlier attempt instead. */
  async release(): Promise<void> {
    if (this.#claim) return this.#claim.release();
    if (!this.request || this.isRefused) return;
    const retained = await this.agent.sending?.idempotency.find(this.request);
    if (retained) throw new AlreadyAnswered(retained);
  }

  /** Resolves to what was retained, if anything was. */
  async retain(outcome: Outcome): Promise<Outcome | undefined> {
    if (!this.#claim && !this.isRefused) await this.take();
    return this.#claim?.retain(outcome);
  }

  async #ask<Result extends Partial<Begun>>(asking: Promise<Result>): Promise<Result> {
    this.isRefused = true;
    const result = await asking;
    if (result.retained) throw new AlreadyAnswered(result.retained);
    this.isRefused = false;
    this.#claim = result.claim;
    return result;
  }
}
