// An index entry in PostgreSQL holds at most 2,704 bytes, and an A2A id of 1,024 characters can take 3,072 in UTF-8.
// So such a text is stored as its UTF-16 code units, written in ASCII, which takes at most 2,396 bytes.

/** No other stored text starts like this, because U+0001 is otherwise followed only by U+0001 or U+0002. */
const MARK = "\x01\x03";
const MAX_UNITS = 1024;
const MAX_PLAIN_BYTES = 2400;
/** Three code units, which are 48 bits, become seven digits. The digits are the characters from U+000B to U+007E. */
const [GROUP_BYTES, GROUP_DIGITS, BASE, FIRST_DIGIT] = [6, 7, 116, 0x0b];

/** The stored form of a text that could be an id and is too long for an index. Undefined for any other text. */
export function packLongId(text: string): string | undefined {
  if (text.length > MAX_UNITS || text.length * 3 <= MAX_PLAIN_BYTES) return undefined;
  // The last group is filled with U+0000, so the text itself must not end in one.
  if (Buffer.byteLength(text) <= MAX_PLAIN_BYTES || text.endsWith("\x00")) return undefined;
  const bytes = Buffer.alloc(Math.ceil((2 * text.length) / GROUP_BYTES) * GROUP_BYTES);
  bytes.write(text, "utf16le");
  const digits: number[] = [];
  for (let at = 0; at < bytes.length; at += GROUP_BYTES) {
    let rest = bytes.readUIntLE(at, GROUP_BYTES);
    for (let count = 0; count < GROUP_DIGITS; count++, rest = Math.floor(rest / BASE))
      digits.push(FIRST_DIGIT + (rest % BASE));
  }
  return MARK + String.fromCharCode(...digits);
}

/** Reverses `packLongId`. Undefined for a stored text that is not packed. */
export function unpackLongId(stored: string): string | undefined {
  if (!stored.startsWith(MARK)) return undefined;
  const digits = Buffer.from(stored.slice(MARK.length), "latin1");
  const bytes = Buffer.alloc((digits.length / GROUP_DIGITS) * GROUP_BYTES);
  for (let group = 0; group * GROUP_DIGITS < digits.length; group++) {
    const ofGroup = digits.subarray(group * GROUP_DIGITS, (group + 1) * GROUP_DIGITS);
    const value = ofGroup.reduceRight((sum, digit) => sum * BASE + (digit - FIRST_DIGIT), 0);
    bytes.writeUIntLE(value, group * GROUP_BYTES, GROUP_BYTES);
  }
  return bytes.toString("utf16le").replace(/\0{1,2}$/, "");
}
