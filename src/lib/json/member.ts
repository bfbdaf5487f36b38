import {
  BACKSLASH,
  CLOSE_ARRAY,
  CLOSE_OBJECT,
  COLON,
  COMMA,
  closingQuote,
  OPEN_ARRAY,
  OPEN_OBJECT,
  QUOTE,
  SPACE,
} from "./counter.ts";

const utf8 = new TextDecoder();

/** Whether the JSON string from `start` to `end` is `name`, which is in ASCII. Only one with an escape has to be parsed. */
function isNameAt(bytes: Uint8Array, start: number, end: number, name: string): boolean {
  let at = start + 1;
  while (bytes[at] === name.charCodeAt(at - start - 1)) at++;
  if (bytes[at] === BACKSLASH) return JSON.parse(utf8.decode(bytes.subarray(start, end))) === name;
  return bytes[at] === QUOTE && at - start - 1 === name.length;
}

/** Where the value of a top-level member lies. `bytes` must be an admitted JSON object that has the member. */
function memberSpan(bytes: Uint8Array, name: string): [start: number, end: number] {
  let depth = 0;
  let nameStart = 0;
  let valueStart = -1;
  for (let at = 0; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) {
      nameStart = at;
      at = closingQuote(bytes, at + 1);
    } else if (depth === 1 && byte === COLON) {
      if (isNameAt(bytes, nameStart, at, name)) valueStart = at + 1;
    } else if (depth === 1 && valueStart >= 0 && (byte === COMMA || byte === CLOSE_OBJECT)) {
      while ((bytes[valueStart] as number) <= SPACE) valueStart++;
      while ((bytes[at - 1] as number) <= SPACE) at--;
      return [valueStart, at];
    } else if (byte === OPEN_OBJECT || byte === OPEN_ARRAY) depth++;
    else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) depth--;
  }
  throw new Error(`the JSON object has no member ${name}`);
}

/** The exact bytes of a top-level member's value. */
export function memberBytes(bytes: Uint8Array, name: string): Uint8Array {
  return bytes.subarray(...memberSpan(bytes, name));
}

/** The same bytes with one top-level member's value replaced. */
export function replaceMember(bytes: Uint8Array, name: string, value: unknown): Uint8Array {
  const [start, end] = memberSpan(bytes, name);
  return Buffer.concat([bytes.subarray(0, start), Buffer.from(JSON.stringify(value)), bytes.subarray(end)]);
}
