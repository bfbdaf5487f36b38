import { closeSync, createReadStream, openSync, readSync, statSync } from "node:fs";
import { pipeline, type Readable } from "node:stream";
import { createGunzip } from "node:zlib";
import { fileProblem } from "../../config/file-fields.ts";
import { OperatorError } from "../../lib/errors.ts";
import { counted } from "../wording.ts";
import { RecordedEvent } from "./event.ts";

import { blocksOf, MAX_LINE_CHARS, NEWLINE, Prefilter } from "./lines.ts";

const CHUNK_BYTES = 256 * 1024;

export interface Filter {
  (event: RecordedEvent): boolean;
  /** Where it is given, every event that passes has one of these texts within a field. */
  texts?: readonly string[];
}

/** Reads into one buffer again and again, which takes a fraction of a stream's processor time. */
function* chunksOf(path: string): Generator<Uint8Array> {
  const [fd, buffer] = [openSync(path, "r"), Buffer.allocUnsafe(CHUNK_BYTES)];
  try {
    for (let length = readSync(fd, buffer); length > 0; length = readSync(fd, buffer)) yield buffer.subarray(0, length);
  } finally {
    closeSync(fd);
  }
}

/** A file of events, read a chunk at a time. `-` is standard input. */
export class AuditFile {
  #events = 0;
  #skipped = 0;
  #firstSkipped = 0;

  /** `name` is shown in messages. `path` differs from it for a temporary copy of a pipe. */
  constructor(
    readonly name: string,
    private readonly path = name,
  ) {}

  get canBeReadTwice(): boolean {
    return this.path !== "-" && statSync(this.path, { throwIfNoEntry: false })?.isFile() === true;
  }

  /** A warning, if the last read skipped lines that are not events. */
  get warning(): string | undefined {
    if (this.#skipped === 0) return undefined;
    return `${this.name}: skipped ${counted(this.#skipped, "line")} with no audit event, the first at line ${this.#firstSkipped}`;
  }

  /** A chunk is valid only until the next is asked for. */
  async *bytes(): AsyncGenerator<Uint8Array> {
    try {
      yield* this.#open();
    } catch (error) {
      throw new OperatorError(`${fileProblem(this.name, error)}.`);
    }
  }

  /** The events that pass, in the file's order. No batch is empty. */
  async *batches(filter: Filter): AsyncGenerator<RecordedEvent[]> {
    [this.#events, this.#skipped] = [0, 0];
    let number = 0;
    const prefilter = Prefilter.of(filter.texts);
    for await (const block of blocksOf(this.bytes())) {
      const batch: RecordedEvent[] = [];
      const cannotPass = prefilter?.within(block);
      for (let start = 0, end = 0; start < block.length; start = end + 1) {
        end = block.indexOf(NEWLINE, start);
        number++;
        // Every line up to the first event is parsed, so that a file of other JSON is still refused.
        if (this.#events > 0 && cannotPass?.(start, end)) continue;
        const line = block.toString("utf8", start, end);
        const text = line.trim();
        const event = line.length > MAX_LINE_CHARS ? undefined : RecordedEvent.parse(text);
        if (event) this.#events++;
        else if (text && this.#skipped++ === 0) this.#firstSkipped = number;
        if (event && filter(event)) batch.push(event);
      }
      if (batch.length > 0) yield batch;
    }
    if (this.#events === 0 && this.#skipped > 0) {
      throw new OperatorError(
        `${this.name} holds no audit event. Name a file that sidecar.telemetry.sink wrote: UTF-8, one JSON object on each line.`,
      );
    }
  }

  #open(): AsyncIterable<Uint8Array> | Iterable<Uint8Array> {
    if (this.path === "-") return Bun.stdin.stream();
    if (this.canBeReadTwice && !this.path.endsWith(".gz")) return chunksOf(this.path);
    const file: Readable = createReadStream(this.path, { highWaterMark: CHUNK_BYTES });
    return this.path.endsWith(".gz") ? pipeline(file, createGunzip({ chunkSize: CHUNK_BYTES }), () => {}) : file;
  }
}

interface Cursor {
  batches: AsyncGenerator<RecordedEvent[]>;
  /** What is left of the current batch, last first. */
  waiting: RecordedEvent[];
}

function nextTime({ waiting }: Cursor): number {
  return waiting.at(-1)?.timeMs ?? 0;
}

/** The events of all the files by time, holding one batch of each. Each file keeps its own order. */
export async function* merged(
  files: readonly Pick<AuditFile, "batches">[],
  filter: Filter,
): AsyncGenerator<RecordedEvent[]> {
  let cursors = files.map((file): Cursor => ({ batches: file.batches(filter), waiting: [] }));
  for (;;) {
    for (const cursor of cursors) {
      if (cursor.waiting.length === 0) cursor.waiting = (await cursor.batches.next()).value?.reverse() ?? [];
    }
    cursors = cursors.filter(({ waiting }) => waiting.length > 0);
    if (cursors.length === 0) return;
    const batch: RecordedEvent[] = [];
    for (let left = 1; left > 0; ) {
      const { waiting } = cursors.reduce((a, b) => (nextTime(b) < nextTime(a) ? b : a));
      batch.push(waiting.pop() as RecordedEvent);
      left = waiting.length;
    }
    yield batch;
  }
}
