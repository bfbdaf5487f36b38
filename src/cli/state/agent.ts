import type { Database as Connection } from "bun:sqlite";
import { existsSync, rmSync, writeFileSync } from "node:fs";
import { valkeyOf } from "../../agent/engines.ts";
import type { Config } from "../../config/load.ts";
import { statePathsOf } from "../../config/state-paths.ts";
import { systemClock } from "../../lib/clock.ts";
import { messageOf, OperatorError } from "../../lib/errors.ts";
import { OWNERSHIP_SCHEMA } from "../../store/ownership-schema.ts";
import type { PostgresDatabase } from "../../store/postgres/database.ts";
import { AgentImport, IMPORTS_SCHEMA, type TableReport } from "../../store/postgres/import.ts";
import { PostgresReplay } from "../../store/postgres/replay.ts";
import type { SiteDatabase } from "../../store/postgres/site.ts";
import { SqliteDatabase } from "../../store/sqlite/database.ts";
import { explainStateError, openOwned } from "../../store/sqlite/open.ts";
import { ValkeyError } from "../../store/valkey/client.ts";
import { storedOwners } from "../../store/valkey/stored-owners.ts";
import { Log } from "../../telemetry/log.ts";
import { tell } from "../command.ts";

/** A scan of a page takes longer than the commands for which a sidecar's timeouts are set. */
const VALKEY_TIMEOUT_MS = 10_000;

/** An agent's SQLite files, held as their owner so that no sidecar can change them. */
interface StateFiles extends Disposable {
  connections: Connection[];
}

/** Throws `OperatorError` if a sidecar is using them. */
export function lockStateFiles(config: Config): StateFiles {
  const { working, outcomes } = statePathsOf(config, Date.now());
  const connections = [working, outcomes].flatMap((path) => (path && existsSync(path) ? openOwned(path) : []));
  return {
    connections,
    [Symbol.dispose]() {
      for (const connection of connections) connection.close();
    },
  };
}

/** Copies one agent's files, and its owners in Valkey, into its schema. */
export async function importAgent(
  site: SiteDatabase,
  config: Config,
  files: StateFiles,
): Promise<Map<string, TableReport>> {
  const target = site.agent(config.added?.name);
  const work = new AgentImport(target);
  for (const connection of files.connections) await withCopy(connection, (copy) => work.copyDatabase(copy));
  await importValkey(config, target, work);
  return work.report;
}

/** Migrations run on a copy, so that the release that wrote the file can still open it. */
async function withCopy(connection: Connection, work: (copy: SqliteDatabase) => Promise<void>): Promise<void> {
  const path = `${connection.filename}.import.tmp`;
  const remove = (): void => {
    for (const file of [path, `${path}-wal`]) rmSync(file, { force: true });
  };
  try {
    remove();
    writeFileSync(path, "", { mode: 0o600, flag: "wx" });
    connection.run("VACUUM INTO ?", [path]);
    const copy = SqliteDatabase.open(path);
    await work(copy).finally(() => copy.close());
  } catch (error) {
    throw explainStateError(connection.filename, error);
  } finally {
    remove();
  }
}

async function importValkey(config: Config, target: PostgresDatabase, work: AgentImport): Promise<void> {
  const timeouts = { connect_timeout_ms: VALKEY_TIMEOUT_MS, operation_timeout_ms: VALKEY_TIMEOUT_MS };
  const patient = { ...config, replay_protection: { ...config.replay_protection, ...timeouts } };
  const valkey = valkeyOf(() => patient, new Log("warn", systemClock, (line) => tell(line.trimEnd())));
  if (!valkey) return;
  // The used proofs in Valkey are not copied, so the database must not take its own record for complete.
  await PostgresReplay.endEpoch(target);
  if (!config.a2a) return;
  const { retention } = config.a2a.tasks;
  // A key that never expires has -1 left.
  const usedAt = (leftMs: number): number => Date.now() - (leftMs < 0 ? 0 : Math.max(0, retention - leftMs));
  try {
    await Promise.all([valkey.start(), target.migrate(OWNERSHIP_SCHEMA), target.migrate(IMPORTS_SCHEMA)]);
    for (const table of ["contexts", "tasks"] as const) await work.copy(table, storedOwners(valkey, table, usedAt));
  } catch (error) {
    if (!(error instanceof ValkeyError)) throw error;
    const step = error.trouble === "refused" ? "Let its user run SCAN (ACL SETUSER NAME +scan)" : "Check that it is up";
    throw new OperatorError(`The owners in Valkey cannot be read: ${messageOf(error)}. ${step}, and run this again.`);
  } finally {
    valkey.close();
  }
}
