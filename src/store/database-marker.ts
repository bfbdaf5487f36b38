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

/** The id of the database that the folder's state has moved to, if it has. */
export function markedDatabase(stateDir: string): string | undefined {
  const path = databaseMarkerPath(stateDir);
  return existsSync(path) ? readText(path).trim() : undefined;
}

export function holdsLocalState(stateDir: string): boolean {
  return LOCAL_STATE.some((name) => existsSync(join(stateDir, name)));
}

/** Ties a folder that belongs to no database to this one. Throws if it holds state of its own. */
export function assertStateIsIn(stateDir: string, id: string): void {
  if (markedDatabase(stateDir)) return;
  if (holdsLocalState(stateDir)) {
    throw new OperatorError(
      `${stateDir} holds state that is not in the database yet. Stop the sidecar, and run: aac-sidecar state import`,
    );
  }
  markDatabase(stateDir, id);
}
