const PIECE_CHARS = 16_384;
const decoded = new Uint8Array((PIECE_CHARS / 4) * 3);

/** The decoder skips whitespace and stops at padding, so only a piece without either fills `decoded`. */
function isFullPiece(piece: string): boolean {
  try {
    return decoded.setFromBase64(piece).written === decoded.length;
  } catch {
    return false;
  }
}

/** Whether every character belongs to the standard or the URL-safe alphabet of base64, or is padding. */
export function hasOnlyBase64Characters(text: string): boolean {
  // The decoder is ten times as fast as the pattern, which therefore gets only what the decoder has not passed.
  let at = 0;
  while (at + PIECE_CHARS <= text.length && isFullPiece(text.slice(at, at + PIECE_CHARS))) at += PIECE_CHARS;
  return /^[\w+/=-]*$/.test(text.slice(at));
}
