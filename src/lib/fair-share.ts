/**
 * Whether an organization that holds `held` units of a shared capacity may take one more. Alone it gets about three
 * quarters, and never the last unit, so there is always room for someone who holds none.
 */
export function withinShare(held: number, free: number): boolean {
  return held === 0 ? free > 0 : free > 1 && held < 3 * free;
}
