import { closeSync, createReadStream, readSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { pipeline, type Readable } from "node:stream";
import { createGunzip } from "node:zlib";
import { type AuditPart, auditParts, rotatedFrom } from "../../audit/rotated-files.ts";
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
function* chunksOf(fd: number): Generator<Uint8Array> {
  const buffer = Buffer.allocUnsafe(CHUNK_BYTES);
  try {
    for (let length = readSync(fd, buffer); length > 0; length = readSync(fd, buffer)) yield buffer.subarray(0, length);
  } finally {
    closeSync(fd);
  }
}

/** The content of an open file, which is then closed. A chunk is valid only until the next is asked for. */
export function contentOf({
  path,
  fd,
}: Pick<AuditPart, "path" | "fd">): AsyncIterable<Uint8Array> | Iterable<Uint8Array> {
  if (!path.endsWith(".gz")) return chunksOf(fd);
  const file = createReadStream("", { fd, highWaterMark: CHUNK_BYTES });
  return pipeline(file, createGunzip({ chunkSize: CHUNK_BYTES }), () => {});
}

/** The files that were named, each once. A rotated file is left out if the file that it came from, which brings it, is there. */
export function distinctFiles(names: readonly string[]): string[] {
  const byPath = new Map(names.map((name) => [resolve(name), name]));
  const isBrought = (path: string): boolean => byPath.has(rotatedFrom(path.replace(/\.tmp$/, "")) ?? "");
  return [...byPath].flatMap(([path, name]) => (isBrought(path) ? [] : name));
}

/** A file of events, after those that the sidecar has rotated from it, read a chunk at a time. `-` is standard input. */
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
    let name = this.name;
    try {
      if (!this.canBeReadTwice) return yield* this.#stream();
      for (const part of auditParts(this.path)) {
        name = part.stamp ? part.path : this.name;
        yield* contentOf(part);
      }
    } catch (error) {
      throw new OperatorError(`${fileProblem(name, error)}.`);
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

  #stream(): AsyncIterable<Uint8Array> {
    if (this.path === "-") return Bun.stdin.stream();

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
