import type { SqlValue, Transaction } from "./database.ts";

/** Each size of batch has statements of its own, which an engine prepares and keeps. */
const MAX_ITEMS = 32;

/** A function such as `Database.commit`. */
type Runner = <T>(work: (tx: Transaction) => Promise<T>) => Promise<T>;

/**
 * Turns an operation on a list into an operation on one item. The items that arrive before a unit of work has its turn
 * join that unit, so a busy sidecar makes a few statements for many calls. `work` gives one result for each item.
 */
export function batched<Item, Result>(
  run: Runner,
  work: (tx: Transaction, items: Item[]) => Promise<Result[]>,
): (item: Item) => Promise<Result> {
  let open: { items: Item[]; results: Promise<Result[]>; isToBlame: boolean } | undefined;
  const begin = (item: Item): NonNullable<typeof open> => {
    const batch = { items: [item], results: Promise.resolve<Result[]>([]), isToBlame: false };
    const close = (): void => {
      if (open === batch) open = undefined;
    };
    open = batch;
    batch.results = run(async (tx) => {
      close();
      batch.isToBlame = true;
      const results = await work(tx, batch.items);
      batch.isToBlame = false;
      return results;
    }).finally(close);
    return batch;
  };
  return async (item) => {
    const index = open && open.items.length < MAX_ITEMS ? open.items.push(item) - 1 : 0;
    const batch = open && index > 0 ? open : begin(item);
    try {
      return (await batch.results)[index] as Result;
    } catch (error) {
      // One caller's item must not fail the others. Work that threw has left nothing behind, so each can try alone.
      if (!batch.isToBlame || batch.items.length === 1) throw error;
      return (await run((tx) => work(tx, [item])))[0] as Result;
    }
  };
}

/** The parameters for a list of values, as in `IN (?, ?)`. */
export function marks(values: readonly SqlValue[]): string {
  return `(${values.map(() => "+?").join(", ")})`;
}

/** The parameters for the rows of an INSERT, as in `VALUES (?, ?), (?, ?)`. */
export function rowMarks(rows: readonly (readonly SqlValue[])[]): string {
  return rows.map(marks).join(", ");
}
