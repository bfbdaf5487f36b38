import { dirname } from "node:path";
import type { ReplayGuard } from "../authority/replay.ts";
import { LocalFeed, SharedFeed, type TaskFeed } from "../backends/hosted/task-feed.ts";
import { siteConfigOf } from "../config/agent-config.ts";
import type { Config } from "../config/load.ts";
import type { StatePaths } from "../config/state-paths.ts";
import { systemRoots } from "../http/client.ts";
import { type Clock, unixSeconds } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import type { ClockRecord } from "../store/clock-record.ts";
import type { Database } from "../store/database.ts";
import { type Leases, LocalLeases } from "../store/leases.ts";
import type { PostgresDatabase } from "../store/postgres/database.ts";
import { LEASES_SCHEMA, PostgresLeases } from "../store/postgres/leases.ts";
import { PostgresReplay } from "../store/postgres/replay.ts";
import { prepareStateFolder } from "../store/private-paths.ts";
import type { RateCounts } from "../store/rate-counts.ts";
import { RATE_COUNTS_SCHEMA, SqlRateCounts } from "../store/rate-counts-sql.ts";
import { bootId, ReplayJournal } from "../store/replay-journal.ts";
import { MemoryReplay } from "../store/replay-memory.ts";
import { SqliteDatabase } from "../store/sqlite/database.ts";
import { stateFileProblem } from "../store/sqlite/open.ts";
import { TASK_UPDATES_SCHEMA, TaskUpdateLog } from "../store/task-updates.ts";
import { Valkey } from "../store/valkey/client.ts";
import { ValkeyRateCounts } from "../store/valkey/rate-counts.ts";
import { ValkeyReplay } from "../store/valkey/replay.ts";
import type { Log } from "../telemetry/log.ts";

const MEMORY_STATE_BYTES = 64 * 1024 * 1024;

/** All that differs between a sidecar on SQLite and a replica on PostgreSQL. An agent's stores are built on it. */
export interface Engines {
  database: Database;
  /** For the outcomes of sends, if the agent may send. On SQLite it is a file of its own. */
  outcomes: Database | undefined;
  leases: Leases;
  feed: TaskFeed;
  /** Where it is configured, it keeps the used proofs and the rate counts on either engine. */
  valkey: Valkey | undefined;
  replay: ReplayGuard;
  rateCounts: RateCounts;
  /** Forgets what has expired in the engine's own tables. */
  sweep(): Promise<void>;
}

interface Surroundings {
  /** The agent's newest configuration. */
  config(): Config;
  servedSince?: number;
  /** Counts messages where no server does. */
  localRateCounts: RateCounts;
  clockRecord: ClockRecord;
  log: Log;
  clock: Clock;
}

type Counting = Pick<Engines, "valkey" | "replay" | "rateCounts">;

/** Closes the databases of an agent that could not be opened, and then throws the error. */
export async function closeAfter(error: unknown, databases: readonly (Database | undefined)[]): Promise<never> {
  await Promise.allSettled(databases.map((database) => database?.close()));
  throw error;
}

export async function openSqlite(paths: StatePaths, surroundings: Surroundings): Promise<Engines> {
  prepareFolder(paths, surroundings.config().sidecar.state_dir);
  const outcomes = paths.outcomes ? SqliteDatabase.open(paths.outcomes) : undefined;
  let database: SqliteDatabase | undefined;
  try {
    database = paths.working ? SqliteDatabase.open(paths.working) : SqliteDatabase.inMemory(MEMORY_STATE_BYTES);
    return await sqliteEngines(database, outcomes, paths, surroundings);
  } catch (error) {
    return closeAfter(error, [outcomes, database]);
  }
}

async function sqliteEngines(
  database: SqliteDatabase,
  outcomes: SqliteDatabase | undefined,
  paths: StatePaths,
  surroundings: Surroundings,
): Promise<Engines> {
  const { config, clock } = surroundings;
  const counting = inValkey(surroundings) ?? {
    valkey: undefined,
    replay: new MemoryReplay({
      maxEntries: config().replay_protection.memory_max_entries,
      isShared: () => config().access !== undefined,
      mayHaveLost: (issuedAtMs) => surroundings.clockRecord.mayHaveLostProof(issuedAtMs),
      journal: paths.working
        ? await ReplayJournal.open(database, bootId(), unixSeconds(clock), surroundings.servedSince)
        : undefined,
      clock,
    }),
    rateCounts: surroundings.localRateCounts,
  };
  const sweep = async (): Promise<void> => void (await Promise.all([database.shrink(), outcomes?.shrink()]));
  return { database, outcomes, leases: new LocalLeases(), feed: new LocalFeed(), ...counting, sweep };
}

export async function openPostgres(database: PostgresDatabase, surroundings: Surroundings): Promise<Engines> {
  const { config, clock } = surroundings;
  for (const schema of [LEASES_SCHEMA, RATE_COUNTS_SCHEMA, TASK_UPDATES_SCHEMA]) await database.migrate(schema);
  const [leases, updates] = [new PostgresLeases(database), new TaskUpdateLog(database)];
  const rateCounts = new SqlRateCounts(database, clock);
  const elsewhere = inValkey(surroundings);
  const replay = elsewhere
    ? void (await PostgresReplay.endEpoch(database))
    : await PostgresReplay.open(database, clock, surroundings.servedSince);
  return {
    database,
    outcomes: config().a2a?.egress_idempotency && database,
    leases,
    feed: new SharedFeed(updates, clock),
    ...(elsewhere ?? { valkey: undefined, replay: replay as PostgresReplay, rateCounts }),
    async sweep() {
      await Promise.all([
        replay?.sweep(),
        leases.sweep(),
        rateCounts.sweep(),
        updates.sweep(surroundings.clockRecord.time),
      ]);
    },
  };
}

function inValkey(surroundings: Surroundings): Counting | undefined {
  const { config, log, clock } = surroundings;
  const valkey = valkeyOf(config, log);
  const quarantineMs = config().replay_protection.cold_start_quarantine_seconds * 1000;
  return (
    valkey && {
      valkey,
      replay: new ValkeyReplay(valkey, { quarantineMs, clock, site: siteConfigOf(config()).agent.spiffe_id }),
      rateCounts: new ValkeyRateCounts(valkey),
    }
  );
}

/** A client that is not started yet, or undefined if the configuration names no server. */
export function valkeyOf(newest: () => Config, log: Log): Valkey | undefined {
  const { replay_protection: settings, agent } = newest();
  if (settings.backend !== "valkey" || !settings.url) return undefined;
  const options = {
    url: settings.url,
    ca: () => newest().sidecar.tls_ca_file?.content ?? systemRoots(),
    connectTimeoutMs: settings.connect_timeout_ms,
    operationTimeoutMs: settings.operation_timeout_ms,
    maxConnections: settings.max_connections,
    namespace: agent.spiffe_id,
  };
  return new Valkey(options, log);
}

function prepareFolder({ folder, outcomes }: StatePaths, stateDir: string | undefined): void {
  // An added agent's folder lies two levels inside the site's.
  if (stateDir && folder && folder !== stateDir) for (const path of [dirname(folder), folder]) prepareStateFolder(path);
  const problem = outcomes && stateFileProblem(outcomes);
  if (problem) throw new OperatorError(problem);
  if (folder) prepareStateFolder(folder);
}
