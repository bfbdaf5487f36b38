import { describe, expect, test } from "bun:test";
import { createHmac } from "node:crypto";
import { appendCaveat, decodeToken, encodeToken, MAX_CAVEATS, tokenId } from "../../src/authority/token.ts";
import { sha256 } from "../../src/identity/keys.ts";
import { directChain, type Hop, rootBy, TEN_MINUTES, withHops } from "../support/chains.ts";
import { NOW_SECONDS } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { KEY_ID, newAgent } from "../support/pki.ts";

const [a, b] = await Promise.all([newAgent("a.example"), newAgent("b.example", "ES256")]);
const token = directChain(a, b, "purpose:café \ufffd");
const bytes = Buffer.from(encodeToken(token), "base64url");

function integer(width: number, value: number): Buffer {
  return Buffer.from(value.toString(16).padStart(2 * width, "0"), "hex");
}

function text(width: number, value: string): Buffer {
  return Buffer.concat([integer(width, Buffer.byteLength(value)), Buffer.from(value)]);
}

test("the bytes are those that docs/reference/wire-formats.md lays out", async () => {
  const block = Buffer.concat([
    text(2, a.organization.tenantId),
    text(1, token.root.humanHash),
    text(1, sha256(a.id)),
    text(2, KEY_ID),
    text(1, "Ed25519"),
    integer(8, NOW_SECONDS),
    integer(2, 0),
  ]);
  const caveat = (predicates: string, audience: string): Buffer =>
    Buffer.concat([text(4, predicates), text(1, sha256(a.id)), text(2, audience)]);
  const caveats = [caveat(TEN_MINUTES, a.id), caveat("purpose:café \ufffd", b.id)];
  const { signature } = token.root;
  const mac = caveats.reduce((key, encoded) => createHmac("sha256", key).update(encoded).digest(), signature);

  const fields = [Buffer.of(1, 0), block, integer(2, 64), signature, integer(2, 2), ...caveats, mac];
  expect(bytes).toEqual(Buffer.concat(fields));
  expect(await a.organization.rootKey.verify(block, signature)).toBe(true);
  expect([tokenId(token, 0), tokenId(token)]).toEqual([sha256(signature), sha256(mac)]);
});

test.each([a, b])("a token under a $key.algorithm root reads back as it stood at each hop", (originator) => {
  const chain = directChain(originator, a, "purpose:\ufeffé\ufffd");
  for (const hop of [0, 1, 2]) {
    const earlier = { root: chain.root, caveats: chain.caveats.slice(0, hop) };
    expect(decodeToken(encodeToken(chain, hop))).toEqual({ token: earlier, macMatches: true });
  }
});

describe("ERR_TOKEN_FORMAT", () => {
  const rootEnd = 2 + token.root.block.length;
  const withByte = (at: number, value: number): string => Buffer.from(bytes.with(at, value)).toString("base64url");
  const caveat = { predicates: "", creatorHash: sha256(a.id), audience: a.id };

  test.each([
    ["padding", `${encodeToken(token)}=`, "not unpadded base64url"],
    ["a space", ` ${encodeToken(token)}`, "not unpadded base64url"],
    ["version 2", withByte(0, 2), "version"],
    ["a second version byte", withByte(1, 1), "version"],
    ["an unknown algorithm", withByte(bytes.indexOf("Ed25519"), 0x65), "algorithm"],
    ["an issue time past 2^48", withByte(rootEnd - 10, 1), "issue time"],
    ["a last root field", withByte(rootEnd - 1, 1), "not zero"],
    ["broken UTF-8", withByte(bytes.indexOf("é"), 0xff), "not UTF-8"],
    ["an upper-case hash", encodeToken(rootBy(a, { humanHash: "A".repeat(64) })), "hash"],
    ["a short creator", encodeToken(appendCaveat(token, { ...caveat, creatorHash: "ab" })), "hash"],
    ["a bare wildcard", encodeToken(appendCaveat(token, { ...caveat, audience: "*" })), "audience"],
    ["a trailing byte", Buffer.concat([bytes, Buffer.of(0)]).toString("base64url"), "trailing"],
  ])("for %s", async (_, input, reason) => {
    expect(await refusal(() => decodeToken(input))).toMatch(new RegExp(`^ERR_TOKEN_FORMAT: .*${reason}`));
  });

  test("for every proper prefix", async () => {
    for (const length of bytes.keys()) {
      const prefix = bytes.toString("base64url", 0, length);
      expect(await refusal(() => decodeToken(prefix))).toBe("ERR_TOKEN_FORMAT: the token is cut short");
    }
  });

  test("past 128 caveats", async () => {
    const long = withHops(rootBy(a), ...Array<Hop>(MAX_CAVEATS + 1).fill([a, a]));
    expect(decodeToken(encodeToken(long, MAX_CAVEATS)).macMatches).toBe(true);
    expect(await refusal(() => decodeToken(encodeToken(long)))).toContain("more than 128 caveats");
  });
});
