import { accessSync, closeSync, constants, fstatSync, readSync, statSync } from "node:fs";
import { basename } from "node:path";
import { type AuditPart, auditParts, openRotated, stampsOf } from "../../audit/rotated-files.ts";
import { fileProblem } from "../../config/file-fields.ts";
import { readConfig } from "../../config/load.ts";
import { OperatorError } from "../../lib/errors.ts";
import { AdminClient } from "../admin/client.ts";
import { type Input, tell } from "../command.ts";
import { readNamedFile } from "../context.ts";
import { RecordedEvent } from "./event.ts";
import { blocksOf, NEWLINE } from "./lines.ts";
import { contentOf, type Filter } from "./read.ts";

const CHUNK_BYTES = 1024 * 1024;

/** How often followed files are looked at. */
export const FOLLOW_MS = 200;

/** A source of audit events that goes on. */
export interface Followed {
  /** Whether earlier events exist that it will not give. */
  readonly isPartial: boolean;
  /** The events that have come since the last call. No batch is empty. */
  batches(filter: Filter): AsyncGenerator<RecordedEvent[]>;
}

function eventsIn(lines: readonly string[], filter: Filter): RecordedEvent[] {
  return lines.flatMap((line) => RecordedEvent.parse(line.trim()) ?? []).filter(filter);
}

async function* rotatedEvents(part: AuditPart, skipBytes: number, filter: Filter): AsyncGenerator<RecordedEvent[]> {
  let passed = 0;
  try {
    for await (const block of blocksOf(contentOf(part))) {
      const batch = eventsIn(block.toString("utf8", Math.max(0, skipBytes - passed)).split("\n"), filter);
      passed += block.length;
      if (batch.length > 0) yield batch;
    }
  } catch (error) {
    tell(`warning: ${fileProblem(part.path, error)}, so some of its events are missing`);
  }
}

/** The size of a rotated file's content. A gzip file ends with it, modulo 2^32. */
function contentBytes(path: string, stamp: string): number {
  const part = openRotated(path, stamp);
  if (!part) return 0;
  const [{ size }, last] = [fstatSync(part.fd), Buffer.alloc(4)];
  readSync(part.fd, last, 0, last.length, Math.max(0, size - last.length));
  closeSync(part.fd);
  return part.path.endsWith(".gz") ? last.readUInt32LE() : size;
}

/**
 * An audit file that is being written, after the files that the sidecar has rotated from it. When other log rotation
 * moves or truncates it, the new file is read from its start.
 */
export class FollowedFile implements Followed {
  /** The file that is being written, once the rotated ones have been read. */
  #fd: number | undefined;
  #offset = 0;
  /** The stamp of the last rotated file that was read or left out. */
  #after = "";
  /** How much of the next file is older than the backlog. */
  #skipBytes: number;
  readonly isPartial: boolean;

  /** It starts at most `backlogBytes` before the present end. */
  constructor(
    readonly path: string,
    backlogBytes = Number.POSITIVE_INFINITY,
  ) {
    if (basename(path) === "-" || path.endsWith(".gz") || !readNamedFile(path, (at) => statSync(at).isFile()))
      throw new OperatorError(`${path} cannot be followed. Name a plain audit file that is not compressed.`);
    readNamedFile(path, (at) => accessSync(at, constants.R_OK));
    const older = stampsOf(path);
    let bytes = statSync(path).size;
    while (bytes < backlogBytes && older.length > 0)
      bytes += readNamedFile(path, (at) => contentBytes(at, older.pop() as string));
    this.#after = older.at(-1) ?? "";
    this.#skipBytes = Math.max(0, bytes - backlogBytes);
    this.isPartial = this.#skipBytes > 0 || older.length > 0;
  }

  async *batches(filter: Filter): AsyncGenerator<RecordedEvent[]> {
    if (this.#fd !== undefined) {
      const named = statSync(this.path, { throwIfNoEntry: false });
      // If the open file has been rotated, it now has the first stamp after those that were read.
      const rotatedAs = stampsOf(this.path).find((stamp) => stamp > this.#after);
      const { ino, size } = fstatSync(this.#fd);
      if (size < this.#offset) this.#offset = 0;
      yield* this.#readTo(this.#fd, size, filter);
      // After a move by another program, the sidecar writes on until it is told to reopen, and the new file stays empty.
      if (!named || named.ino === ino || (named.size === 0 && !rotatedAs)) return;
      closeSync(this.#fd);
      [this.#fd, this.#after] = [undefined, rotatedAs ?? this.#after];
    }
    for (const part of auditParts(this.path, this.#after)) {
      const skipBytes = this.#skipBytes;
      this.#skipBytes = 0;
      if (part.stamp) {
        yield* rotatedEvents(part, skipBytes, filter);
        this.#after = part.stamp;
      } else {
        [this.#fd, this.#offset] = [part.fd, skipBytes];
        yield* this.#readTo(part.fd, fstatSync(part.fd).size, filter);
      }
    }
  }

  /** Half a line waits for its rest, unless it is longer than any event. */
  *#readTo(fd: number, size: number, filter: Filter): Generator<RecordedEvent[]> {
    while (this.#offset < size) {
      const buffer = Buffer.allocUnsafe(Math.min(CHUNK_BYTES, size - this.#offset));
      const chunk = buffer.subarray(0, readSync(fd, buffer, 0, buffer.length, this.#offset));
      const whole = chunk.lastIndexOf(NEWLINE) + 1;
      if (whole === 0 && chunk.length < CHUNK_BYTES) return;
      this.#offset += whole || chunk.length;
      const batch = eventsIn(chunk.toString("utf8", 0, whole).split("\n"), filter);
      if (batch.length > 0) yield batch;
    }
  }
}

/** The events of a running sidecar from now on, for a site that writes them to no file. It outlasts a restart. */
export class FollowedSidecar implements Followed {
  readonly isPartial = true;
  readonly #lines: string[] = [];

  private constructor() {}

  /** Throws if the sidecar is not running. */
  static async open(admin: AdminClient): Promise<FollowedSidecar> {
    const followed = new FollowedSidecar();
    void followed.#collect(admin, await admin.stream("/v1/audit"));
    return followed;
  }

  async *batches(filter: Filter): AsyncGenerator<RecordedEvent[]> {
    const batch = eventsIn(this.#lines.splice(0), filter);
    if (batch.length > 0) yield batch;
  }

  async #collect(admin: AdminClient, first: AsyncGenerator<string[]>): Promise<void> {
    for await (const lines of admin.reconnecting("/v1/audit", first)) {
      if (!lines) tell("warning: the connection to the sidecar ended, so events are missing until it is made again");
      for (const line of lines ?? []) this.#lines.push(line);
    }
  }
}

/** Follows the site's audit file, or the running sidecar where the sink is not a file. */
export async function followSite(input: Input, backlogBytes?: number): Promise<Followed> {
  const { sink } = readConfig(input.configPath).sidecar.telemetry;
  const isFile =
    sink !== "stdout" &&
    sink !== "none" &&
    !sink.startsWith("/dev/") &&
    statSync(sink, { throwIfNoEntry: false })?.isFile();
  return isFile ? new FollowedFile(sink, backlogBytes) : FollowedSidecar.open(AdminClient.of(input));
}
