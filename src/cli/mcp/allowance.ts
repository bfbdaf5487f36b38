import { OperatorError } from "../../lib/errors.ts";

/**
 * What the model may still spend. An amount is reserved before its message is sent, and counts as spent until there is
 * proof that it was not: a refusal before delivery, or a verified receipt.
 */
export class Allowance {
  /** For each task without a receipt yet, the sum of the amounts that were sent to it. */
  readonly #byTask = new Map<string, bigint>();
  #left: bigint;

  constructor(readonly total: bigint) {
    this.#left = total;
  }

  get left(): bigint {
    return this.#left;
  }

  /** It never waits, so tool calls that run together cannot both take the same money. */
  reserve(amount: bigint): void {
    if (amount > this.#left) {
      throw new OperatorError(
        `Nothing was sent: amount_max is ${amount}, but ${this.#left} of this server's total of ${this.total} is left. Only the user can raise the total, with --amount-max.`,
      );
    }
    this.#left -= amount;
  }

  /** Gives back the amount of a message that was not delivered. */
  refund(amount: bigint): void {
    this.#left += amount;
  }

  /** Notes an answer about `task`. `sent` is the amount of the message that it answers, and `spent` is from its receipt. */
  settle(task: string | undefined, sent: bigint, spent: bigint | undefined): void {
    const reserved = sent + (task === undefined ? 0n : (this.#byTask.get(task) ?? 0n));
    if (spent !== undefined && spent < reserved) this.#left += reserved - spent;
    if (task === undefined) return;
    if (spent === undefined && reserved > 0n) this.#byTask.set(task, reserved);
    else this.#byTask.delete(task);
  }
}
