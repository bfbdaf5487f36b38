// Text from elsewhere must not be able to start a line, move a cursor, or hide or reorder what a reader sees. All that is
// written for people passes through this file: audit events, log lines, spans, terminal output and pages.

/** Control characters, invisible format characters such as the bidirectional ones, and line and paragraph separators. */
const UNPRINTABLE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
/** Layout, and the two joiners that Persian, the Indic scripts and emoji are spelled with. */
const PART_OF_PROSE = "\n\t\u200c\u200d";

/** Writes a character as JSON does, so that JSON text stays valid and keeps its value. */
function escaped(character: string): string {
  return character
    .split("")
    .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)
    .join("");
}

/** For a value that must stay on its line. */
export function oneLine(text: string): string {
  return text.replace(UNPRINTABLE, escaped);
}

/** For a whole output or page, which keeps its lines. */
export function printable(text: string): string {
  return text.replace(UNPRINTABLE, (character) => (PART_OF_PROSE.includes(character) ? character : escaped(character)));
}

/** The same as `oneLine(JSON.stringify(value))`, but nearly free for ASCII, where only DEL is left to escape. */
export function printableJson(value: object): string {
  const text = JSON.stringify(value);
  return Buffer.byteLength(text) === text.length && !text.includes("\x7f") ? text : oneLine(text);
}
