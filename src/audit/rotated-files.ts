// A rotated audit file is named after the file and the time at which it was moved aside, as in
// `audit.jsonl.20270131T090000123Z`. It then gets the suffix `.gz`, once it has been compressed.
import { closeSync, openSync, readdirSync } from "node:fs";
import { basename, dirname } from "node:path";
import { codeOf } from "../lib/errors.ts";

const SUFFIX = /\.(\d{8}T\d{9}Z)(\.gz)?$/;

/** One open file of an audit. Whoever is given it closes `fd`. */
export interface AuditPart {
  path: string;
  fd: number;
  /** Undefined for the file that is being written. */
  stamp: string | undefined;
}

export function stampAt(ms: number): string {
  return new Date(ms).toISOString().replace(/[-:.]/g, "");
}

export function timeOf(stamp: string): number {
  return Date.parse(stamp.replace(/(....)(..)(..T..)(..)(..)/, "$1-$2-$3:$4:$5."));
}

/** The audit file that `path` was rotated from, if it has the name of a rotated file. */
export function rotatedFrom(path: string): string | undefined {
  return SUFFIX.test(path) ? path.replace(SUFFIX, "") : undefined;
}

/** The stamps of the files that were rotated from `path`, oldest first. */
export function stampsOf(path: string): string[] {
  let names: string[];
  try {
    names = readdirSync(dirname(path));
  } catch (error) {
    // A reader may have been given the file, and not its folder.
    if (["ENOENT", "EACCES"].includes(codeOf(error) ?? "")) return [];
    throw error;
  }
  const own = names.filter((name) => rotatedFrom(name) === basename(path));
  return [...new Set(own.map((name) => SUFFIX.exec(name)?.[1] as string))].sort();
}

function openIfThere(path: string, stamp: string | undefined): AuditPart | undefined {
  try {
    return { path, stamp, fd: openSync(path, "r") };
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    throw error;
  }
}

/** The plain file is removed only once the compressed one is whole, so one of them is found unless both were deleted. */
export function openRotated(path: string, stamp: string): AuditPart | undefined {
  return openIfThere(`${path}.${stamp}`, stamp) ?? openIfThere(`${path}.${stamp}.gz`, stamp);
}

/**
 * Opens, one at a time, the rotated files whose stamps follow `after`, and then `path` itself. A sidecar may rotate
 * and compress meanwhile, and no event is then left out or given twice.
 */
export function* auditParts(path: string, after = ""): Generator<AuditPart> {
  for (let last = after, hasRetried = false; ; ) {
    // The file is opened first. If no rotation is listed afterwards, it is the one that follows the last rotated file.
    const current = openIfThere(path, undefined);
    const stamps = stampsOf(path).filter((stamp) => stamp > last);
    if (stamps.length === 0) {
      if (current) return yield current;
      // Between a sidecar's rename and its new file, there is none.
      if (hasRetried) return;
      hasRetried = true;
      Bun.sleepSync(10);
    } else if (current) closeSync(current.fd);
    for (const stamp of stamps) {
      const part = openRotated(path, stamp);
      if (part) yield part;
      last = stamp;
    }
  }
}
