import { JsonCounter, JsonFault, type JsonLimits } from "./counter.ts";
import { isExactNumber, parseExact } from "./exact.ts";

export type JsonObject = Record<string, unknown>;

/** JSON that is within its limits and that every parser reads the same way, with its original bytes. */
export interface AdmittedJson {
  bytes: Uint8Array;
  value: unknown;
}

/** A body this small arrives in a few packets, and reading it in one step is much cheaper than streaming it. */
const WHOLE_READ_BYTES = 65_536;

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

/** Reads a body of at most `maxBytes`. `inspect` sees each chunk, and stops the read by throwing. */
export async function readBytes(
  message: Request | Response,
  maxBytes: number,
  inspect?: (chunk: Uint8Array) => void,
): Promise<Uint8Array> {
  const declared = Number(message.headers.get("content-length") ?? Number.NaN);
  if (declared > maxBytes) throw new JsonFault("size");
  if (declared <= WHOLE_READ_BYTES && !message.headers.has("transfer-encoding")) {
    const bytes = await message.bytes();
    if (bytes.length > maxBytes) throw new JsonFault("size");
    inspect?.(bytes);
    return bytes;
  }
  const chunks: Uint8Array[] = [];
  let length = 0;
  for await (const chunk of message.body ?? []) {
    length += chunk.length;
    if (length > maxBytes) throw new JsonFault("size");
    inspect?.(chunk);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks, length);
}

export async function readJson(message: Request | Response, limits: JsonLimits): Promise<AdmittedJson> {
  const counter = new JsonCounter(limits);
  return parseCounted(await readBytes(message, limits.maxBytes, (chunk) => counter.write(chunk)), counter);
}

export function admitJson(bytes: Uint8Array, limits: JsonLimits): AdmittedJson {
  const counter = new JsonCounter(limits);
  counter.write(bytes);
  return parseCounted(bytes, counter);
}

function parseCounted(bytes: Uint8Array, counter: JsonCounter): AdmittedJson {
  let value: unknown;
  try {
    value = parseExact(utf8.decode(bytes), counter.limits.maxDigits);
  } catch (error) {
    if (error instanceof JsonFault) throw error;
    throw new JsonFault(error instanceof SyntaxError ? "syntax" : "encoding");
  }
  if (countMembers(value) !== counter.members) throw new JsonFault("duplicate", value);
  return { bytes, value };
}

function countMembers(value: unknown): number {
  let count = 0;
  if (Array.isArray(value)) for (const item of value) count += countMembers(item);
  else if (isObject(value)) for (const name in value) count += 1 + countMembers(value[name]);
  return count;
}
