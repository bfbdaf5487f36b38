import { Database } from "bun:sqlite";
import { closeSync, existsSync, openSync, renameSync, rmSync, statSync } from "node:fs";
import { dirname } from "node:path";
import { codeOf, messageOf, OperatorError } from "../../lib/errors.ts";
import { syncDirectory } from "../../lib/files.ts";
import { isExposed, makePrivate } from "../private-paths.ts";

/** "AACS", which marks a SQLite file as ours. */
export const APPLICATION_ID = 0x41414353;
export const AUTOMATIC_CHECKPOINTS = "PRAGMA wal_autocheckpoint = 6000";
/** Lets a file give its free pages back. It takes effect in a new file, or when a file is rebuilt. */
const SHRINKING = "PRAGMA auto_vacuum = INCREMENTAL";
/** A file is rebuilt in memory, so only while this few of its pages (64 MiB) are in use. */
const MAX_REBUILT_PAGES = 16_384;
/** Checking a file reads its pages out of order, which takes a cold disk many seconds for each GiB. This is 256 MiB. */
const MAX_CHECKED_PAGES = 65_536;
const FORMATS = "CREATE TABLE formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID";
const RESTORE = "Restore it from a backup, or move it aside and accept that what it recorded is forgotten.";

/** What can be known about a state file without opening it, and so without its lock. */
export function stateFileProblem(path: string): string | undefined {
  if (!existsSync(dirname(path))) return `The folder ${dirname(path)} does not exist. Create it.`;
  const stats = statSync(path, { throwIfNoEntry: false });
  if (!stats) return existsSync(`${path}-wal`) ? `${path} is missing, but ${path}-wal is not. ${RESTORE}` : undefined;
  if (!stats.isFile()) return `${path} is not a file. Name a file.`;
  if (isExposed(stats)) return `Other users may read or write ${path}. Run: chmod 600 ${path}`;
  if (!(stats.mode & 0o200)) return `${path} is read-only. Run: chmod 600 ${path}`;
  return stats.size === 0 ? `${path} is empty, as a truncated file would be. ${RESTORE}` : undefined;
}

/**
 * The file appears complete or not at all, so an empty one is always damage. A rename would replace the file of a
 * sidecar that started at the same moment, and not every volume has hard links, so a lock is held meanwhile.
 */
function create(path: string): void {
  using lock = new Database(`${path}.lock`);
  lock.run("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE");
  const draft = `${path}.${crypto.randomUUID()}.tmp`;
  try {
    closeSync(openSync(draft, "wx", 0o600));
    const database = new Database(draft);
    database.run(SHRINKING);
    database.run(`PRAGMA journal_mode = OFF; BEGIN; PRAGMA application_id = ${APPLICATION_ID}; ${FORMATS}; COMMIT`);
    database.close();
    if (!existsSync(path)) renameSync(draft, path);
    // Whoever takes a lock of this name from now on finds the file.
    rmSync(`${path}.lock`, { force: true });
  } finally {
    rmSync(draft, { force: true });
  }
}

/**
 * Opens a state file as its only owner. Nothing else in this process may open the file afterwards: closing any
 * descriptor of it would drop the lock. Unless `isKnownWhole`, it is checked for damage.
 */
export function openOwned(path: string, isKnownWhole = false): Database {
  const problem = stateFileProblem(path);
  if (problem) throw new OperatorError(problem);
  let database: Database | undefined;
  try {
    if (!existsSync(path)) create(path);
    for (const file of [path, `${path}-wal`]) makePrivate(file);
    database = new Database(path, { strict: true });
    database.run("PRAGMA locking_mode = EXCLUSIVE");
    if (pragma(database, "application_id") !== APPLICATION_ID) {
      throw new OperatorError(`${path} is not a state file of this program. Name another file.`);
    }
    // NORMAL leaves out one sync, of the log after each commit. Store makes that one, off the event loop.
    database.run("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT");
    database.run(`${AUTOMATIC_CHECKPOINTS}; PRAGMA journal_size_limit = 33554432; PRAGMA cache_size = -12000`);
    // Otherwise a statement with a trigger copies pages to a file in the system's temporary folder.
    database.run("PRAGMA temp_store = MEMORY");
    if (!isKnownWhole) checkForDamage(database, path);
    enableShrinking(database);
    syncDirectory(dirname(path));
    return database;
  } catch (error) {
    database?.close();
    throw explainStateError(path, error);
  }
}

/**
 * Of a large file, only the length, the schema and the start of each table are checked, so that a start takes a bounded
 * time. SQLite refuses a damaged page when it comes to read it, and `markDamaged` then has every page checked.
 */
function checkForDamage(database: Database, path: string): void {
  if (pragma(database, "page_count") <= MAX_CHECKED_PAGES || existsSync(`${path}.damaged`)) {
    if (database.query("PRAGMA quick_check(1)").values()[0]?.[0] !== "ok") throw corrupt(path);
    rmSync(`${path}.damaged`, { force: true });
    return;
  }
  for (const [table] of database.query("SELECT name FROM sqlite_schema WHERE type = 'table'").values()) {
    using first = database.prepare(`SELECT 1 FROM "${table}" NOT INDEXED LIMIT 1`);
    first.get();
  }
}

/** Has each later start check every page of the file, until it passes. */
export function markDamaged(path: string): void {
  try {
    closeSync(openSync(`${path}.damaged`, "a", 0o600));
  } catch {
    // The disk may be failing. A later run then meets the damage again, and refuses the call that does.
  }
}

/** Rebuilds a file that an earlier release made. */
function enableShrinking(database: Database): void {
  if (pragma(database, "auto_vacuum") !== 0) return;
  if (pragma(database, "page_count") - pragma(database, "freelist_count") > MAX_REBUILT_PAGES) return;
  database.run(`${SHRINKING}; VACUUM`);
}

export function pragma(database: Database, name: string): number {
  return database.query(`PRAGMA ${name}`).values()[0]?.[0] as number;
}

/** For a sidecar with no folder. Past `maxBytes`, writes fail as on a full disk. */
export function openInMemory(maxBytes: number): Database {
  const database = new Database(":memory:", { strict: true });
  database.run(`PRAGMA max_page_count = ${Math.floor(maxBytes / 4096)}; ${FORMATS}`);
  return database;
}

function corrupt(path: string): OperatorError {
  return new OperatorError(`${path} is corrupt or truncated. ${RESTORE}`);
}

export function isCorruption(error: unknown): boolean {
  return /^SQLITE_(CORRUPT|NOTADB)/.test(codeOf(error) ?? "");
}

export function explainStateError(path: string, error: unknown): OperatorError {
  if (error instanceof OperatorError) return error;
  const code = codeOf(error) ?? "";
  if (code.startsWith("SQLITE_BUSY")) {
    return new OperatorError(`Another process owns ${path}. Stop that sidecar, or give this one its own state.`);
  }
  if (isCorruption(error)) return corrupt(path);
  return new OperatorError(
    `${path} cannot be used: ${messageOf(error)}. Check that the disk has space and that this user may write there.`,
  );
}
