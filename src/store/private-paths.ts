// State must be private, because whoever can write in its folder can replace the policy. Kubernetes opens a volume to
// the Pod's `fsGroup` at each mount, and an emptyDir to everyone, so the sidecar closes again whatever it owns.
import { chmodSync, lstatSync, readdirSync, readFileSync, realpathSync, type Stats, statSync } from "node:fs";
import { join } from "node:path";
import { OperatorError } from "../lib/errors.ts";
import { createStateDir } from "./policy.ts";

const [GROUP_OR_OTHERS, THEIR_WRITE, GROUP_READ_WRITE, STICKY] = [0o077, 0o022, 0o060, 0o1000];

function isInOurGroup({ gid }: Stats): boolean {
  return gid === process.getegid?.() || (process.getgroups?.() ?? []).includes(gid);
}

function isOurs({ uid }: Stats): boolean {
  return uid === process.geteuid?.();
}

function isMountPoint(folder: string): boolean {
  if (process.platform !== "linux") return false;
  const escaped = realpathSync(folder).replace(
    /[\s\\]/g,
    (char) => `\\${char.charCodeAt(0).toString(8).padStart(3, "0")}`,
  );
  return readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .some((line) => line.split(" ")[4] === escaped);
}

/** A sticky folder, such as /tmp, is meant to be shared, so its mode is never changed. */
export function canBeClosed(folder: Stats): boolean {
  return isOurs(folder) && !(folder.mode & STICKY);
}

/** Whether anyone but root and this user can have put the file there. */
export function isAnotherUsers(stats: Stats): boolean {
  return stats.uid !== 0 && !isOurs(stats);
}

export function othersMayWrite({ mode }: Stats): boolean {
  return (mode & THEIR_WRITE) !== 0;
}

/** Whether a state file is open to other users, apart from the read and write rights that `fsGroup` gives to a group. */
export function isExposed(file: Stats): boolean {
  const theirs = file.mode & GROUP_OR_OTHERS;
  return theirs !== 0 && !(theirs === GROUP_READ_WRITE && (isOurs(file) || isInOurGroup(file)));
}

/**
 * Why a folder cannot hold state. One that others may write is accepted if this user can close it, or if it is a volume
 * that root made for this process. In both cases, no other user may have put anything there.
 */
export function stateFolderProblem(folder: string): string | undefined {
  const stats = statSync(folder, { throwIfNoEntry: false });
  if (stats && !stats.isDirectory()) return `${folder} is not a folder. Name one.`;
  if (!stats || !othersMayWrite(stats)) return undefined;
  const isVolume = stats.uid === 0 && ((stats.gid !== 0 && isInOurGroup(stats)) || isMountPoint(folder));
  if (!canBeClosed(stats) && !isVolume)
    return `Other users may write in ${folder}. Name a folder that this user owns, such as a new one inside it.`;
  const foreign = entriesOf(folder).find(([, entry]) => isAnotherUsers(entry));
  return (
    foreign &&
    `Other users may write in ${folder}, and ${foreign[0]} belongs to user ${foreign[1].uid}. Remove it, or check it and give it to this user.`
  );
}

function entriesOf(folder: string): [path: string, stats: Stats][] {
  return readdirSync(folder).flatMap((name): [string, Stats][] => {
    const stats = lstatSync(join(folder, name), { throwIfNoEntry: false });
    return stats ? [[join(folder, name), stats]] : [];
  });
}

/** Takes the rights of the group and of others from a file or a folder, if it is this user's. */
export function makePrivate(path: string): void {
  const stats = statSync(path, { throwIfNoEntry: false });
  if (stats && stats.mode & GROUP_OR_OTHERS && canBeClosed(stats)) chmodSync(path, stats.mode & 0o700);
}

/** Closes a state folder that others may write, and what it holds. An exposed file stays as it is, to be refused. */
function closeStateFolder(folder: string): void {
  const stats = statSync(folder, { throwIfNoEntry: false });
  if (!stats?.isDirectory() || !othersMayWrite(stats)) return;
  makePrivate(folder);
  for (const [path, entry] of entriesOf(folder))
    if (entry.isDirectory() || (entry.isFile() && !isExposed(entry))) makePrivate(path);
}

/** Throws `OperatorError` if the folder cannot hold state. Otherwise makes it, or closes it if others may write there. */
export function prepareStateFolder(folder: string): void {
  createStateDir(folder);
  const problem = stateFolderProblem(folder);
  if (problem) throw new OperatorError(problem);
  closeStateFolder(folder);
}
