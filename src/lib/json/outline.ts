import { CLOSE_ARRAY, CLOSE_OBJECT, endOfString, JsonFault, OPEN_ARRAY, OPEN_OBJECT, QUOTE } from "./counter.ts";

const NULL = Buffer.from("null");

/**
 * Reads JSON of any size and keeps only its outline: every array, and every object deeper than `depth`, becomes `null`.
 * The outermost value is at depth 1. Throws `JsonFault` if the outline itself passes `maxBytes`.
 */
export async function readOutline(
  body: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
  { depth, maxBytes }: { depth: number; maxBytes: number },
): Promise<Uint8Array> {
  const outline = Buffer.alloc(maxBytes);
  let length = 0;
  const keep = (piece: Uint8Array): void => {
    if (length + piece.length > maxBytes) throw new JsonFault("size");
    outline.set(piece, length);
    length += piece.length;
  };
  /** How many containers are open that are kept, and how many inside them that are dropped. */
  let [kept, dropped] = [0, 0];
  /** What `endOfString` said of the last chunk, if that ended inside a string. */
  let unfinished = 0;
  for await (const chunk of body) {
    let keepFrom = 0;
    for (let at = 0; at < chunk.length; at++) {
      const byte = chunk[at];
      if (unfinished < 0 || byte === QUOTE) {
        const end = endOfString(chunk, unfinished === -1 ? at : at + 1);
        unfinished = Math.min(end, 0);
        at = end < 0 ? chunk.length : end;
      } else if (byte === OPEN_OBJECT && dropped === 0 && kept < depth) {
        kept++;
      } else if (byte === OPEN_OBJECT || byte === OPEN_ARRAY) {
        if (dropped++ > 0) continue;
        keep(chunk.subarray(keepFrom, at));
        keep(NULL);
      } else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) {
        if (dropped === 0) kept--;
        else if (--dropped === 0) keepFrom = at + 1;
      }
    }
    if (dropped === 0) keep(chunk.subarray(keepFrom));
  }
  return outline.subarray(0, length);
}
