import { lstatSync, readlinkSync, type Stats } from "node:fs";
import { dirname, isAbsolute, join, resolve } from "node:path";
import { messageOf, OperatorError } from "../lib/errors.ts";

const MAX_LINKS = 40;
const NO_GROUP = 65534;

/** A user other than root, as the uid and gid of a file that they own. */
export type Owner = Pick<Stats, "uid" | "gid">;

export function isRoot(): boolean {
  return process.geteuid?.() === 0;
}

function entryAt(path: string): Stats | undefined {
  try {
    return lstatSync(path);
  } catch {
    return undefined;
  }
}

/** `way` is what decides where `path` leads: each link, its folder, and the last folder. `end` is the file itself. */
function wayTo(path: string): { way: Stats[]; end?: Stats } {
  const [way, names] = [[] as Stats[], resolve(path).split("/")];
  let at = "/";
  for (let name = names.shift(); name !== undefined; name = names.shift()) {
    const next = join(at, name);
    const entry = entryAt(next);
    if (!entry) return { way: [...way, lstatSync(at)] };
    if (!entry.isSymbolicLink()) at = next;
    else {
      if (way.push(lstatSync(at), entry) > 2 * MAX_LINKS)
        throw new OperatorError(`${path} leads through too many links. Name the file itself.`);
      const target = readlinkSync(next);
      names.unshift(...target.split("/"));
      if (isAbsolute(target)) at = "/";
    }
  }
  return { way: [...way, lstatSync(dirname(at))], end: lstatSync(at) };
}

function soleOwner(path: string, entries: readonly (Stats | undefined)[]): Owner | undefined {
  const owner = entries.findLast((entry) => entry?.uid);
  const other = entries.find((entry) => entry?.uid && entry.uid !== owner?.uid);
  if (!other) return owner;
  throw new OperatorError(
    `Both user ${other.uid} and user ${owner?.uid} decide what ${path} is, so root acts for neither. Run this as the sidecar's user, with sudo -u.`,
  );
}

/** When run as root, the other user who controls `path`, if any. Root must not act on it with its own rights. */
export function ownerOf(path: string): Owner | undefined {
  if (!isRoot()) return undefined;
  const { way, end } = wayTo(path);
  return soleOwner(path, [...way, end]);
}

/** Like `ownerOf`, but ignores the file itself and considers only who can make `path` lead to another file. */
export function ownerOfWayTo(path: string): Owner | undefined {
  return isRoot() ? soleOwner(path, wayTo(path).way) : undefined;
}

/** The primary group comes first. A user with no account, as a container's is, has only the group of its files. */
function groupsOf({ uid, gid }: Owner): [number, ...number[]] {
  const id = Bun.which("id", { PATH: "/usr/bin:/bin" });
  const listed = id ? Bun.spawnSync([id, "-G", String(uid)], { cwd: "/", env: {} }) : undefined;
  const [primary, ...others] = (listed?.success && listed.stdout.toString().match(/\d+/g)?.map(Number)) || [];
  return [primary ?? (gid || NO_GROUP), ...others];
}

function switchTo(owner: Owner, setGroup: "setgid" | "setegid", setUser: "setuid" | "seteuid"): void {
  try {
    const groups = groupsOf(owner);
    process.setgroups?.(groups);
    process[setGroup]?.(groups[0]);
    process[setUser]?.(owner.uid);
  } catch (error) {
    throw new OperatorError(
      `These files are user ${owner.uid}'s, and root cannot become that user here (${messageOf(error)}). Run this as that user.`,
    );
  }
}

/** Permanently drops root's privileges to those of `owner`. */
export function become(owner: Owner): void {
  switchTo(owner, "setgid", "setuid");
}

/** Runs `work`, which must be synchronous, with only the rights of `owner`, if there is one. */
export function asOwner<T>(owner: Owner | undefined, work: () => T): T {
  if (!owner) return work();
  const [group = 0, groups = []] = [process.getegid?.(), process.getgroups?.()];
  switchTo(owner, "setegid", "seteuid");
  try {
    return work();
  } finally {
    process.seteuid?.(0);
    process.setegid?.(group);
    process.setgroups?.(groups);
  }
}
