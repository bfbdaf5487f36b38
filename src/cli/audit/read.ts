import { createReadStream, statSync } from "node:fs";
import { pipeline, type Readable } from "node:stream";
import { createGunzip } from "node:zlib";
import { fileProblem } from "../../config/file-fields.ts";
import { OperatorError } from "../../lib/errors.ts";
import { counted } from "../wording.ts";
import { RecordedEvent } from "./event.ts";

const MAX_LINE_CHARS = 1024 * 1024;
const CHUNK_BYTES = 256 * 1024;

export type Filter = (event: RecordedEvent) => boolean;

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
    for await (const lines of this.#lines()) {
      const batch: RecordedEvent[] = [];
      for (const line of lines) {
        number++;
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

  #open(): AsyncIterable<Uint8Array> {
    if (this.path === "-") return Bun.stdin.stream();
    const file: Readable = createReadStream(this.path, { highWaterMark: CHUNK_BYTES });
    return this.path.endsWith(".gz") ? pipeline(file, createGunzip({ chunkSize: CHUNK_BYTES }), () => {}) : file;
  }

  /** A line that is too long is cut off just past the limit, so that memory stays bounded. */
  async *#lines(): AsyncGenerator<string[]> {
    const decoder = new TextDecoder();
    let rest = "";
    for await (const chunk of this.bytes()) {
      const lines = decoder.decode(chunk, { stream: true }).split("\n");
      lines[0] = rest.length > MAX_LINE_CHARS ? rest : rest + lines[0];
      rest = lines.pop() ?? "";
      yield lines;
    }
    yield [rest + decoder.decode()];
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
