// Splits the bytes of an audit file into lines, and finds those that are worth parsing.

export const MAX_LINE_CHARS = 1024 * 1024;
/** A character of a JavaScript string takes at most three bytes in UTF-8. */
const MAX_LINE_BYTES = 3 * MAX_LINE_CHARS;
/** Searching for more texts than this takes longer than parsing every line. */
const MAX_TEXTS = 16;
export const NEWLINE = 0x0a;
const RETURN = 0x0d;
const OPEN = 0x7b;
const CLOSE = 0x7d;

/**
 * Regroups chunks into blocks of whole lines, each with its newline. A block is valid only until the next is asked for.
 * A line that is too long is cut off past the limit, so that memory stays bounded.
 */
export async function* blocksOf(chunks: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): AsyncGenerator<Buffer> {
  let rest = Buffer.alloc(0);
  for await (const bytes of chunks) {
    const chunk = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
    const [first, last] = [chunk.indexOf(NEWLINE) + 1, chunk.lastIndexOf(NEWLINE) + 1];
    if (first > 0) {
      yield Buffer.concat([rest, chunk.subarray(0, first)]);
      yield chunk.subarray(first, last);
      rest = Buffer.from(chunk.subarray(last));
    } else if (rest.length <= MAX_LINE_BYTES) rest = Buffer.concat([rest, chunk]);
  }
  yield Buffer.concat([rest, Buffer.of(NEWLINE)]);
}

/** Tells from its bytes alone that a line cannot have any of some texts in a field, which is much quicker than parsing it. */
export class Prefilter {
  private constructor(private readonly needles: readonly Buffer[]) {}

  /** Gives nothing where every line has to be parsed. */
  static of(texts: readonly string[] | undefined): Prefilter | undefined {
    // Any invalid byte is read as U+FFFD, so no one sequence of bytes stands for that character.
    if (!texts || texts.length > MAX_TEXTS || texts.some((text) => text.includes("\ufffd"))) return undefined;
    // JSON can spell any character as an escape, so a line with a backslash may hold any text.
    return new Prefilter([...texts, "\\"].map((text) => Buffer.from(text)));
  }

  /**
   * A test of whether the line from `start` to the newline at `end` can be passed over. Lines must be tested in order.
   * A line that is not in braces, such as one that a crash cut short, is never passed over, so that it is reported.
   */
  within(block: Buffer): (start: number, end: number) => boolean {
    const searches = this.needles.map((needle) => ({ needle, at: -1 }));
    let nearest = -1;
    return (start, end) => {
      if (nearest < start) {
        nearest = block.length;
        for (const search of searches) {
          if (search.at < start) {
            const at = block.indexOf(search.needle, start);
            search.at = at < 0 ? block.length : at;
          }
          nearest = Math.min(nearest, search.at);
        }
      }
      const isInBraces = block[start] === OPEN && block[end - (block[end - 1] === RETURN ? 2 : 1)] === CLOSE;
      return nearest > end && isInBraces && end - start <= MAX_LINE_CHARS;
    };
  }
}
