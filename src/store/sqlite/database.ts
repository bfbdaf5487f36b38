import { type Database, SQLiteError, type SQLQueryBindings, type Statement } from "bun:sqlite";
import { closeSync, fdatasync, openSync } from "node:fs";
import { promisify } from "node:util";
import { OperatorError, Refusal } from "../../lib/errors.ts";
import { explainStateError, openInMemory, openOwned } from "./open.ts";

const BACKGROUND_SYNC_MS = 500;

const syncFile = promisify(fdatasync);

function unavailable(cause: unknown): Refusal {
  return new Refusal("ERR_STATE_STORE_UNAVAILABLE", null, { cause });
}

/**
 * A SQLite database with group commit. Work runs at once, inside a transaction that everything in this turn of the
 * event loop shares. The log is synced on another thread, so a slow disk delays only those who wait for it.
 */
export class Store {
  readonly #database: Database;
  readonly #logFd: number | undefined;
  readonly #onRollback: (() => void)[] = [];
  #batch: PromiseWithResolvers<void> | undefined;
  #commits = 0;
  #syncedCommits = 0;
  #syncing: Promise<void> | undefined;
  #syncFailed = false;
  #closing: Promise<void> | undefined;
  #backgroundSync: ReturnType<typeof setTimeout> | undefined;

  private constructor(
    database: Database,
    /** Undefined for a store in memory. */
    readonly path: string | undefined,
  ) {
    this.#database = database;
    this.#logFd = path === undefined ? undefined : openSync(`${path}-wal`, "r+");
  }

  static open(path: string): Store {
    return new Store(openOwned(path), path);
  }

  static inMemory(maxBytes: number): Store {
    return new Store(openInMemory(maxBytes), undefined);
  }

  /** Brings one module's tables up to date. Step n makes format version n, so released steps never change. */
  migrate(name: string, steps: readonly string[]): void {
    try {
      const version = this.query<{ version: number }>("SELECT version FROM formats WHERE name = ?").get(name)?.version;
      if (version === steps.length) return;
      if (version !== undefined && version > steps.length) {
        throw new OperatorError(
          `${this.path} holds ${name} in format ${version}, from a newer release. Run that release.`,
        );
      }
      this.#commitBatch();
      this.#database.transaction(() => {
        for (const step of steps.slice(version ?? 0)) this.#database.run(step);
        this.query("REPLACE INTO formats VALUES (?, ?)").run(name, steps.length);
      })();
    } catch (error) {
      throw explainStateError(this.path ?? "memory", error);
    }
  }

  /** With a join, an order or a limit, SQLite may plan again for every value of a `?`. Written `+?`, it plans once. */
  query<Row = never>(sql: string): Statement<Row, SQLQueryBindings[]> {
    return this.#database.prepare<Row, SQLQueryBindings[]>(sql);
  }

  /** For a module that keeps in memory something it derived from its rows. */
  onRollback(listener: () => void): void {
    this.#onRollback.push(listener);
  }

  /** Runs queries. What they see may not be on disk yet; use `durably` to tell anyone about it. */
  read<T>(work: () => T): T {
    if (this.#closing) throw unavailable(new Error("the store is closed"));
    try {
      return work();
    } catch (error) {
      if (!(error instanceof SQLiteError)) throw error;
      this.#rollBack(error);
      throw unavailable(error);
    }
  }

  /** Runs `work` now, in the shared transaction. It must make its own checks before its first change. */
  write<T>(work: () => T): T {
    return this.read(() => {
      if (!this.#batch) {
        this.#database.run("BEGIN");
        this.#batch = Promise.withResolvers();
        this.#batch.promise.catch(() => {});
        setImmediate(() => this.#commitBatch());
      }
      return work();
    });
  }

  /** Resolves once all that `work` wrote or saw would survive `kill -9`. It is synced within a second. */
  async commit<T>(work: () => T): Promise<T> {
    const result = this.write(work);
    await this.#batch?.promise;
    return result;
  }

  /** Resolves once all that `work` wrote or saw would survive a power cut. */
  async durably<T>(work: () => T): Promise<T> {
    const result = await this.commit(work);
    await this.#sync();
    return result;
  }

  /** Gives up the file. Later work is refused. */
  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    this.#commitBatch();
    await this.#sync().catch(() => {});
    clearTimeout(this.#backgroundSync);
    if (this.#logFd !== undefined) closeSync(this.#logFd);
    // Without `true`, the connection and its lock last for as long as any module's prepared statement does.
    this.#database.close(true);
  }

  #commitBatch(): void {
    const batch = this.#batch;
    if (!batch) return;
    try {
      this.#database.run("COMMIT");
    } catch (error) {
      this.#rollBack(error);
      return;
    }
    this.#batch = undefined;
    this.#commits++;
    batch.resolve();
    this.#backgroundSync ??= setTimeout(() => {
      this.#backgroundSync = undefined;
      this.#sync().catch(() => {});
    }, BACKGROUND_SYNC_MS).unref();
  }

  #rollBack(cause: unknown): void {
    const batch = this.#batch;
    if (!batch) return;
    this.#batch = undefined;
    batch.reject(unavailable(cause));
    if (this.#database.inTransaction) this.#database.run("ROLLBACK");
    for (const listener of this.#onRollback) listener();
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
        this.#commitBatch();
        this.#database.run("PRAGMA wal_checkpoint(TRUNCATE)");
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
