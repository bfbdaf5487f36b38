import { Database } from "bun:sqlite";
import { closeSync, existsSync, openSync } from "node:fs";
import { codeOf, messageOf, OperatorError } from "../errors.ts";
import { keepFolderOwner } from "./files.ts";

const WAIT_MS = 10_000;

/** Runs `work` under a lock shared between processes. SQLite holds it, so a killed process leaves none behind. */
export async function withLock<T>(path: string, work: () => T): Promise<T> {
  if (!existsSync(path)) {
    closeSync(openSync(path, "a", 0o600));
    keepFolderOwner(path);
  }
  for (const deadline = performance.now() + WAIT_MS; performance.now() < deadline; await Bun.sleep(10)) {
    using database = new Database(path);
    try {
      database.run("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE");
    } catch (error) {
      if (codeOf(error) === "SQLITE_BUSY") continue;
      throw new OperatorError(`${path} cannot be locked: ${messageOf(error)}. Remove it; it holds no data.`);
    }
    return work();
  }
  throw new OperatorError(`Another process has held ${path} for ${WAIT_MS / 1000} s. Let it finish and try again.`);
}
