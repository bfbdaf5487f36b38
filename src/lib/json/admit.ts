import { turnForHeavyWork } from "../event-loop.ts";
import { JsonFault, type JsonLimits, type JsonShape, measureJson } from "./counter.ts";
import { isExactNumber, parseLongNumbers } from "./exact.ts";

export type JsonObject = Record<string, unknown>;

/** JSON that is within its limits and that every parser reads the same way, with its original bytes. */
export interface AdmittedJson {
  bytes: Uint8Array;
  value: unknown;
}

/** Is told how much memory a body will take before it is parsed, and refuses it by throwing. */
export type ReserveMemory = (bytes: number) => void;

/** What a parsed value takes beside its text. It is what makes a body of many small values expensive. */
const BYTES_PER_NODE = 64;

/** A byte order mark is kept, so that the parser refuses it: these bytes go on to other parsers unchanged. */
const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !isExactNumber(value);
}

/** True for `application/json` or `otherType`, alone or with a UTF-8 charset, and without compression. */
export function isPlainJson(headers: Headers, otherType?: string): boolean {
  const type = (headers.get("content-type") ?? "").replace(/\s*;\s*charset="?utf-?8"?$/i, "").toLowerCase();
  return (type === "application/json" || type === otherType) && isUncompressed(headers);
}

export function isEventStream(headers: Headers): boolean {
  return /^text\/event-stream\s*(;|$)/i.test(headers.get("content-type") ?? "");
}

export function isUncompressed(headers: Headers): boolean {
  return (headers.get("content-encoding")?.toLowerCase() ?? "identity") === "identity";
}

/** Reads a body of at most `maxBytes`. A large one is returned only when it is its turn to use the processor. */
export async function readBytes(message: Request | Response, maxBytes: number): Promise<Uint8Array> {
  const declared = Number(message.headers.get("content-length") ?? Number.NaN);
  if (declared > maxBytes) throw new JsonFault("size");
  const isBounded = declared <= maxBytes && !message.headers.has("transfer-encoding");
  const bytes = isBounded ? await message.bytes() : await readChunks(message.body ?? [], maxBytes);
  if (bytes.length > maxBytes) throw new JsonFault("size");
  await turnForHeavyWork(bytes.length);
  return bytes;
}

async function readChunks(body: AsyncIterable<Uint8Array> | Uint8Array[], maxBytes: number): Promise<Uint8Array> {
  const chunks: Uint8Array[] = [];
  let length = 0;
  for await (const chunk of body) {
    length += chunk.length;
    if (length > maxBytes) throw new JsonFault("size");
    chunks.push(chunk);
  }
  return Buffer.concat(chunks, length);
}

export async function readJson(
  message: Request | Response,
  limits: JsonLimits,
  reserve?: ReserveMemory,
): Promise<AdmittedJson> {
  return admitJson(await readBytes(message, limits.maxBytes), limits, reserve);
}

export function admitJson(
  bytes: Uint8Array,
  limits: JsonLimits,
  reserve?: ReserveMemory,
): AdmittedJson & { shape: JsonShape } {
  const shape = measureJson(bytes, limits);
  const { nodes, members, mayLoseDigits } = shape;
  reserve?.(bytes.length + nodes * BYTES_PER_NODE);
  let value: unknown;
  try {
    const text = utf8.decode(bytes);
    value = mayLoseDigits ? parseLongNumbers(text, limits.maxDigits) : JSON.parse(text);
  } catch (error) {
    if (error instanceof JsonFault) throw error;
    throw new JsonFault(error instanceof SyntaxError ? "syntax" : "encoding");
  }
  if (countMembers(value) !== members) throw new JsonFault("duplicate", value);
  return { bytes, value, shape };
}

function countMembers(value: unknown): number {
  if (typeof value !== "object") return 0;
  let count = 0;
  if (Array.isArray(value)) for (const item of value) count += countMembers(item);
  else if (isObject(value)) for (const name in value) count += 1 + countMembers(value[name]);
  return count;
}
