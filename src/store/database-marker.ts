// A site's state is either in its folder or in one database, and starting from the other would forget blocks and
// revocations. A file in the state folder records which database the site has moved to.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { OperatorError } from "../lib/errors.ts";
import { replaceFile } from "../lib/files.ts";
import { readText } from "../lib/json/text.ts";

/** What a sidecar on SQLite, or a command, leaves in the state folder. */
const LOCAL_STATE = ["policy.json", "had-policy", "working.sqlite", "agents"];

export function databaseMarkerPath(stateDir: string): string {
  return join(stateDir, "database-id");
}

export function markDatabase(stateDir: string, id: string): void {
  replaceFile(databaseMarkerPath(stateDir), `${id}\n`, 0o600);
}

/** Throws if the folder's state has moved to a database. */
export function assertStateIsLocal(stateDir: string): void {
  const path = databaseMarkerPath(stateDir);
  if (!existsSync(path)) return;
  throw new OperatorError(
    `This site keeps its state in PostgreSQL, but the configuration names no database. Set sidecar.database_url again. To go back to the older state in ${stateDir}, which lacks every later block, revocation and outcome, remove ${path}.`,
  );
}

/** Throws if the folder belongs to another database. Otherwise says whether it has been marked for this one. */
export function isMarkedFor(stateDir: string, id: string): boolean {
  const path = databaseMarkerPath(stateDir);
  if (!existsSync(path)) return false;
  if (readText(path).trim() === id) return true;
  throw new OperatorError(
    `The database is not the one that this site has used: it is another, or it was emptied. Name the right one, or restore it. To go on without the blocks, keys and outcomes that it held, remove ${path}.`,
  );
}

/** Throws unless the folder's state is in the database with this id, or it has none. */
export function assertStateIsIn(stateDir: string, id: string): void {
  if (isMarkedFor(stateDir, id)) return;
  if (LOCAL_STATE.some((name) => existsSync(join(stateDir, name)))) {
    throw new OperatorError(
      `${stateDir} holds state that is not in the database yet. Stop the sidecar, and run: aac-sidecar state import`,
    );
  }
  markDatabase(stateDir, id);
}
