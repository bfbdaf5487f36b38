import { closeSync, fstatSync, openSync, readSync, statSync } from "node:fs";
import { basename } from "node:path";
import { readConfig } from "../../config/load.ts";
import { OperatorError } from "../../lib/errors.ts";
import { AdminClient } from "../admin/client.ts";
import { type Input, tell } from "../command.ts";
import { readNamedFile } from "../context.ts";
import { RecordedEvent } from "./event.ts";
import { NEWLINE } from "./lines.ts";
import type { Filter } from "./read.ts";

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

/** An audit file that is being written. When log rotation moves or truncates it, the new file is read from its start. */
export class FollowedFile implements Followed {
  #fd: number;
  #offset: number;
  readonly isPartial: boolean;

  /** It starts at most `backlogBytes` before the file's present end. */
  constructor(
    readonly path: string,
    backlogBytes = Number.POSITIVE_INFINITY,
  ) {
    if (basename(path) === "-" || path.endsWith(".gz") || !readNamedFile(path, (at) => statSync(at).isFile()))
      throw new OperatorError(`${path} cannot be followed. Name a plain audit file that is not compressed.`);
    this.#fd = readNamedFile(path, (at) => openSync(at, "r"));
    this.#offset = Math.max(0, fstatSync(this.#fd).size - backlogBytes);
    this.isPartial = this.#offset > 0;
  }

  async *batches(filter: Filter): AsyncGenerator<RecordedEvent[]> {
    // The sidecar writes to a moved file until it is told to reopen, so the old one is left only once the new one grows.
    const named = statSync(this.path, { throwIfNoEntry: false });
    const { ino, size } = fstatSync(this.#fd);
    if (size < this.#offset) this.#offset = 0;
    yield* this.#readTo(size, filter);
    if (!named || named.ino === ino || named.size === 0) return;
    const next = readNamedFile(this.path, (at) => openSync(at, "r"));
    closeSync(this.#fd);
    [this.#fd, this.#offset] = [next, 0];
    yield* this.#readTo(named.size, filter);
  }

  /** Half a line waits for its rest, unless it is longer than any event. */
  *#readTo(size: number, filter: Filter): Generator<RecordedEvent[]> {
    while (this.#offset < size) {
      const buffer = Buffer.allocUnsafe(Math.min(CHUNK_BYTES, size - this.#offset));
      const chunk = buffer.subarray(0, readSync(this.#fd, buffer, 0, buffer.length, this.#offset));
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
