import {
  closeSync,
  constants,
  lstatSync,
  openSync,
  readFileSync,
  realpathSync,
  renameSync,
  rmSync,
  statSync,
} from "node:fs";
import { dirname } from "node:path";
import { fileProblem } from "../../config/file-fields.ts";
import { codeOf, OperatorError } from "../../lib/errors.ts";
import { replaceFile, syncDirectory } from "../../lib/files.ts";
import { readText } from "../../lib/json/text.ts";
import { asOwner, ownerOfWayTo } from "../file-owner.ts";
import { replacementOwner } from "../renew/reissue.ts";

/** Acts on a file with only the rights of whoever controls its folder, which even in root's site may be another user. */
function atFile<T>(path: string, work: () => T): T {
  try {
    return asOwner(ownerOfWayTo(path), work);
  } catch (error) {
    if (error instanceof OperatorError) throw error;
    if (!/^(EACCES|EPERM|EROFS)$/.test(codeOf(error) ?? "")) throw new OperatorError(`${fileProblem(path, error)}.`);
    throw new OperatorError(`${path} cannot be changed (${codeOf(error)}). Run this as a user who may write there.`);
  }
}

export function readSiteFile(path: string): string {
  return atFile(path, () => readText(path));
}

/** Reads a file in a folder that the agent may write. A link there could lead to one of the sidecar's keys. */
export function readWithoutLink(path: string): Buffer {
  return atFile(path, () => {
    if (lstatSync(path).isSymbolicLink()) {
      throw new OperatorError(
        `${path} is a link, which is not followed in the agent's folder. Put a file in its place.`,
      );
    }
    const fd = openSync(path, constants.O_RDONLY | constants.O_NOFOLLOW);
    try {
      return readFileSync(fd);
    } finally {
      closeSync(fd);
    }
  });
}

export function removeSiteFile(path: string): void {
  atFile(path, () => {
    rmSync(path, { force: true });
    syncDirectory(dirname(path));
  });
}

/** Writes a file with the owner and the mode of the file `model`. */
export function writeLike(path: string, content: string | Uint8Array, model: string): void {
  atFile(path, () => {
    const stats = statSync(model);
    replaceFile(path, content, stats.mode & 0o777, replacementOwner(stats));
  });
}

/**
 * Replaces files that must change together, such as a key and its certificate. All are first written as `FILE.next`,
 * so that a full disk or a missing permission changes none of them. Returns their paths. Without `followLinks`, a link
 * is itself replaced.
 */
export function replaceTogether(
  contents: ReadonlyMap<string, string | Uint8Array>,
  { followLinks = true } = {},
): string[] {
  const files = [...contents].map(([given, content]) => ({
    path: followLinks ? atFile(given, () => realpathSync(given)) : given,
    given,
    content,
  }));
  for (const { path, given, content } of files) atFile(given, () => writeLike(`${path}.next`, content, path));
  for (const { path, given } of files) atFile(given, () => renameSync(`${path}.next`, path));
  for (const { path, given } of files) atFile(given, () => syncDirectory(dirname(path)));
  return [...contents.keys()];
}
