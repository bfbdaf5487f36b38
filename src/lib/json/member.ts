import {
  CLOSE_ARRAY,
  CLOSE_OBJECT,
  COLON,
  COMMA,
  endOfString,
  OPEN_ARRAY,
  OPEN_OBJECT,
  QUOTE,
  SPACE,
} from "./counter.ts";

const utf8 = new TextDecoder();

/** Where the value of a top-level member lies. `bytes` must be an admitted JSON object that has the member. */
function memberSpan(bytes: Uint8Array, name: string): [start: number, end: number] {
  let depth = 0;
  let nameStart = 0;
  let valueStart = -1;
  for (let at = 0; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) {
      nameStart = at;
      at = endOfString(bytes, at + 1);
      if (at < 0) break;
    } else if (depth === 1 && byte === COLON) {
      if (JSON.parse(utf8.decode(bytes.subarray(nameStart, at))) === name) valueStart = at + 1;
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
