import { Database } from "bun:sqlite";
import { closeSync, openSync, readSync } from "node:fs";
import { messageOf } from "../../lib/errors.ts";
import { RESTORED } from "../event-cursors.ts";
import { APPLICATION_ID } from "./open.ts";

// Work on copies of state files, which no sidecar has open.

const APPLICATION_ID_OFFSET = 68;

/** More events than a sidecar can append in a millisecond. Numbers made with it still fit a cursor's 15 digits. */
const EVENTS_PER_MS = 100;

/** Whether the file begins as our state files do. A process that owns the file must not call this. */
export function isStateFile(path: string): boolean {
  const head = Buffer.alloc(APPLICATION_ID_OFFSET + 4);
  const fd = openSync(path, "r");
  try {
    readSync(fd, head, 0, head.length, 0);
    return head.readUInt32BE(APPLICATION_ID_OFFSET) === APPLICATION_ID;
  } finally {
    closeSync(fd);
  }
}

function withDatabase<T>(path: string, work: (database: Database) => T): T {
  const database = new Database(path, { strict: true });
  try {
    database.run("PRAGMA locking_mode = EXCLUSIVE");
    return work(database);
  } finally {
    database.close(true);
  }
}

/** Moves the copy's log into its main file, and gives the first damage that SQLite's integrity check finds. */
export function damageIn(path: string): string | undefined {
  try {
    if (!isStateFile(path)) return "it does not begin as a state file does";
    return withDatabase(path, (database) => {
      database.run("PRAGMA journal_mode = DELETE");
      const verdict = String(database.query("PRAGMA integrity_check(1)").values()[0]?.[0]);
      return verdict === "ok" ? undefined : verdict.replace(/^\*.*\n/, "").replaceAll("\n", " ");
    });
  } catch (error) {
    return messageOf(error);
  }
}

/** Makes a restored database stop claiming to know what happened after its backup. */
export function markRestored(path: string, nowMs: number): void {
  withDatabase(path, (database) => {
    const has = (table: string): boolean =>
      database.query("SELECT 1 FROM sqlite_schema WHERE name = ?").get(table) !== null;
    // Without this row, the next start refuses every proof made before it, and so those used after the backup.
    if (has("replay_epoch")) database.run("DELETE FROM replay_epoch");
    // A forward that waited at the time of the backup may have been delivered since.
    if (has("forwards")) database.run("UPDATE forwards SET is_sending = 1");
    // A worker may hold a cursor from after the backup. New events come after this row, so it can go on reading.
    if (has("events")) {
      const sql =
        "INSERT INTO events (id, type, created_at, payload) SELECT max(?, coalesce(max(seq), 0) + 1), ?, ?, '{}'";
      database.run(`${sql} FROM sqlite_sequence WHERE name = 'events'`, [nowMs * EVENTS_PER_MS, RESTORED, nowMs]);
    }
  });
}
