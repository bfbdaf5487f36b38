import {
  createReadStream,
  createWriteStream,
  existsSync,
  fstatSync,
  lstatSync,
  renameSync,
  rmSync,
  statSync,
} from "node:fs";
import { open } from "node:fs/promises";
import { dirname } from "node:path";
import type { Clock } from "../lib/clock.ts";
import { readDisk } from "../lib/disk-space.ts";
import { syncDirectory } from "../lib/files.ts";
import type { Log } from "../telemetry/log.ts";
import { stampAt, stampsOf, timeOf } from "./rotated-files.ts";

const CHUNK_BYTES = 1024 * 1024;
/** Without `keep_files`, the rotated files may always hold this share of their disk, and more while it has room. */
const SHARE_OF_DISK = 1 / 4;
const SUFFIXES = ["", ".gz", ".gz.tmp"];

export interface RotationSettings {
  /** The size at which the file is moved aside. With 0 it never is. */
  rotate_bytes: number;
  /** How many rotated files stay. Without it, all do until they are about to fill the disk. */
  keep_files?: number | undefined;
}

/** Moves a full audit file aside, and compresses it later. */
export class AuditRotation {
  /** Whether a rotated file may be waiting. One may be left from the last run. */
  #hasWork = true;

  constructor(
    private readonly path: string,
    private readonly settings: () => RotationSettings,
    private readonly clock: Clock,
    private readonly log: Log,
  ) {}

  isDue(bytes: number): boolean {
    const { rotate_bytes: limit } = this.settings();
    return limit > 0 && bytes >= limit;
  }

  /**
   * Renames the file that `fd` writes, and calls `reopen`. It throws, and leaves the file where it was, unless this
   * process alone has been writing under that name: another writer would go on in a file that is about to be removed.
   */
  rotate(fd: number, expectedBytes: number, reopen: () => void): void {
    const { path } = this;
    const [written, named] = [fstatSync(fd), lstatSync(path)];
    if (named.ino !== written.ino) throw new Error(`${path} is a link, or was moved`);
    if (written.size !== expectedBytes) throw new Error(`another process changes ${path}`);
    // The names stay in order when the clock is set back.
    const last = stampsOf(path).at(-1);
    const rotated = `${path}.${stampAt(Math.max(this.clock.now(), last ? timeOf(last) + 1 : 0))}`;
    renameSync(path, rotated);
    try {
      reopen();
    } catch (error) {
      renameSync(rotated, path);
      throw error;
    }
    this.#hasWork = true;
  }

  /** Compresses the rotated files, and removes the oldest if there are too many. */
  async tidy(): Promise<void> {
    if (this.settings().keep_files === undefined) this.#makeRoom();
    if (!this.#hasWork) return;
    this.#hasWork = false;
    try {
      const files = this.#files();
      const expired = files.splice(0, files.length - (this.settings().keep_files ?? files.length));
      for (const file of expired) remove(file);
      for (const file of files) if (existsSync(file)) await compress(file);
    } catch (error) {
      this.#hasWork = true;
      throw error;
    }
  }

  /** Any caller's reads add to the audit, so without this one caller could fill the disk and stop all calls for good. */
  #makeRoom(): void {
    const disk = readDisk(dirname(this.path));
    const missing = disk ? 2 * disk.reserve - disk.free : 0;
    if (!disk || missing <= 0) return;
    const files = this.#files().map((file) => ({ file, bytes: sizeOf(file) }));
    const total = files.reduce((sum, { bytes }) => sum + bytes, 0);
    let excess = Math.min(missing, total - disk.size * SHARE_OF_DISK);
    for (const { file, bytes } of files) {
      // A file that is not compressed yet is about to shrink.
      if (excess <= 0 || existsSync(file)) return;
      remove(file);
      excess -= bytes;
      this.log.warn("a rotated audit file was deleted, as the disk is nearly full", { file: `${file}.gz` });
    }
  }

  /** The rotated files without their suffixes, oldest first. */
  #files(): string[] {
    return stampsOf(this.path).map((stamp) => `${this.path}.${stamp}`);
  }
}

function sizeOf(file: string): number {
  return statSync(`${file}.gz`, { throwIfNoEntry: false })?.size ?? 0;
}

function remove(file: string): void {
  for (const suffix of SUFFIXES) rmSync(file + suffix, { force: true });
}

/** Compresses off the event loop. The plain file goes only once the compressed one is whole and on disk. */
async function compress(file: string): Promise<void> {
  const [{ createGzip }, { pipeline }] = await Promise.all([import("node:zlib"), import("node:stream/promises")]);
  const draft = `${file}.gz.tmp`;
  try {
    rmSync(draft, { force: true });
    await pipeline(
      createReadStream(file, { highWaterMark: CHUNK_BYTES }),
      // A quick level, because calls need the same processors.
      createGzip({ level: 3, chunkSize: CHUNK_BYTES }),
      createWriteStream(draft, { flags: "wx", mode: 0o600 }),
    );
    await using written = await open(draft, "r+");
    await written.sync();
    renameSync(draft, `${file}.gz`);
  } finally {
    rmSync(draft, { force: true });
  }
  syncDirectory(dirname(file));
  rmSync(file);
}
