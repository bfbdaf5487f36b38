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
export const BACKSLASH = 0x5c;
export const COMMA = 0x2c;
export const COLON = 0x3a;
export const OPEN_OBJECT = 0x7b;
export const CLOSE_OBJECT = 0x7d;
export const OPEN_ARRAY = 0x5b;
export const CLOSE_ARRAY = 0x5d;
export const SPACE = 0x20;
const PLUS = 0x2b;
const MINUS = 0x2d;
const POINT = 0x2e;
const ZERO = 0x30;
const NINE = 0x39;
const CAPITAL_E = 0x45;
const SMALL_E = 0x65;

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

/** A string this short is quicker to step through than to search. */
const SHORT_STRING_BYTES = 32;
/** A double holds any number with at most this many digits, its point included, and this many in its exponent. */
const SAFE_DIGITS = 15;
const SAFE_EXPONENT_DIGITS = 2;

export interface JsonShape {
  nodes: number;
  deepest: number;
  /** Object members as written. A parsed value with fewer had duplicates. */
  members: number;
  /** False if a double holds every number exactly as it was written. */
  mayLoseDigits: boolean;
}

export const NO_JSON_LIMITS: JsonLimits = { maxBytes: Infinity, maxDepth: Infinity, maxNodes: Infinity };

/** The position of the quote that ends the string whose content begins at `from`, or else the end of the bytes. */
export function closingQuote(bytes: Uint8Array, from: number): number {
  const stop = Math.min(from + SHORT_STRING_BYTES, bytes.length);
  let at = from;
  for (; at < stop; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) return at;
    if (byte === BACKSLASH) break;
  }
  const end = endOfString(bytes, at);
  return end < 0 ? bytes.length : end;
}

/** Whether a number begins at `from` that a double may not hold exactly. */
export function isLongNumber(bytes: Uint8Array, from: number): boolean {
  let room = SAFE_DIGITS;
  for (let at = from; at < bytes.length && room >= 0; at++) {
    const byte = bytes[at] as number;
    if ((byte >= ZERO && byte <= NINE) || byte === POINT) room--;
    else if (byte === SMALL_E || byte === CAPITAL_E) room = SAFE_EXPONENT_DIGITS;
    else if (byte !== PLUS && byte !== MINUS) break;
  }
  return room < 0;
}

/**
 * Measures JSON and throws at the first limit passed, so that nothing over a limit is ever parsed. The counts are exact
 * for valid JSON; telling valid from invalid is left to the parser.
 */
export function measureJson(bytes: Uint8Array, { maxBytes, maxDepth, maxNodes }: JsonLimits): JsonShape {
  if (bytes.length > maxBytes) throw new JsonFault("size");
  /** For each depth, whether the container that is open there is an array. */
  const isArray = [false];
  let nodes = 0;
  let deepest = 0;
  let members = 0;
  let depth = 0;
  let valueIsNext = true;
  let mayLoseDigits = false;
  for (let at = 0; at < bytes.length; at++) {
    const byte = bytes[at] as number;
    if (byte <= SPACE) continue;
    if (byte === COMMA) {
      valueIsNext = isArray[depth] === true;
    } else if (byte === COLON) {
      members++;
      valueIsNext = true;
    } else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) {
      if (depth > 0) depth--;
      valueIsNext = false;
    } else {
      const opens = byte === OPEN_OBJECT || byte === OPEN_ARRAY;
      if (valueIsNext || opens) {
        if (depth >= deepest) deepest = depth + 1;
        if (deepest > maxDepth) throw new JsonFault("depth");
        if (++nodes > maxNodes) throw new JsonFault("nodes");
        if (byte >= MINUS && byte <= NINE && isLongNumber(bytes, at)) mayLoseDigits = true;
      }
      valueIsNext = byte === OPEN_ARRAY;
      if (opens) isArray[++depth] = valueIsNext;
      // With `| 0` the compiler keeps `at` as an integer, which halves the time of this loop.
      else if (byte === QUOTE) at = closingQuote(bytes, at + 1) | 0;
    }
  }
  return { nodes, deepest, members, mayLoseDigits };
}

export type JsonSize = Pick<JsonShape, "nodes" | "deepest">;

/** A piece of JSON with what it takes of a body's limits, so that it can be counted many times and measured once. */
export class MeasuredJson {
  readonly bytes: Uint8Array;
  readonly shape: JsonSize;

  /** `shape` is for JSON that is made of pieces which have been measured already. */
  constructor(json: string, shape?: JsonSize) {
    this.bytes = Buffer.from(json);
    this.shape = shape ?? measureJson(this.bytes, NO_JSON_LIMITS);
  }
}

/** Tracks how much of a body's limits is used while a reply is put together from pieces. */
export class JsonBudget {
  /** Room for the envelope around the pieces. */
  #bytes = 2048;
  #nodes = 16;

  constructor(private readonly limits: JsonLimits) {}

  hasRoomFor(bytes: number): boolean {
    return this.#bytes + bytes < this.limits.maxBytes;
  }

  /** Counts a piece that will have `depth` containers around it, and says whether everything so far fits. */
  take(json: string | MeasuredJson, depth: number): boolean {
    const { bytes, shape: piece } = typeof json === "string" ? new MeasuredJson(json) : json;
    this.#bytes += bytes.length + 1;
    this.#nodes += piece.nodes;
    const { maxBytes, maxNodes, maxDepth } = this.limits;
    return this.#bytes <= maxBytes && this.#nodes <= maxNodes && depth + piece.deepest <= maxDepth;
  }
}
