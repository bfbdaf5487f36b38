import { OperatorError } from "../../lib/errors.ts";

/**
 * What the model may still spend. An amount is reserved before its message is sent, and counts as spent until there is
 * proof that it was not: a refusal before delivery, or a verified receipt.
 */
export class Allowance {
  /** For each task that has been seen, the sum of the amounts that its next receipt will account for. */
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

  /**
   * Notes an answer about `task`. `sent` is the amount of the request that it answers, `spent` is from its receipt, and
   * `isNewWork` says that the request named no task.
   */
  settle(task: string | undefined, sent: bigint, spent: bigint | undefined, isNewWork: boolean): void {
    // An agent may answer new work with a task that it already has. The peer keeps a budget of its own for that work,
    // so its receipt says nothing of what the task was given before.
    const key = task !== undefined && isNewWork && this.#byTask.has(task) ? undefined : task;
    const reserved = sent + (key === undefined ? 0n : (this.#byTask.get(key) ?? 0n));
    if (spent !== undefined && spent < reserved) this.#left += reserved - spent;
    if (key !== undefined) this.#byTask.set(key, spent === undefined ? reserved : 0n);
  }
}
