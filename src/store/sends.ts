import type { Database, Transaction, Work } from "./database.ts";
import type { Begun, IdempotencyStore, IdempotentRequest } from "./idempotency.ts";
import type { Ledger } from "./ledger.ts";
import type { Account, Send } from "./ledger-rows.ts";

/** The amount of one send, and what else is stored if that amount is reserved. */
export interface SendReservation {
  send: Send;
  period: Account | undefined;
  alsoStore?: Work<unknown>;
}

/** Makes the writes that must be on disk before a send with an amount leaves. */
export class SendStore {
  constructor(
    private readonly database: Database,
    private readonly ledger: Ledger,
  ) {}

  /** Resolves to 0 once the amount is reserved, or else to how often its token has been signed before. */
  reserve(reservation: SendReservation): Promise<number> {
    return this.database.commitDurably((tx) => this.#reserveWithin(tx, reservation));
  }

  /**
   * Claims a request and reserves its amount. If the request has an outcome, or the amount is refused, neither is done.
   * If `repeats` is above 0, nothing is reserved, and the request is claimed only if the result has a claim.
   */
  async claimAndReserve(
    outcomes: IdempotencyStore,
    request: IdempotentRequest,
    reservation: SendReservation,
  ): Promise<Partial<Begun> & { repeats: number }> {
    let repeats = 0;
    if (outcomes.database === this.database) {
      const begun = await outcomes.beginIf(request, async (tx) => {
        repeats = await this.#reserveWithin(tx, reservation);
        return repeats === 0;
      });
      return { ...begun, repeats };
    }
    // On SQLite the outcomes have a file of their own, and no transaction spans two files. The claim goes first: a crash
    // in between then leaves an uncertain outcome, as any crash before the reply does, and holds back no money.
    const begun = await outcomes.begin(request);
    if (!begun.claim) return { ...begun, repeats };
    repeats = await this.reserve(reservation).catch(async (error: unknown) => {
      await begun.claim.release();
      throw error;
    });
    return { ...begun, repeats };
  }

  async #reserveWithin(tx: Transaction, { send, period, alsoStore }: SendReservation): Promise<number> {
    const repeats = await this.ledger.within(tx).passOn(send, period);
    if (repeats === 0) await alsoStore?.(tx);
    return repeats;
  }
}
