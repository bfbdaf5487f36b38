import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import type { Clock } from "../lib/clock.ts";
import { type DiskSpace, readDisk } from "../lib/disk-space.ts";
import { Refusal } from "../lib/errors.ts";
import type { Usage } from "./usage.ts";

const MIB = 1024 * 1024;
/** A message that continues accepted work may use all but this share of the reserve. */
const LAST_SHARE = 1 / 4;
/** SQLite writes everything to its log first, and then to its main file. */
const COPIES_ON_DISK = 2;
/** Use is reported for this much of the free space, so that a large disk that is mostly full raises no warning. */
const WATCHED_BYTES = 4096 * MIB;
const FRESH_MS = 100;
const FRESH_BYTES = MIB;

/** What SQLite's logs in a folder hold. Their main files will need as much room again. */
function loggedBytes(folder: string): number {
  try {
    const logs = readdirSync(folder).filter((name) => name.endsWith("-wal"));
    return logs.reduce((total, name) => total + statSync(join(folder, name)).size, 0);
  } catch {
    // A folder or a log that is gone needs no room.
    return 0;
  }
}

/** Refuses new work while a disk that the sidecar writes is nearly full, so that accepted work can still end. */
export class DiskLimit {
  readonly #folders: string[];
  #readings: DiskSpace[] = [];
  #logged = 0;
  #readAt = Number.NEGATIVE_INFINITY;
  /** The bytes of admitted messages that may not be on disk yet, and those admitted since the last reading. */
  #held = 0;
  #admitted = 0;

  constructor(
    private readonly folders: readonly string[],
    private readonly clock: Clock,
  ) {
    const byDevice = Map.groupBy(folders, (folder) => statSync(folder, { throwIfNoEntry: false })?.dev);
    this.#folders = [...byDevice.values()].flatMap((same) => same.slice(0, 1));
  }

  /** Whether a disk has less than twice its reserve free. */
  get isLow(): boolean {
    return this.#lacks(0, 2);
  }

  /** Whether `bytes` fit outside the reserve. It is for data that the sidecar can do without. */
  hasRoomFor(bytes: number): boolean {
    this.#admitted += bytes;
    return !this.#lacks(bytes, 1);
  }

  /** Throws unless there is room for a message that stores `bytes`. Call the returned function when its call has ended. */
  admit(bytes: number, { continuesWork }: { continuesWork: boolean }): () => void {
    if (this.#lacks(bytes, continuesWork ? LAST_SHARE : 1)) {
      const detail = "the sidecar's disk is nearly full, so it takes no new work";
      throw new Refusal("ERR_STATE_STORE_UNAVAILABLE", detail, { retryAfterSeconds: 30, undelivered: true });
    }
    this.#held += bytes;
    this.#admitted += bytes;
    return () => {
      this.#held -= bytes;
    };
  }

  usages(): Usage[] {
    return this.#read().map(({ folder, size, free, reserve }) => {
      const limit = Math.min(size - reserve, WATCHED_BYTES);
      const used = Math.min(Math.max(0, limit - (free - this.#logged - reserve)), limit);
      return { name: "disk", used, limit, holder: `on the disk of ${folder}` };
    });
  }

  #lacks(bytes: number, shareOfReserve: number): boolean {
    const needed = COPIES_ON_DISK * (bytes + this.#held);
    return this.#read().some(({ free, reserve }) => {
      // Accepted work may use the room that the logs will need, since that is inside the reserve.
      const logged = shareOfReserve < 1 ? 0 : this.#logged;
      return free - logged - needed < reserve * shareOfReserve;
    });
  }

  #read(): DiskSpace[] {
    const now = this.clock.elapsed();
    if (now - this.#readAt >= FRESH_MS || this.#admitted >= FRESH_BYTES) {
      this.#readings = this.#folders.flatMap((folder) => readDisk(folder) ?? []);
      // Logs are small beside a disk with plenty of room, so they are looked at only when it runs short.
      const isShort = this.#readings.some(({ free, reserve }) => free < 4 * reserve);
      this.#logged = isShort ? [...new Set(this.folders)].reduce((total, folder) => total + loggedBytes(folder), 0) : 0;
      [this.#readAt, this.#admitted] = [now, 0];
    }
    return this.#readings;
  }
}
