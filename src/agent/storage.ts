import { realpathSync, statSync } from "node:fs";
import { dirname, isAbsolute } from "node:path";
import { databaseOf } from "../config/database.ts";
import type { Config } from "../config/load.ts";
import { readDisk } from "../lib/disk-space.ts";

/** By default, one organization may fill this share of the state folder's disk. */
const SHARE_OF_DISK = 1 / 4;
/** The default where the size of the disk is not known, as with PostgreSQL. */
const UNKNOWN_DISK_QUOTA = 50 * 1024 ** 3;

/** The quota for an agent whose settings give none. */
export function defaultQuotaOf({ sidecar }: Config): number {
  const disk = sidecar.state_dir && !databaseOf(sidecar) ? readDisk(sidecar.state_dir) : undefined;
  return disk ? Math.floor(disk.size * SHARE_OF_DISK) : UNKNOWN_DISK_QUOTA;
}

/** The folders that calls make a site write in. Without a state folder, none is watched. Call it once the sink is open. */
export function writtenFoldersOf({ sidecar, a2a }: Config): string[] {
  if (!sidecar.state_dir) return [];
  const { sink } = sidecar.telemetry;
  const outcomes = a2a?.egress_idempotency?.state_file;
  const state = databaseOf(sidecar) ? [] : [sidecar.state_dir, ...(outcomes ? [dirname(outcomes)] : [])];
  return statSync(sink, { throwIfNoEntry: false })?.isFile() && isAbsolute(sink)
    ? [...state, dirname(realpathSync(sink))]
    : state;
}
