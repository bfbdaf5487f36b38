import { realpathSync, renameSync, rmSync, statSync } from "node:fs";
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
 * so that a full disk or a missing permission changes none of them. Returns their paths.
 */
export function replaceTogether(contents: ReadonlyMap<string, string | Uint8Array>): string[] {
  const files = [...contents].map(([given, content]) => ({
    path: atFile(given, () => realpathSync(given)),
    given,
    content,
  }));
  for (const { path, given, content } of files) atFile(given, () => writeLike(`${path}.next`, content, path));
  for (const { path, given } of files) atFile(given, () => renameSync(`${path}.next`, path));
  for (const { path, given } of files) atFile(given, () => syncDirectory(dirname(path)));
  return [...contents.keys()];
}
