import { Refusal } from "../lib/errors.ts";
import {
  type Budget,
  budgetExceeded,
  type Ending,
  endBudget,
  exceeded,
  leftIn,
  leftOf,
  type Reservation,
  recordSpending,
  recordTotal,
  smallest,
  sum,
  usedOf,
} from "./budget.ts";
import type { CallerRows, KeptCaller } from "./callers.ts";
import type { Account, LedgerRows, Send } from "./ledger-rows.ts";

/** The most messages that can bring money to one task. A receipt lists each, and must fit in a header. */
export const MAX_RESERVATIONS = 16;

/** The money that a message comes with. */
export interface Funding {
  rootTokenId?: string;
  requestHash: string;
  /** The most that it may reserve. */
  ceiling: bigint;
  /** The limits that it is charged to, outermost first. */
  accounts: Account[];
  /** If we passed this chain on before: the id of that token, and the accounts from that hop onward. */
  returning?: { tokenId: string; accounts: Account[] };
  /** The amount that the message asks for, if the sidecar reads that itself. Otherwise it reserves all that is left. */
  exact?: bigint;
}

/** A new message, as the ledger sees it. */
export interface Admission {
  caller: KeptCaller;
  /** The task that it names. */
  taskId: string | undefined;
  funding: Funding | undefined;
  /** Whether the caller's own metadata has `aac/spent`. */
  mentionsSpending: boolean;
  /** The latest time at which its call can still be open. */
  openUntil: number;
}

export interface Admitted {
  /** What this message reserved, and what its work has left with that. */
  reserved: bigint;
  left: bigint;
  budgetId: string | undefined;
}

/** An amount whose fate has just become known, for the audit. */
export type LedgerSettlement = { side: "receiver"; reservation: Reservation } | { side: "sender"; send: Send };

/** The rules of the ledger, within one transaction. */
export class LedgerChange {
  readonly settlements: LedgerSettlement[] = [];

  constructor(
    readonly rows: LedgerRows,
    readonly callers: CallerRows,
    private readonly nowMs: number,
  ) {}

  /** Reserves a message's money and keeps its caller. Throws `ERR_BUDGET_EXCEEDED` if it asks for more than is left. */
  async admit({ caller, taskId, funding, mentionsSpending, openUntil }: Admission): Promise<Admitted> {
    let [budget] = taskId ? await this.rows.budgetsOfTask(taskId) : [];
    const takesMore = !budget || (!budget.finalState && budget.reservations.length < MAX_RESERVATIONS);
    const reservation = funding && (await this.#reserve(caller, takesMore ? funding : { ...funding, ceiling: 0n }));
    const others = funding || budget ? await this.budgetsOf(caller.id) : [];
    const rivals = others.filter(
      (other) => other.id !== budget?.id && !other.isClosed && sum(other.reservations, ({ amount }) => amount) > 0n,
    );
    for (const rival of rivals) await this.rows.putBudget({ ...rival, isShared: true });
    // A later message may bring money to the task, so a report that the caller planted is remembered even without any.
    if (reservation || mentionsSpending) budget ??= { id: Bun.randomUUIDv7(), reservations: [] };
    if (budget) {
      if (reservation) budget.reservations.push(reservation);
      budget.ignoresMetadata ||= mentionsSpending;
      budget.isShared ||= rivals.length > 0;
      await this.rows.putBudget(budget, taskId);
    }
    await this.callers.put({ ...caller, budgetId: budget?.id }, openUntil, taskId);
    // Work that ended without a report counts as spent in full, so a message to its task is offered none of it.
    const left = budget?.finalState ? 0n : leftOf(budget, this.nowMs);
    return { reserved: reservation?.amount ?? 0n, left, budgetId: budget?.id };
  }

  /** Keeps a caller's authority, and its budget, for as long as its task is open. */
  async bindTask(caller: KeptCaller, taskId: string): Promise<void> {
    await this.callers.put(caller, caller.expiresAt, taskId);
    const budget = caller.budgetId ? await this.rows.budget(caller.budgetId) : undefined;
    if (budget) await this.rows.putBudget(budget, taskId);
  }

  async reportSoFar(taskId: string, total: bigint): Promise<void> {
    for (const budget of await this.rows.budgetsOfTask(taskId)) {
      if (budget.finalState) continue;
      recordTotal(budget, total);
      await this.rows.putBudget(budget);
    }
  }

  /** Ends a task's budgets and the authority that was kept for it, unless they have ended. Gives the budgets. */
  async endTask(taskId: string, ending: Ending): Promise<Budget[]> {
    await this.callers.closeTask(taskId);
    const budgets = await this.rows.budgetsOfTask(taskId);
    for (const budget of budgets) await this.#end(budget, ending);
    return budgets;
  }

  /** Ends the work of a message that opened no task, or whose task had finished by its first reply. */
  async endCall({ handle, budgetId }: KeptCaller, ending: Ending, taskId?: string): Promise<Budget[]> {
    await this.callers.closeCall(handle);
    const budget = budgetId ? await this.rows.budget(budgetId) : undefined;
    if (budget) await this.#end(budget, ending, taskId);
    return budget ? [budget] : [];
  }

  /** Undoes `admit` for a message that never reached the agent. False if other work has used its money meanwhile. */
  async undo({ handle, id, budgetId }: KeptCaller, { reserved }: Admitted): Promise<boolean> {
    await this.callers.closeCall(handle);
    const budget = budgetId ? await this.rows.budget(budgetId) : undefined;
    const reservation = reserved > 0n ? budget?.reservations.findLast(({ callerId }) => callerId === id) : undefined;
    if (!budget || !reservation) return true;
    if (budget.finalState || usedOf(reservation) > 0n) return false;
    for (const name of reservation.accounts) await this.rows.settle(name, reservation.amount, 0n);
    this.settlements.push({ side: "receiver", reservation: { ...reservation, final: 0n } });
    // It keeps its place, because sends name a reservation by its index.
    reservation.amount = 0n;
    await this.rows.putBudget(budget);
    return true;
  }

  /** Records a payment of the agent's, once for each `id`. Gives what is left. */
  async spend(callerId: string, id: string, amount: bigint): Promise<bigint> {
    const budgets = await this.budgetsOf(callerId);
    for (const budget of budgets) {
      const recorded = await this.rows.recordedSpend(budget.id, id);
      if (recorded === amount) return leftOf(budget, this.nowMs);
      if (recorded !== undefined)
        throw new Refusal("ERR_INVALID_REQUEST", "id: was used for another amount; give each payment its own", {
          status: 409,
        });
    }
    const [budget] = budgets;
    if (amount > leftOf(budget, this.nowMs)) throw budgetExceeded(budget, amount, this.nowMs);
    if (!budget) return 0n;
    recordSpending(budget, amount, (reservation) => leftIn(budget, reservation, this.nowMs));
    budget.hasRecords = true;
    await this.rows.putBudget(budget);
    await this.rows.putSpend(budget.id, id, amount);
    return leftOf(budget, this.nowMs);
  }

  /**
   * Takes a send's amount out of its reservation and its class's period, and gives 0. If its token has been used before,
   * it takes nothing, and gives how often that has happened. Throws `ERR_BUDGET_EXCEEDED`.
   */
  async passOn(send: Send, period: Account | undefined): Promise<number> {
    const { source, amount } = send;
    const earlier = await this.rows.send(send.tokenId);
    if (earlier) {
      const repeats = (earlier.repeats ?? 0) + 1;
      await this.rows.putSend({ ...earlier, repeats });
      return repeats;
    }
    if (source) {
      const budget = await this.rows.budget(source.budgetId);
      const reservation = budget?.reservations[source.index];
      if (!budget || !reservation || amount > leftIn(budget, reservation, this.nowMs))
        throw budgetExceeded(budget, amount, this.nowMs);
      reservation.outstanding += amount;
      await this.rows.putBudget(budget);
    }
    if (period) await this.#charge([period], amount, amount);
    await this.rows.putSend({ ...send, account: period?.name });
    return 0;
  }

  /** Releases what a peer did not spend of a send. A second settlement of the same send changes nothing. */
  async settleSend(send: Send, cost: bigint): Promise<bigint> {
    if (send.final !== undefined) return send.final;
    // If the chain came back here, what it used under our own hop is known first hand, whatever the peer says.
    const { reserved, spent } = await this.rows.balance(send.tokenId);
    const final = smallest(cost > reserved + spent ? cost : reserved + spent, send.amount);
    const budget = send.source && (await this.rows.budget(send.source.budgetId));
    const reservation = send.source && budget?.reservations[send.source.index];
    if (budget && reservation) {
      reservation.outstanding -= send.amount;
      reservation.settled += final;
      await this.rows.putBudget(budget);
    }
    if (send.account) await this.rows.settle(send.account, send.amount, final);
    await this.rows.putSend({ ...send, final });
    if (send.amount > 0n) this.settlements.push({ side: "sender", send: { ...send, final } });
    return final;
  }

  /** The budgets of the work that came under one caller id, the one with the most left first. */
  async budgetsOf(callerId: string): Promise<Budget[]> {
    const budgets: Budget[] = [];
    for (const id of await this.callers.budgetIdsOf(callerId)) {
      const budget = await this.rows.budget(id);
      if (budget) budgets.push(budget);
    }
    return budgets.sort((a, b) => Number(leftOf(b, this.nowMs) - leftOf(a, this.nowMs)));
  }

  /** When the limited authority that a task depends on ends, if it has any. */
  async authorityEndOf(taskId: string): Promise<number | undefined> {
    const [budget] = await this.rows.budgetsOfTask(taskId);
    return budget?.reservations.length
      ? Math.max(...budget.reservations.map(({ expiresAt }) => expiresAt))
      : this.callers.limitsEndOf(taskId);
  }

  async #reserve(caller: KeptCaller, funding: Funding): Promise<Reservation | undefined> {
    const { rootTokenId, requestHash, ceiling, exact } = funding;
    const accounts = await this.#accountsOf(funding);
    if (exact !== undefined && exact > ceiling)
      throw exceeded({ limit: ceiling, spent: 0n, reserved: 0n }, exact, `the caller's limit is ${ceiling}`);
    const amount = await this.#charge(accounts, exact ?? 0n, exact ?? ceiling);
    if (amount === 0n) return undefined;
    const { id: callerId, expiresAt } = caller;
    const names = accounts.map(({ name }) => name);
    return {
      callerId,
      rootTokenId,
      requestHash,
      accounts: names,
      expiresAt,
      amount,
      spent: 0n,
      outstanding: 0n,
      settled: 0n,
    };
  }

  /** A chain that comes back is charged from our own hop onward, and that hop no longer has what was released from it. */
  async #accountsOf({ accounts, returning }: Funding): Promise<Account[]> {
    // Our own record decides whether the chain has been here, because a trusted relay could add a hop in our name.
    const send = returning && (await this.rows.send(returning.tokenId));
    if (!returning || !send) return accounts;
    return returning.accounts.map((account) =>
      account.name === send.tokenId ? { ...account, limit: smallest(account.limit, send.final) } : account,
    );
  }

  /** Reserves in every account as much as all of them have left, up to `most`. Throws if that is under `least`. */
  async #charge(accounts: readonly Account[], least: bigint, most: bigint): Promise<bigint> {
    let amount = most;
    const balances: [Account, reserved: bigint][] = [];
    for (const account of accounts) {
      const { reserved, spent } = await this.rows.balance(account.name);
      // An operator may have lowered a period's limit below what it has used.
      const left = account.limit - smallest(account.limit, reserved + spent);
      if (left < least) throw exceeded({ limit: account.limit, spent, reserved }, least, `${left} is left`);
      amount = smallest(amount, left);
      balances.push([account, reserved]);
    }
    if (amount > 0n)
      for (const [account, reserved] of balances) await this.rows.putReserved(account, reserved + amount);
    return amount;
  }

  async #end(budget: Budget, ending: Ending, taskId?: string): Promise<void> {
    if (budget.finalState) return;
    endBudget(budget, ending);
    for (const reservation of budget.reservations.filter(({ amount }) => amount > 0n)) {
      for (const name of reservation.accounts)
        await this.rows.settle(name, reservation.amount, reservation.final ?? reservation.amount);
      this.settlements.push({ side: "receiver", reservation });
    }
    await this.rows.putBudget(budget, taskId);
  }
}
