import { closeSync, constants, fstatSync, fsyncSync, ftruncateSync, openSync, statSync, unlinkSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { auditParts, rotatedFrom } from "../audit/rotated-files.ts";
import { databaseOf, policyPlaceOf } from "../config/database.ts";
import { type Config, readConfig } from "../config/load.ts";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { VERSION } from "../lib/version.ts";
import { createStateDir } from "../store/policy.ts";
import { damageIn } from "../store/sqlite/copies.ts";
import { type Manifest, type Member, writeArchive } from "./backup/archive.ts";
import { withDatabaseCopies } from "./backup/database-copies.ts";
import { nameInBackup } from "./backup/paths.ts";
import { databasesOf, SiteContents } from "./backup/site-contents.ts";
import { type Command, tell } from "./command.ts";
import { lostFilesOf, policyHomeOf, policyOf, readNamedFile, untilStopped } from "./context.ts";
import { asOwner, ownerOfWayTo } from "./file-owner.ts";
import { counted, megabytes } from "./wording.ts";

function createPrivate(path: string): number {
  try {
    return asOwner(ownerOfWayTo(path), () => openSync(path, "wx", 0o600));
  } catch (error) {
    throw new OperatorError(
      codeOf(error) === "EEXIST"
        ? `${path} exists, and a backup never overwrites. Name a new file.`
        : `${path} cannot be made: ${messageOf(error)}. Name a file in a folder that this user may write.`,
    );
  }
}

/** Root may have made the file in a folder that the site's owner, who runs this now, cannot change. */
function discard(path: string, fd: number): void {
  ftruncateSync(fd);
  try {
    unlinkSync(path);
  } catch {
    tell(`${path} is empty. Remove it.`);
  }
}

function assertUndamaged(copies: ReadonlyMap<string, string>): void {
  for (const [path, copy] of copies) {
    const damage = damageIn(copy);
    if (damage) throw new OperatorError(`${path} is damaged (${damage}). Keep your earlier backups, and restore one.`);
  }
}

/** The sidecar may rotate and compress its audit file at any time, so those files are found only as they are read. */
function* withAuditFiles(members: readonly Member[], sink: string | undefined, siteFolder: string): Generator<Member> {
  yield* members;
  for (const { path, fd } of sink ? auditParts(sink) : [])
    yield { name: nameInBackup(siteFolder, path), kind: "other", open: () => fd };
}

async function archiveSite(config: Config, stateDir: string, fd: number): Promise<Manifest & { left_out: string[] }> {
  const siteFolder = dirname(config.source.path);
  const createdAt = new Date().toISOString();
  createStateDir(stateDir);
  return withDatabaseCopies(stateDir, databasesOf(config), async (copies) => {
    assertUndamaged(copies);
    // The policy is read after the databases, so that it has every revocation that they have seen.
    const { files, folders, leftOut, agentsOwn } = new SiteContents(config, await policyOf(policyPlaceOf(config)));
    const own = fstatSync(fd);
    const sink = files.has(config.sidecar.telemetry.sink) ? config.sidecar.telemetry.sink : undefined;
    const members = [...files].flatMap(([path, kind]): Member[] => {
      if ((rotatedFrom(path) ?? path) === sink) return [];
      const { dev, ino } = statSync(path);
      if (dev === own.dev && ino === own.ino) return [];
      if (kind === "database" && !copies.has(path))
        throw new OperatorError(`${path} appeared while the backup was made. Try again.`);
      const flags = constants.O_RDONLY | constants.O_NONBLOCK | (agentsOwn.has(path) ? constants.O_NOFOLLOW : 0);
      const open = (): number => readNamedFile(copies.get(path) ?? path, (at) => openSync(at, flags));
      return [{ name: nameInBackup(siteFolder, path), kind, open }];
    });
    const manifest = await writeArchive(fd, withAuditFiles(members, sink, siteFolder), {
      created_at: createdAt,
      sidecar_version: VERSION,
      site_folder: siteFolder,
      postgresql: databaseOf(config.sidecar) !== undefined,
      folders: [...folders].map((path) => nameInBackup(siteFolder, path)).filter(Boolean),
    });
    // A key and its certificate must be from the same moment.
    const [changed] = [...config.files].find(([path, stamp]) => fileStamp(path) !== stamp) ?? [];
    if (changed) throw new OperatorError(`${changed} was replaced while the backup was made. Try again.`);
    fsyncSync(fd);
    return { ...manifest, left_out: [...leftOut, ...lostFilesOf(config).map(({ name }) => `lost state: ${name}`)] };
  });
}

export const backup: Command = {
  arguments: ["FILE"],
  async run(input) {
    const file = resolve(input.arg(0));
    const fd = createPrivate(file);
    const interrupted = untilStopped().then((signal) =>
      Promise.reject(new OperatorError(`${signal} ended the backup.`)),
    );
    try {
      const { stateDir } = policyHomeOf(input);
      const made = await Promise.race([archiveSite(readConfig(input.configPath), stateDir, fd), interrupted]);
      const { created_at, files, left_out, postgresql } = made;
      const { size: bytes } = fstatSync(fd);
      closeSync(fd);
      const databases = files.filter(({ kind }) => kind === "database").length;
      input.result(
        { file, bytes, created_at, files: files.map(({ name }) => name), left_out, postgresql },
        `Wrote ${file}: ${counted(files.length, "file")}, with ${counted(databases, "database")}, in ${megabytes(bytes)}.`,
      );
      for (const reason of left_out) tell(`warning: left out ${reason}.`);
      if (postgresql) tell("warning: the policy and all other state are in PostgreSQL. Back that up with pg_dump.");
      if (!input.has("json")) tell("It holds the site's private keys, so keep it as safe as the site.");
    } catch (error) {
      discard(file, fd);
      throw error;
    }
  },
};
