import { expect, test } from "bun:test";
import { hasOnlyBase64Characters } from "../../src/lib/base64.ts";

test("one character decides the same way wherever it stands in a long text", () => {
  const text = "Ab0+/xyZ".repeat(5000);
  const allowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_=";
  // The low byte of the last one is the letter A.
  for (const code of [...Array(256).keys(), 0x2028, 0xd800, 0x141]) {
    const char = String.fromCharCode(code);
    for (const at of [0, 16_382, 16_383, 16_384, 20_001, text.length - 1]) {
      const changed = text.slice(0, at) + char + text.slice(at + 1);
      expect([code, at, hasOnlyBase64Characters(changed)]).toEqual([code, at, allowed.includes(char)]);
    }
  }
  expect(hasOnlyBase64Characters(`AAAA\r\n\r\n${text}`)).toBe(false);
});
