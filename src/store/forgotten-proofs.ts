/**
 * The expiry times, in Unix seconds, of the used proofs that a store has forgotten, as ranges in ascending order. A proof
 * that expires within one is refused, in case the clock has been set back to it. A single latest time would not do: once
 * a clock that was ahead is corrected, it would refuse every proof.
 */
export type ForgottenProofs = readonly (readonly [first: number, last: number])[];

const MAX_RANGES = 64;
const JOIN_SECONDS = 10;

export const FORGOTTEN_DETAIL =
  "the receiver's clock was set back to a time whose proofs it has forgotten; it must be corrected, or pass that time";

export function isForgotten(ranges: ForgottenProofs, expiresAt: number): boolean {
  const range = ranges.findLast(([first]) => first <= expiresAt);
  return range !== undefined && expiresAt <= range[1];
}

export function withForgotten(ranges: ForgottenProofs, expiries: Iterable<number>): ForgottenProofs {
  const all = [...ranges, ...Array.from(expiries, (expiry) => [expiry, expiry] as const)].sort((a, b) => a[0] - b[0]);
  const joined: [number, number][] = [];
  for (const [first, last] of all) {
    const previous = joined.at(-1);
    if (previous && first <= previous[1] + JOIN_SECONDS) previous[1] = Math.max(previous[1], last);
    else joined.push([first, last]);
  }
  while (joined.length > MAX_RANGES) closeOneGap(joined);
  return joined;
}

/** Closes the gap that is smallest for its age. The gap that a jump of the clock left, and in which the true time lies, stays. */
function closeOneGap(ranges: [number, number][]): void {
  const at = (index: number): [number, number] => ranges[index] as [number, number];
  const newest = at(ranges.length - 1)[1];
  const shares = ranges.slice(1).map(([first], index) => (first - at(index)[1]) / (newest - at(index)[1]));
  const index = shares.indexOf(Math.min(...shares));
  ranges.splice(index, 2, [at(index)[0], at(index + 1)[1]]);
}
