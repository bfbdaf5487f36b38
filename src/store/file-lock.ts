import { Database } from "bun:sqlite";
import { closeSync, lstatSync, openSync } from "node:fs";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";

const WAIT_MS = 10_000;

function unusable(path: string, cause: string): OperatorError {
  return new OperatorError(`${path} cannot be locked: ${cause}. Remove it; it holds no data.`);
}

/** SQLite would follow a link, and make the file wherever that points. */
function createLock(path: string): void {
  try {
    closeSync(openSync(path, "wx", 0o600));
  } catch (error) {
    if (codeOf(error) !== "EEXIST")
      throw new OperatorError(`${messageOf(error)}. Run this as the owner of that folder.`);
    if (!lstatSync(path).isFile()) throw unusable(path, "it is not a regular file");
  }
}

/** Runs `work` under a lock shared between processes. SQLite holds it, so a killed process leaves none behind. */
export async function withLock<T>(path: string, work: () => T | Promise<T>): Promise<T> {
  createLock(path);
  for (const deadline = performance.now() + WAIT_MS; performance.now() < deadline; await Bun.sleep(10)) {
    using database = new Database(path);
    try {
      database.run("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE");
    } catch (error) {
      if (codeOf(error) === "SQLITE_BUSY") continue;
      throw unusable(path, messageOf(error));
    }
    return await work();
  }
  throw new OperatorError(`Another process has held ${path} for ${WAIT_MS / 1000} s. Let it finish and try again.`);
}
