import { join } from "node:path";
import { run, tempFolder } from "./binary.ts";
import type { Site } from "./site.ts";

const UNSHARE = ["unshare", "--map-root-user", "--mount"];

export const canMount: boolean =
  Bun.which("unshare") !== null && (await run([...UNSHARE, "mount", "-t", "tmpfs", "none", tempFolder()])).code === 0;

/** Starts a site whose state folder is a file system of 16 MiB that only its sidecar mounts. Gives a path to that folder. */
export async function startOnSmallDisk(site: Site): Promise<string> {
  const mount =
    'cp -a "$1/." "$2" && mount -t tmpfs -o size=16m,mode=700 none "$1" && cp -a "$2/." "$1" && shift 2 && exec "$@"';
  await site.start({ under: [...UNSHARE, "sh", "-c", mount, "sh", site.path("state"), tempFolder()] });
  return join(`/proc/${site.process?.pid}/root`, site.path("state"));
}
