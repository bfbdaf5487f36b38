export interface JsonLimits {
  maxBytes: number;
  /** The outermost value is at depth 1. */
  maxDepth: number;
  /** Every value is a node; member names are not. */
  maxNodes: number;
  maxDigits?: number;
}

export type JsonFaultKind = "size" | "depth" | "nodes" | "digits" | "encoding" | "syntax" | "duplicate";

const FAULTS: Record<JsonFaultKind, string> = {
  size: "the body is larger than a2a.max_request_body_bytes",
  depth: "the JSON nests deeper than a2a.max_json_nesting_depth",
  nodes: "the JSON has more values than a2a.max_json_nodes",
  digits: "a number has too many digits",
  encoding: "the body is not valid UTF-8",
  syntax: "the body is not JSON",
  duplicate: "an object has the same member twice",
};

/** Why a body was not admitted. The message never quotes the body. */
export class JsonFault extends Error {
  constructor(
    readonly kind: JsonFaultKind,
    /** For a body with duplicate members, the value that `JSON.parse` gives. */
    readonly value?: unknown,
  ) {
    super(FAULTS[kind]);
  }
}

export const QUOTE = 0x22;
const BACKSLASH = 0x5c;
export const COMMA = 0x2c;
export const COLON = 0x3a;
export const OPEN_OBJECT = 0x7b;
export const CLOSE_OBJECT = 0x7d;
export const OPEN_ARRAY = 0x5b;
export const CLOSE_ARRAY = 0x5d;
export const SPACE = 0x20;

/**
 * Finds the quote that ends a string, given a position inside it that is not escaped. Returns -1 if the bytes end
 * first, or -2 if they end on a backslash that escapes whatever comes next.
 */
export function endOfString(bytes: Uint8Array, from: number): number {
  for (let start = from; ; ) {
    const quote = bytes.indexOf(QUOTE, start);
    const end = quote < 0 ? bytes.length : quote;
    let run = end;
    while (run > start && bytes[run - 1] === BACKSLASH) run--;
    const escaped = (end - run) % 2 === 1;
    if (quote < 0) return escaped ? -2 : -1;
    if (!escaped) return quote;
    start = quote + 1;
  }
}

/**
 * Measures JSON as it arrives and throws at the first limit passed, so that nothing over a limit is ever parsed.
 * The counts are exact for valid JSON; telling valid from invalid is left to the parser.
 */
export class JsonCounter {
  bytes = 0;
  nodes = 0;
  deepest = 0;
  /** Object members as written. A parsed value with fewer had duplicates. */
  members = 0;
  /** For each open container, whether it is an array. */
  readonly #open: boolean[] = [];
  #valueIsNext = true;
  #inString = false;
  #escaped = false;

  constructor(readonly limits: JsonLimits) {}

  write(chunk: Uint8Array): void {
    this.bytes += chunk.length;
    if (this.bytes > this.limits.maxBytes) throw new JsonFault("size");
    if (chunk.length === 0) return;
    const open = this.#open;
    let at = this.#inString ? this.#skipString(chunk, this.#escaped ? 1 : 0) : 0;
    while (at < chunk.length) {
      const byte = chunk[at++] as number;
      if (byte <= SPACE) continue;
      if (byte === COMMA) {
        this.#valueIsNext = open[open.length - 1] === true;
      } else if (byte === COLON) {
        this.members++;
        this.#valueIsNext = true;
      } else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) {
        open.pop();
        this.#valueIsNext = false;
      } else {
        const opens = byte === OPEN_OBJECT || byte === OPEN_ARRAY;
        if (this.#valueIsNext || opens) this.#countValue();
        this.#valueIsNext = byte === OPEN_ARRAY;
        if (opens) open.push(byte === OPEN_ARRAY);
        else if (byte === QUOTE) at = this.#skipString(chunk, at);
      }
    }
  }

  #countValue(): void {
    if (this.#open.length >= this.deepest) this.deepest = this.#open.length + 1;
    if (this.deepest > this.limits.maxDepth) throw new JsonFault("depth");
    if (++this.nodes > this.limits.maxNodes) throw new JsonFault("nodes");
  }

  #skipString(chunk: Uint8Array, from: number): number {
    const end = endOfString(chunk, from);
    this.#inString = end < 0;
    this.#escaped = end === -2;
    return end < 0 ? chunk.length : end + 1;
  }
}

/** Tracks how much of a body's limits is used while a reply is put together from pieces. */
export class JsonBudget {
  /** Room for the envelope around the pieces. */
  #bytes = 2048;
  #nodes = 16;

  constructor(private readonly limits: JsonLimits) {}

  /** Counts a piece that will have `depth` containers around it, and says whether everything so far fits. */
  take(json: string, depth: number): boolean {
    const piece = new JsonCounter({ maxBytes: Infinity, maxDepth: Infinity, maxNodes: Infinity });
    piece.write(Buffer.from(json));
    this.#bytes += piece.bytes + 1;
    this.#nodes += piece.nodes;
    const { maxBytes, maxNodes, maxDepth } = this.limits;
    return this.#bytes <= maxBytes && this.#nodes <= maxNodes && depth + piece.deepest <= maxDepth;
  }
}
