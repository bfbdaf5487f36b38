import { expect, test } from "bun:test";
import { isSpiffeId, isSpiffePattern, matchesPattern, type SpiffeId } from "../../src/identity/spiffe.ts";

function allowedIn(id: (character: string) => string): string {
  const characters = Array.from({ length: 0x2200 }, (_, code) => String.fromCharCode(code));
  return characters.filter((character) => isSpiffeId(id(character))).join("");
}

test("only the standard's characters are allowed", () => {
  const [digits, lower] = ["0123456789", "abcdefghijklmnopqrstuvwxyz"];
  expect(allowedIn((character) => `spiffe://${character}/a`)).toBe(`-.${digits}_${lower}`);
  expect(allowedIn((character) => `spiffe://a/b${character}`)).toBe(`-.${digits}${lower.toUpperCase()}_${lower}`);
});

test.each([
  ...["spiffe://a", "spiffe://a/", "spiffe:///b", "SPIFFE://a/b", "https://a/b", " spiffe://a/b", "spiffe://a:1/b"],
  ...["spiffe://a//b", "spiffe://a/./b", "spiffe://a/b/..", "spiffe://a/../*", "spiffe://*", "spiffe://*/b"],
  ...["spiffe://a/*/b", "spiffe://a/b*", "spiffe://a/**", "spiffe://a/*\n"],
])("%j is neither an ID nor a pattern", (text) => expect(isSpiffePattern(text)).toBe(false));

test("an ID has at most 2048 characters, 255 of them in its trust domain", () => {
  const id = (domain: number, total: number): string => `spiffe://${"d".repeat(domain)}/`.padEnd(total, "p");
  expect([id(255, 2048), id(255, 2049), id(256, 300)].map(isSpiffeId)).toEqual([true, false, false]);
});

test.each([
  ["a.example/pay", "a.example/pay", true],
  ["a.example/pay", "a.example/pay/v1", false],
  ["a.example/pay", "a.example/Pay", false],
  ["a.example/pay/*", "a.example/pay/v1/eu", true],
  ["a.example/pay/*", "a.example/pay", false],
  ["a.example/pay/*", "a.example/payroll/v1", false],
  ["a.example/*", "a.example.evil/pay", false],
])("%s covers %s: %p", (pattern, id, covers) => {
  expect(isSpiffePattern(`spiffe://${pattern}`)).toBe(true);
  expect(matchesPattern(`spiffe://${pattern}`, `spiffe://${id}` as SpiffeId)).toBe(covers);
});
