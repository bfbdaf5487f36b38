import { Refusal } from "../lib/errors.ts";
import { isExactNumber } from "../lib/json/exact.ts";

export type Predicates = ReadonlyMap<string, string>;

const REGISTRY = new Set(
  `account action amount amount_max amount_min assessed_damage_amount assessment_outcome beneficiary
  beneficiary_account beneficiary_class claim_ref composite_conflict_minerals_clear composite_esg_scope3_co2e_kg_total
  composite_payout_amount composite_payout_total composite_units_total conflict_minerals_clear currency data_scope
  esg_scope3_co2e_kg hours human_authorization_class max_authority_amount min_account_age_days originator_reference
  payout_amount program_reference purpose quantity_units reporting_quarter scope surveyor_findings task_ref
  unit_price_usd valid_from valid_until`.split(/\s+/),
);

/** The names that the sidecar enforces, and which way each may move along a chain. */
const ENFORCED: ReadonlyMap<string, "down" | "up"> = new Map([
  ["amount_max", "down"],
  ["amount_min", "up"],
  ["valid_from", "up"],
  ["valid_until", "down"],
]);

const LARGEST_INTEGER = "9223372036854775807";

export const TASK_REF_RULE = "1 to 256 printable ASCII characters, without a comma, a colon or surrounding spaces";

/** Compares canonical decimals of any size. */
function less(a: string, b: string): boolean {
  return a.length === b.length ? a < b : a.length < b.length;
}

export function isEnforced(name: string): boolean {
  return ENFORCED.has(name);
}

/** Whether `next` allows more than `current` does, for an enforced name. */
export function widens(name: string, current: string, next: string): boolean {
  return ENFORCED.get(name) === "down" ? less(current, next) : less(next, current);
}

export function isTaskRef(text: string): boolean {
  return /^(?! )[ -~]{1,256}(?<! )$/.test(text) && !/[,:]/.test(text);
}

/** Why a predicate cannot go into a token, if it cannot. The reason never quotes the value. */
export function predicateProblem(name: string, value: string): string | undefined {
  if (!REGISTRY.has(name)) return "is not a registered predicate name";
  if (!isEnforced(name)) {
    return value && !/[,:]/.test(value) && value.isWellFormed() ? undefined : "must be text without a comma or a colon";
  }
  const isInteger = /^(0|[1-9]\d*)$/.test(value) && !less(LARGEST_INTEGER, value);
  if (isInteger) return undefined;
  const units = name.startsWith("amount") ? "; amounts count minor units, such as 49999 cents for 499.99" : "";
  return `must be a whole number from 0 to ${LARGEST_INTEGER}${units}`;
}

/** Reads predicates as an agent writes them in JSON. `refuse` builds the error to throw from a reason. */
export function predicatesFromJson(
  entries: Iterable<readonly [string, unknown]>,
  refuse: (reason: string) => Error,
): Map<string, string> {
  const predicates = new Map<string, string>();
  for (const [name, given] of entries) {
    const literal = isExactNumber(given) ? given.rawJSON : typeof given === "number" ? String(given) : "";
    const value =
      typeof given === "string"
        ? given
        : /^-?\d+$/.test(literal) || (literal && isEnforced(name))
          ? literal
          : undefined;
    const problem = value === undefined ? "must be a string or an integer" : predicateProblem(name, value);
    if (value === undefined || problem) throw refuse(`${/^\w{1,64}$/.test(name) ? name : "a predicate"} ${problem}`);
    predicates.set(name, value);
  }
  return predicates;
}

export function decodePredicates(text: string): Predicates {
  const predicates = new Map<string, string>();
  for (const pair of text ? text.split(",") : []) {
    const colon = pair.indexOf(":");
    const [name, value] = [pair.slice(0, colon), pair.slice(colon + 1)];
    if (colon < 1) throw new Refusal("ERR_TOKEN_FORMAT", "a predicate is not name:value");
    if (!REGISTRY.has(name)) throw new Refusal("ERR_UNKNOWN_PREDICATE", /^\w{1,64}$/.test(name) ? name : null);
    const problem = predicates.has(name) ? "appears twice in one caveat" : predicateProblem(name, value);
    if (problem) throw new Refusal("ERR_TOKEN_FORMAT", `${name} ${problem}`);
    predicates.set(name, value);
  }
  return predicates;
}

export function encodePredicates(predicates: Predicates): string {
  return [...predicates.keys()]
    .sort()
    .map((name) => `${name}:${predicates.get(name)}`)
    .join(",");
}
