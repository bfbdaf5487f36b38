import { isExactNumber } from "../lib/json/exact.ts";
import type { Limits } from "./limits.ts";
import { type Predicates, predicateProblem } from "./predicates.ts";

export const AMOUNT_RULE = "a whole number of minor units, such as 49999 cents for 499.99";

/** An amount as a decimal string, or as a JSON integer. */
export function parseAmount(value: unknown): bigint | undefined {
  const text = isExactNumber(value) ? value.rawJSON : Number.isSafeInteger(value) ? String(value) : value;
  return typeof text === "string" && !predicateProblem("amount_max", text) ? BigInt(text) : undefined;
}

export function amountIn(predicates: Predicates | undefined): bigint | undefined {
  const text = predicates?.get("amount_max");
  return text === undefined ? undefined : BigInt(text);
}

/** What a chain may spend. An amount that only a relay set is nobody's grant, so it does not count. */
export function grantedAmount({ predicates, relayed }: Limits): bigint | undefined {
  return relayed.has("amount_max") ? undefined : amountIn(predicates);
}

/** Whether anything is limited but the time and the task. */
export function setsLimits(predicates: Predicates | undefined): boolean {
  for (const name of predicates?.keys() ?? []) {
    if (name !== "valid_from" && name !== "valid_until" && name !== "task_ref") return true;
  }
  return false;
}
