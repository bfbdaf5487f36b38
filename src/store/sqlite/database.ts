import { type Database as Connection, SQLiteError, type Statement } from "bun:sqlite";
import { closeSync, fdatasync, openSync } from "node:fs";
import { promisify } from "node:util";
import { OperatorError, Refusal } from "../../lib/errors.ts";
import { fileStamp } from "../../lib/files.ts";
import type { Database, Schema, SqlValue, Transaction, Work } from "../database.ts";
import {
  AUTOMATIC_CHECKPOINTS,
  explainStateError,
  isCorruption,
  markDamaged,
  openInMemory,
  openOwned,
  pragma,
} from "./open.ts";

const BACKGROUND_SYNC_MS = 500;
/** Free pages are given back this many (4 MiB) at a time. As many are kept, since new rows will need them. */
const SHRINK_PAGES = 1024;
const syncFile = promisify(fdatasync);
/** The `fileStamp` of each file as this process closed it. While it is the same, the file need not be checked again. */
const closedAs = new Map<string, string>();

function unavailable(cause: unknown): Refusal {
  return new Refusal("ERR_STATE_STORE_UNAVAILABLE", null, { cause });
}

/**
 * SQLite with group commit. Units of work take turns, each under a savepoint, inside one transaction that is committed
 * at the next iteration of the event loop. The log is synced on another thread, so a slow disk delays only those who
 * wait for it.
 */
export class SqliteDatabase implements Database {
  readonly isShared = false;
  /** Whether SQLite has met damage since the file was opened. */
  isCorrupt = false;
  readonly #logFd: number | undefined;
  readonly #statements = new Map<string, Statement>();
  /** The work that waits for its turn. Undefined while nothing runs. */
  #queue: (() => void)[] | undefined;
  #batch: PromiseWithResolvers<void> | undefined;
  /** How many transactions have changed a row, and how many rows the connection had changed after the last of them. */
  #commits = 0;
  #changedRows = 0;
  #syncedCommits = 0;
  #syncing: Promise<void> | undefined;
  #syncFailed = false;
  #pauses = 0;
  #closing: Promise<void> | undefined;
  #backgroundSync: ReturnType<typeof setTimeout> | undefined;

  readonly #tx: Transaction = {
    get: async <Row>(sql: string, ...values: SqlValue[]) => (this.#prepared(sql).get(...values) ?? undefined) as Row,
    all: async <Row>(sql: string, ...values: SqlValue[]) => this.#prepared(sql).all(...values) as Row[],
    run: async (sql, ...values) => this.#prepared(sql).run(...values).changes,
  };

  private constructor(
    private readonly connection: Connection,
    /** Undefined for a database in memory. */
    readonly path: string | undefined,
  ) {
    this.#logFd = path === undefined ? undefined : openSync(`${path}-wal`, "r+");
  }

  static open(path: string): SqliteDatabase {
    return new SqliteDatabase(openOwned(path, closedAs.get(path) === fileStamp(path)), path);
  }

  static inMemory(maxBytes: number): SqliteDatabase {
    return new SqliteDatabase(openInMemory(maxBytes), undefined);
  }

  async migrate({ name, steps }: Schema): Promise<void> {
    const sql = "SELECT version FROM formats WHERE name = ?";
    try {
      const { version = 0 } = (await this.read((tx) => tx.get<{ version: number }>(sql, name))) ?? {};
      if (version > steps.length) {
        throw new OperatorError(
          `${this.path} holds ${name} in format ${version}, from a newer release. Run that release.`,
        );
      }
      if (version === steps.length) return;
      await this.commit((tx) => {
        for (const step of steps.slice(version)) this.connection.run(step);
        return tx.run("REPLACE INTO formats VALUES (?, ?)", name, steps.length);
      });
    } catch (error) {
      throw explainStateError(this.path ?? "memory", error instanceof Refusal ? error.cause : error);
    }
  }

  read<T>(work: Work<T>): Promise<T> {
    return this.#closing ? Promise.reject(unavailable(new Error("the store is closed"))) : this.#inTurn(work);
  }

  async commit<T>(work: Work<T>): Promise<T> {
    let committed: Promise<void> | undefined;
    const result = await this.read(async (tx) => {
      committed = this.#joinBatch();
      this.#prepared("SAVEPOINT work").run();
      try {
        return await work(tx);
      } catch (error) {
        if (this.connection.inTransaction) this.#prepared("ROLLBACK TO work").run();
        throw error;
      } finally {
        if (this.connection.inTransaction) this.#prepared("RELEASE work").run();
      }
    });
    await committed;
    return result;
  }

  async commitDurably<T>(work: Work<T>): Promise<T> {
    const result = await this.commit(work);
    await this.#sync();
    return result;
  }

  /**
   * Moves all that is committed from the log into the main file, and runs `next` before any other work has a turn. It
   * does neither once the database is closing.
   */
  async checkpoint(next: () => Promise<void>): Promise<void> {
    if (!this.#closing) await this.#inTurn(() => this.#checkpointNow(next));
  }

  /** Gives the space of removed rows back to the file system, a little in each turn. */
  async shrink(): Promise<void> {
    const isDue = async (): Promise<boolean> =>
      this.#pauses === 0 &&
      pragma(this.connection, "auto_vacuum") !== 0 &&
      pragma(this.connection, "freelist_count") > 2 * SHRINK_PAGES;
    if (!(await this.read(isDue))) return;
    do await this.commit((tx) => tx.all(`PRAGMA incremental_vacuum(${SHRINK_PAGES})`));
    while (await this.read(isDue));
    await this.emptyLog();
  }

  /** Gives the log's space back to the file system, unless a backup needs the main file as it is. */
  async emptyLog(): Promise<void> {
    await this.read(async () => this.#pauses === 0 && this.#checkpointNow());
  }

  /** Keeps the main file as it is until the returned function is called. Meanwhile the log only grows. */
  pauseCheckpoints(): () => void {
    if (this.#pauses++ === 0) this.connection.run("PRAGMA wal_autocheckpoint = 0");
    return () => {
      if (--this.#pauses === 0 && !this.#closing) this.connection.run(AUTOMATIC_CHECKPOINTS);
    };
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    await this.#commitBatch();
    await this.#sync().catch(() => {});
    clearTimeout(this.#backgroundSync);
    if (this.#logFd !== undefined) closeSync(this.#logFd);
    // Without `true`, the connection and its lock last for as long as any prepared statement does.
    this.connection.close(true);
    if (this.path && !this.isCorrupt) closedAs.set(this.path, fileStamp(this.path));
  }

  #prepared(sql: string): Statement {
    return this.#statements.getOrInsertComputed(sql, this.#prepare);
  }

  readonly #prepare = (sql: string): Statement => this.connection.prepare(sql);

  /** Runs `work` when no other is running. A fault of SQLite fails everything that shares the transaction. */
  async #inTurn<T>(work: Work<T>): Promise<T> {
    const queue = this.#queue;
    if (queue) await new Promise<void>((resolve) => queue.push(resolve));
    else this.#queue = [];
    try {
      return await work(this.#tx);
    } catch (error) {
      if (!(error instanceof SQLiteError)) throw error;
      this.isCorrupt ||= isCorruption(error);
      if (this.isCorrupt && this.path) markDamaged(this.path);
      this.#batch?.reject(unavailable(error));
      this.#batch = undefined;
      if (this.connection.inTransaction) this.connection.run("ROLLBACK");
      throw unavailable(error);
    } finally {
      const next = this.#queue?.shift();
      if (next) next();
      else this.#queue = undefined;
    }
  }

  /** Resolves when the shared transaction, which this begins if need be, is committed. */
  #joinBatch(): Promise<void> {
    if (!this.#batch) {
      this.#prepared("BEGIN").run();
      this.#batch = Promise.withResolvers();
      this.#batch.promise.catch(() => {});
      setImmediate(() => this.#commitBatch());
    }
    return this.#batch.promise;
  }

  /** Never rejects, because a failure goes to those who wait for the batch. */
  #commitBatch(): Promise<void> {
    return this.#inTurn(async () => this.#endBatch()).catch(() => {});
  }

  #endBatch(): void {
    if (!this.#batch) return;
    this.#prepared("COMMIT").run();
    this.#batch.resolve();
    this.#batch = undefined;
    // Work that only read has put nothing in the log. It still waits for the sync of earlier commits, which it may have seen.
    const { rows } = this.#prepared("SELECT total_changes() AS rows").get() as { rows: number };
    if (rows === this.#changedRows) return;
    this.#changedRows = rows;
    this.#commits++;
    this.#backgroundSync ??= setTimeout(() => {
      this.#backgroundSync = undefined;
      this.#sync().catch(() => {});
    }, BACKGROUND_SYNC_MS).unref();
  }

  async #checkpointNow(next?: () => Promise<void>): Promise<void> {
    this.#endBatch();
    this.connection.run("PRAGMA wal_checkpoint(TRUNCATE)");
    await next?.();
  }

  async #sync(): Promise<void> {
    if (this.#logFd === undefined) return;
    for (const wanted = this.#commits; this.#syncedCommits < wanted; ) {
      this.#syncing ??= this.#syncLog(this.#logFd).finally(() => {
        this.#syncing = undefined;
      });
      await this.#syncing;
    }
  }

  async #syncLog(fd: number): Promise<void> {
    try {
      if (this.#syncFailed) {
        // After a failed sync the kernel may drop the pages, and a second one would not write them. Copy them out.
        await this.#inTurn(() => this.#checkpointNow());
        this.#syncFailed = false;
      }
      const commits = this.#commits;
      await syncFile(fd);
      this.#syncedCommits = commits;
    } catch (error) {
      this.#syncFailed = true;
      throw unavailable(error);
    }
  }
}
