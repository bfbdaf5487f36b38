import { messageOf, OperatorError, Refusal } from "../../lib/errors.ts";
import { nextLoopIteration } from "../../lib/event-loop.ts";
import type { Database, Schema, Transaction, Work } from "../database.ts";
import { type Connection, PostgresFault } from "./connection.ts";
import { translateStep } from "./dialect.ts";
import type { Pool } from "./pool.ts";

/** Each unit has a savepoint, and PostgreSQL slows down for everyone while a transaction has more than 64. */
const UNITS_PER_TRANSACTION = 48;
const ENTER = "SELECT set_config('search_path', ?1, true)";
const ENTER_AND_LOCK = `${ENTER}, pg_advisory_xact_lock(hashtextextended(?1, 0))`;

interface Unit extends PromiseWithResolvers<unknown> {
  work: Work<unknown>;
}

/** Units of work that wait for the same kind of transaction. */
interface Queue {
  units: Unit[];
  begin(connection: Connection): Promise<unknown>;
  draining?: Promise<void>;
}

export function asRefusal(error: unknown): unknown {
  return error instanceof PostgresFault ? new Refusal("ERR_STATE_STORE_UNAVAILABLE", null, { cause: error }) : error;
}

/**
 * One PostgreSQL schema, with group commit. A transaction that writes holds the schema's advisory lock, so the writers
 * of all replicas take turns, and generated ids follow the order of commits. The units of work that have gathered by
 * the time the lock is granted share that transaction. Readers share a snapshot, and take no lock.
 */
export class PostgresDatabase implements Database {
  readonly isShared = true;
  readonly #writes: Queue = {
    units: [],
    begin: (connection) => Promise.all([connection.run("BEGIN"), connection.run(ENTER_AND_LOCK, this.schema)]),
  };
  readonly #reads: Queue = {
    units: [],
    begin: (connection) =>
      Promise.all([
        connection.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
        connection.run(ENTER, this.schema),
      ]),
  };
  #isClosed = false;

  constructor(
    readonly pool: Pool,
    /** Lower-case letters, digits and underscores, so that it needs no quotes. */
    readonly schema: string,
  ) {}

  /**
   * The version is read again under the lock, so of the replicas that start together only one runs each step. A replica
   * that finds it current does not wait for the lock behind the others' calls.
   */
  async migrate({ name, steps, postgres = {} }: Schema): Promise<void> {
    if ((await this.read((tx) => versionOf(tx, name)).catch(() => undefined)) === steps.length) return;
    await this.administer(async (connection) => {
      const found = await versionOf(connection, name);
      if (found === undefined) {
        await connection.script(`CREATE SCHEMA IF NOT EXISTS ${this.schema};
          CREATE TABLE formats (name TEXT PRIMARY KEY, version BIGINT NOT NULL)`);
      }
      const version = found ?? 0;
      if (version > steps.length)
        throw new OperatorError(
          `The database holds ${name} in format ${version}, from a newer release. Run that release.`,
        );
      if (version === steps.length) return;
      for (const [index, step] of steps.entries())
        if (index >= version) await connection.script(translateStep(postgres[index + 1] ?? step));
      const sql = "INSERT INTO formats VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET version = ?2";
      await connection.run(sql, name, steps.length);
    });
  }

  /** Runs an operator's work under the lock, in a transaction of its own that may take any time. Throws `OperatorError`. */
  async administer<T>(work: (connection: Connection) => Promise<T>): Promise<T> {
    try {
      return await this.pool.use(this.schema, async (connection) => {
        connection.isPatient = true;
        await this.#writes.begin(connection);
        const result = await work(connection);
        await connection.commit();
        connection.isPatient = false;
        return result;
      });
    } catch (error) {
      if (!(error instanceof PostgresFault)) throw error;
      const advice = "Check that its user may create schemas and tables, and try again.";
      const cause = messageOf(error);
      throw new OperatorError(cause.endsWith(".") ? cause : `The database cannot be used: ${cause}. ${advice}`);
    }
  }

  read<T>(work: Work<T>): Promise<T> {
    return this.#enqueue(this.#reads, work);
  }

  /** The database can restart while the sidecar goes on, so every commit is durable. */
  commit<T>(work: Work<T>): Promise<T> {
    return this.#enqueue(this.#writes, work);
  }

  commitDurably<T>(work: Work<T>): Promise<T> {
    return this.#enqueue(this.#writes, work);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await Promise.all([this.#reads.draining, this.#writes.draining]);
  }

  #enqueue<T>(queue: Queue, work: Work<T>): Promise<T> {
    if (this.#isClosed) return Promise.reject(asRefusal(new PostgresFault("the store is closed", false)));
    const unit: Unit = { work, ...Promise.withResolvers() };
    queue.units.push(unit);
    queue.draining ??= this.#drain(queue);
    return unit.promise as Promise<T>;
  }

  async #drain(queue: Queue): Promise<void> {
    while (queue.units.length > 0) {
      await nextLoopIteration();
      let units: Unit[] | undefined;
      try {
        const answers = await this.pool.use(this.schema, async (connection) => {
          await queue.begin(connection);
          units = queue.units.splice(0, UNITS_PER_TRANSACTION);
          return transact(connection, units);
        });
        for (const answer of answers) answer();
      } catch (error) {
        for (const unit of units ?? queue.units.splice(0)) unit.reject(asRefusal(error));
      }
    }
    queue.draining = undefined;
  }
}

/** The format of a store's tables: 0 if it has none, and undefined if the schema has never been used. */
async function versionOf(tx: Transaction, name: string): Promise<number | undefined> {
  // `to_regclass` could answer from a cache that predates the wait for the lock.
  const sql = `SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = current_setting('search_path')::name AND relname = 'formats'`;
  if (!(await tx.get(sql))) return undefined;
  return (await tx.get<{ version: number }>("SELECT version FROM formats WHERE name = ?", name))?.version ?? 0;
}

/** Runs the units in turn and commits. Gives the functions that tell each one its result. */
async function transact(connection: Connection, units: readonly Unit[]): Promise<(() => void)[]> {
  const answers: (() => void)[] = [];
  for (const { work, resolve, reject } of units) {
    // Not awaited, so it travels with the unit's first statement. If it fails, so does everything after it.
    if (units.length > 1) connection.run("SAVEPOINT work").catch(() => {});
    try {
      const result = await work(connection);
      answers.push(() => resolve(result));
    } catch (error) {
      answers.push(() => reject(asRefusal(error)));
      await connection.run(units.length > 1 ? "ROLLBACK TO work" : "ROLLBACK");
      if (units.length === 1) return answers;
    }
  }
  await connection.commit();
  return answers;
}
