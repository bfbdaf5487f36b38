import { Refusal } from "../lib/errors.ts";

// The arithmetic of one budget. Amounts are whole minor units.

/** What one message brought to a budget. */
export interface Reservation {
  /** The id of the caller that it came from; see `KeptCaller.id`. */
  callerId: string;
  /** Absent for a caller without a chain. */
  rootTokenId?: string;
  requestHash: string;
  /** The ledger's accounts that it is charged to. */
  accounts: string[];
  /** Nothing more can be taken from it after this, in Unix milliseconds. */
  expiresAt: number;
  amount: bigint;
  /** What the agent itself has recorded as spent. */
  spent: bigint;
  /** What was passed on and has no receipt yet. */
  outstanding: bigint;
  /** What was passed on and, by its receipts, spent. */
  settled: bigint;
  /** What it cost in the end, once its work has ended. The rest was released. */
  final?: bigint;
}

/** The money of one piece of work: a task, or a single message that opened none. */
export interface Budget {
  id: string;
  reservations: Reservation[];
  /** How the work ended, once it has. */
  finalState?: string;
  /** After this nothing can be spent or passed on. Work that ends without a report stays unclosed. */
  isClosed?: boolean;
  /** Whether the agent has used the spend route. */
  hasRecords?: boolean;
  /** The caller sent `aac/spent` itself. An agent may copy metadata into its reply, so that is then no report. */
  ignoresMetadata?: boolean;
  /** Another message came under one of its tokens, so the agent's records cannot be told apart. Nothing is released. */
  isShared?: boolean;
}

/** How a piece of work ended, and what the agent said that it spent. */
export interface Ending {
  state: string;
  /** Stated to the sidecar directly. */
  spent?: bigint;
  /** Stated in the metadata of the final message or task. */
  spentInMetadata?: bigint;
  /** The work goes on in the background, as after a native `forward`, so nothing may be released. */
  goesOn?: boolean;
}

export function smallest(first: bigint, ...others: (bigint | undefined)[]): bigint {
  return others.reduce<bigint>((least, amount) => (amount !== undefined && amount < least ? amount : least), first);
}

export function sum<T>(items: readonly T[], amountOf: (item: T) => bigint): bigint {
  return items.reduce((total, item) => total + amountOf(item), 0n);
}

export function usedOf({ spent, outstanding, settled }: Reservation): bigint {
  return spent + outstanding + settled;
}

/** What can still be taken from one reservation. */
export function leftIn(budget: Budget, reservation: Reservation, nowMs: number): bigint {
  return budget.isClosed || nowMs >= reservation.expiresAt ? 0n : reservation.amount - usedOf(reservation);
}

export function leftOf(budget: Budget | undefined, nowMs: number): bigint {
  return budget ? sum(budget.reservations, (reservation) => leftIn(budget, reservation, nowMs)) : 0n;
}

/** Records up to `amount` as spent, from the oldest reservation on, as far as `roomIn` allows. */
export function recordSpending(budget: Budget, amount: bigint, roomIn: (reservation: Reservation) => bigint): void {
  let rest = amount;
  for (const reservation of budget.reservations) {
    const taken = smallest(rest, roomIn(reservation));
    reservation.spent += taken;
    rest -= taken;
  }
}

/** Records what an agent reports as its own total, which includes whatever it recorded or reported earlier. */
export function recordTotal(budget: Budget, total: bigint): void {
  const unrecorded = total - sum(budget.reservations, (reservation) => reservation.spent);
  if (unrecorded > 0n) recordSpending(budget, unrecorded, (reservation) => reservation.amount - usedOf(reservation));
}

/** Ends the work, and sets what each reservation cost. Without a report, that is all of it. */
export function endBudget(budget: Budget, { state, spent, spentInMetadata, goesOn }: Ending): void {
  const report = spent ?? (budget.ignoresMetadata ? undefined : spentInMetadata);
  recordTotal(budget, report ?? 0n);
  budget.finalState = state;
  budget.isClosed = !goesOn && (report !== undefined || budget.hasRecords === true);
  for (const reservation of budget.reservations) {
    reservation.final = budget.isClosed && !budget.isShared ? usedOf(reservation) : reservation.amount;
  }
}

export function budgetExceeded(budget: Budget | undefined, requested: bigint, nowMs: number): Refusal {
  const reservations = budget?.reservations ?? [];
  const figures = {
    limit: sum(reservations, ({ amount }) => amount),
    spent: sum(reservations, ({ spent, settled }) => spent + settled),
    reserved: sum(reservations, ({ outstanding }) => outstanding),
  };
  const left = leftOf(budget, nowMs);
  if (budget?.isClosed)
    return exceeded(figures, requested, "the work has ended, and what it did not spend was released");
  if (left >= requested) return exceeded(figures, requested, "one send can pass on only what one message brought");
  return exceeded(figures, requested, `${left} is left`);
}

export function exceeded(
  { limit, spent, reserved }: Record<"limit" | "spent" | "reserved", bigint>,
  requested: bigint,
  reason: string,
): Refusal {
  const budget = {
    limit: String(limit),
    spent: String(spent),
    reserved: String(reserved),
    requested: String(requested),
  };
  return new Refusal("ERR_BUDGET_EXCEEDED", `${requested} was asked for, but ${reason}`, { budget, undelivered: true });
}
