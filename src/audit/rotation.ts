import { createReadStream, createWriteStream, existsSync, fstatSync, lstatSync, renameSync, rmSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname } from "node:path";
import type { Clock } from "../lib/clock.ts";
import { syncDirectory } from "../lib/files.ts";
import { stampAt, stampsOf, timeOf } from "./rotated-files.ts";

const CHUNK_BYTES = 1024 * 1024;

export interface RotationSettings {
  /** The size at which the file is moved aside. With 0 it never is. */
  rotate_bytes: number;
  /** How many rotated files stay. Without it, all do. */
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

  /** Compresses the rotated files, and removes the oldest beyond `keep_files`. */
  async tidy(): Promise<void> {
    if (!this.#hasWork) return;
    this.#hasWork = false;
    try {
      const files = stampsOf(this.path).map((stamp) => `${this.path}.${stamp}`);
      const expired = files.splice(0, files.length - (this.settings().keep_files ?? files.length));
      for (const file of expired) for (const suffix of ["", ".gz", ".gz.tmp"]) rmSync(file + suffix, { force: true });
      for (const file of files) if (existsSync(file)) await compress(file);
    } catch (error) {
      this.#hasWork = true;
      throw error;
    }
  }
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
