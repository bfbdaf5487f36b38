export type SqlValue = string | number | bigint | Uint8Array | null;

/**
 * The tables of one store. Step n of `steps` makes version n of its format, so a released step never changes. Steps use
 * the types INTEGER, TEXT and BLOB, in capitals, which `postgres/dialect.ts` translates.
 */
export interface Schema {
  name: string;
  steps: readonly string[];
  /** By version, the steps that PostgreSQL needs in another form, such as those with triggers. */
  postgres?: Readonly<Record<number, string>>;
}

/**
 * Why a store on another machine failed. `isPassing` says that it may work again by itself, as after a restart.
 * `mayHaveCommitted` says that it failed while it was committing, so that the work may be stored after all.
 */
export class StoreFault extends Error {
  constructor(
    message: string,
    readonly isPassing: boolean = true,
    readonly mayHaveCommitted: boolean = false,
  ) {
    super(message);
  }
}

/**
 * Runs statements inside one unit of work. Parameters are written `?` or `?1`. With a join, an order or a limit, SQLite
 * may plan again for every value of a `?`; written `+?`, it plans once.
 */
export interface Transaction {
  get<Row>(sql: string, ...values: SqlValue[]): Promise<Row | undefined>;
  all<Row>(sql: string, ...values: SqlValue[]): Promise<Row[]>;
  /** Resolves to the number of rows changed. */
  run(sql: string, ...values: SqlValue[]): Promise<number>;
}

export type Work<T> = (tx: Transaction) => Promise<T>;

/**
 * All that a store needs from an engine. Each unit of work runs as if it were alone, and leaves nothing behind if it
 * throws. It must await nothing but its own statements. A fault of the engine is `ERR_STATE_STORE_UNAVAILABLE`. After
 * such a fault the work may still have been committed, if it was only the answer that was lost.
 */
export interface Database {
  /** Whether other processes change the same tables, so that this one does not hear of every change. */
  readonly isShared: boolean;
  /** Brings a store's tables up to date. Throws `OperatorError`. */
  migrate(schema: Schema): Promise<void>;
  /** It must not write. What it sees may not be on disk yet, so use `commitDurably` for anything that a caller is told. */
  read<T>(work: Work<T>): Promise<T>;
  /** Resolves once all that `work` wrote or saw would survive `kill -9`. It is synced to disk within a second. */
  commit<T>(work: Work<T>): Promise<T>;
  /** Resolves once all that `work` wrote or saw would survive a power cut. */
  commitDurably<T>(work: Work<T>): Promise<T>;
  /** Finishes the work that has begun, and refuses later work. */
  close(): Promise<void>;
}
