import { constants, copyFileSync, mkdirSync, rmSync, statfsSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileProblem } from "../../config/file-fields.ts";
import { codeOf, OperatorError } from "../../lib/errors.ts";
import { fileStamp } from "../../lib/files.ts";
import { withLock } from "../../store/file-lock.ts";
import { AdminClient, NotRunning } from "../admin/client.ts";
import { megabytes } from "../wording.ts";

/** The copies share a disk with the running sidecar, which must keep this much to write to. */
const SPARE_BYTES = 64 * 1024 * 1024;
const ATTEMPTS = 5;

/** One file to copy, and the `fileStamp` that it must still have when every copy is done. */
interface Source {
  path: string;
  copy: string;
  stamp: string;
}

function assertRoom(folder: string, paths: readonly string[]): void {
  const sizes = paths.flatMap((path) => [path, `${path}-wal`]).map((path) => statSync(path, { throwIfNoEntry: false }));
  const needed = sizes.reduce((total, stats) => total + (stats?.size ?? 0), SPARE_BYTES);
  const { bavail, bsize } = statfsSync(folder);
  if (bavail * bsize >= needed) return;
  throw new OperatorError(
    `Copying the databases needs ${megabytes(needed)} free in ${folder}, which has ${megabytes(bavail * bsize)}. Make room there.`,
  );
}

/** Asks a running sidecar to keep its database files unchanged until `signal` aborts, and gives their stamps. */
async function frozenStamps(stateDir: string, signal: AbortSignal): Promise<string[]> {
  try {
    const lines = await new AdminClient(stateDir).stream("/v1/freeze", signal);
    return JSON.parse((await lines.next()).value?.[0] ?? "[]") as string[];
  } catch (error) {
    if (error instanceof NotRunning) return [];
    throw error;
  }
}

/** A frozen file is whole by itself. Any other is copied with its log, and must be at rest. */
function sourcesOf(path: string, copy: string, frozen: readonly string[]): Source[] {
  const now = fileStamp(path);
  // A stamp starts with the inode. A file that has changed since it was frozen keeps its old stamp here, and so fails.
  const stamp = frozen.includes(now) ? now : frozen.find((one) => one.split(" ")[0] === now.split(" ")[0]);
  if (stamp) return [{ path, copy, stamp }];
  return ["", "-wal"].map((suffix) => ({ path: path + suffix, copy: copy + suffix, stamp: fileStamp(path + suffix) }));
}

/** Copies the files of one agent, and gives the path of one that changed meanwhile, if any did. */
function copyTogether(sources: readonly Source[]): string | undefined {
  for (const { path, copy, stamp } of sources) {
    rmSync(`${copy}-wal`, { force: true });
    try {
      if (stamp !== "absent") copyFileSync(path, copy, constants.COPYFILE_FICLONE);
    } catch (error) {
      if (codeOf(error) !== "ENOENT") throw new OperatorError(`${fileProblem(path, error)}.`);
    }
  }
  return sources.find(({ path, stamp }) => fileStamp(path) !== stamp)?.path;
}

/** A sidecar opens and closes an agent's files as it needs them, so an agent whose files changed is copied again. */
async function copyAll(stateDir: string, copies: ReadonlyMap<string, string>): Promise<void> {
  const agentOf = ([path]: [string, string]): string =>
    path.startsWith(join(stateDir, "agents/")) ? dirname(path) : "";
  const waiting = Map.groupBy(copies, agentOf);
  let changed: string | undefined;
  for (let attempt = 0; attempt < ATTEMPTS && waiting.size > 0; attempt++) {
    const freezing = new AbortController();
    try {
      const frozen = await frozenStamps(stateDir, freezing.signal);
      for (const [agent, files] of waiting) {
        const spoiled = copyTogether(files.flatMap(([path, copy]) => sourcesOf(path, copy, frozen)));
        if (spoiled) changed = spoiled;
        else waiting.delete(agent);
      }
    } finally {
      freezing.abort();
    }
  }
  if (waiting.size === 0) return;
  throw new OperatorError(
    `${changed} kept changing while it was copied, so a sidecar without an admin socket is using it. Restart that sidecar with this release, or stop it.`,
  );
}

/**
 * Runs `work` with copies of SQLite state files, by the path of each original. The copies of one agent's files are
 * from the same moment, as after a `kill -9`. It takes none of their locks, so a sidecar may be running.
 */
export function withDatabaseCopies<T>(
  stateDir: string,
  paths: readonly string[],
  work: (copies: ReadonlyMap<string, string>) => Promise<T>,
): Promise<T> {
  const folder = join(stateDir, "copies.tmp");
  const remove = (): void => rmSync(folder, { recursive: true, force: true });
  return withLock(join(stateDir, "copies.lock"), async () => {
    // A command that was killed may have left its copies behind.
    remove();
    assertRoom(stateDir, paths);
    mkdirSync(folder, { mode: 0o700 });
    process.once("exit", remove);
    try {
      const copies = new Map(paths.map((path, index) => [path, join(folder, `${index}.sqlite`)]));
      await copyAll(stateDir, copies);
      return await work(copies);
    } finally {
      process.off("exit", remove);
      remove();
    }
  });
}
