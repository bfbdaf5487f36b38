import { isAbsolute, join, relative } from "node:path";
import { isObject } from "../../lib/json/admit.ts";

/** The folder of a backup, and so of a restored site, for files that were outside the site's folder. */
export const OUTSIDE = "outside";

const NAMES_A_PATH = /^(.+_file|directory|state_dir|sink)$/;
/** Below these keys, the operator chooses the names. */
const FREE_FORM = ["agent_card", "predicates"];

export interface PathSetting {
  keys: (string | number)[];
  /** As it is written, which may be relative. */
  path: string;
}

/** Every setting that names a file or a folder, in the values of a configuration or of the policy. */
export function pathSettingsIn(value: unknown, keys: PathSetting["keys"] = []): PathSetting[] {
  const key = String(keys.at(-1));
  if (typeof value === "string") {
    const isStream = key === "sink" && ["stdout", "none"].includes(value);
    return value !== "" && NAMES_A_PATH.test(key) && !isStream ? [{ keys, path: value }] : [];
  }
  if (FREE_FORM.includes(key)) return [];
  const members = Array.isArray(value) ? [...value.entries()] : isObject(value) ? Object.entries(value) : [];
  return members.flatMap(([name, member]) => pathSettingsIn(member, [...keys, name]));
}

/** The name that a backup gives to an absolute path. */
export function nameInBackup(siteFolder: string, path: string): string {
  const below = relative(siteFolder, path);
  return below === ".." || below.startsWith("../") || isAbsolute(below) ? join(OUTSIDE, path) : below;
}
