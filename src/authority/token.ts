import { type Algorithm, type Key, sha256 } from "../identity/keys.ts";
import { isSpiffePattern } from "../identity/spiffe.ts";
import { Refusal } from "../lib/errors.ts";

export const MAX_CAVEATS = 128;
const VERSION = Buffer.from([0x01, 0x00]);
const HASH = /^[0-9a-f]{64}$/;
const ALGORITHM_NAMES: Record<Algorithm, string> = { EdDSA: "Ed25519", ES256: "ES256" };

const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export interface RootFields {
  tenantId: string;
  humanHash: string;
  /** The hex SHA-256 of the originating workload's SPIFFE ID. */
  workloadHash: string;
  keyId: string;
  issuedAt: number;
}

export interface Root extends RootFields {
  algorithm: Algorithm;
  /** The bytes that the signature covers. */
  block: Buffer;
  signature: Buffer;
}

export interface CaveatFields {
  /** `name:value` pairs joined by commas. */
  predicates: string;
  /** The hex SHA-256 of the SPIFFE ID of the workload that added the caveat. */
  creatorHash: string;
  audience: string;
}

export interface Caveat extends CaveatFields {
  encoded: Buffer;
  /** The chain's MAC up to and including this caveat, as we computed it. */
  mac: Buffer;
}

/** Decoded, but not verified. Its layout is in docs/reference/wire-formats.md. */
export interface Token {
  root: Root;
  caveats: readonly Caveat[];
}

function malformed(detail: string): Refusal {
  return new Refusal("ERR_TOKEN_FORMAT", detail);
}

class Reader {
  at = 0;
  constructor(readonly bytes: Buffer) {}

  /** Moves past `length` bytes and returns where they start. */
  skip(length: number): number {
    if (length > this.bytes.length - this.at) throw malformed("the token is cut short");
    this.at += length;
    return this.at - length;
  }

  take(length: number): Buffer {
    return this.bytes.subarray(this.skip(length), this.at);
  }

  integer(width: number): number {
    return this.bytes.readUIntBE(this.skip(width), width);
  }

  text(lengthWidth: number): string {
    const start = this.skip(this.integer(lengthWidth));
    const text = this.bytes.toString("utf8", start, this.at);
    try {
      return text.includes("\ufffd") ? utf8.decode(this.bytes.subarray(start, this.at)) : text;
    } catch {
      throw malformed("a text field is not UTF-8");
    }
  }

  hash(): string {
    const text = this.text(1);
    if (!HASH.test(text)) throw malformed("a hash is not 64 lower-case hex digits");
    return text;
  }
}

/** A text with a length prefix of the given width, or an integer of that width. */
type Field = readonly [width: number, value: string | number];

function encodeFields(...fields: Field[]): Buffer {
  let size = 0;
  for (const [width, value] of fields) size += width + (typeof value === "string" ? Buffer.byteLength(value) : 0);
  const bytes = Buffer.allocUnsafe(size);
  let at = 0;
  for (const [width, value] of fields) {
    const length = typeof value === "string" ? bytes.write(value, at + width) : 0;
    at = bytes.writeUIntBE(typeof value === "string" ? length : value, at, width) + length;
  }
  return bytes;
}

function macAt({ root, caveats }: Token, hop: number): Buffer {
  return caveats[hop - 1]?.mac ?? root.signature;
}

function nextMac(token: Token, encoded: Buffer): Buffer {
  return new Bun.CryptoHasher("sha256", macAt(token, token.caveats.length)).update(encoded).digest();
}

function readRoot(reader: Reader): Root {
  const start = reader.at;
  const [tenantId, humanHash, workloadHash, keyId] = [reader.text(2), reader.hash(), reader.hash(), reader.text(2)];
  const name = reader.text(1);
  const algorithm = name === ALGORITHM_NAMES.EdDSA ? "EdDSA" : "ES256";
  if (name !== ALGORITHM_NAMES[algorithm]) throw malformed("the root's algorithm must be Ed25519 or ES256");
  if (reader.integer(2) !== 0) throw malformed("the root's issue time is out of range");
  const issuedAt = reader.integer(6);
  if (reader.integer(2) !== 0) throw malformed("the root's last field is not zero; composite roots are not supported");
  const block = reader.bytes.subarray(start, reader.at);
  return {
    tenantId,
    humanHash,
    workloadHash,
    keyId,
    algorithm,
    issuedAt,
    block,
    signature: reader.take(reader.integer(2)),
  };
}

/** Accepts only a token's one canonical encoding, because proofs and seals identify a token by a hash of its text. */
export function decodeToken(text: string): { token: Token; macMatches: boolean } {
  const reader = new Reader(Buffer.from(text, "base64url"));
  if (reader.bytes.toString("base64url") !== text) throw malformed("the token is not unpadded base64url");
  if (!reader.take(2).equals(VERSION)) throw malformed("the token's version is not supported");
  const caveats: Caveat[] = [];
  const token = { root: readRoot(reader), caveats };
  const count = reader.integer(2);
  if (count > MAX_CAVEATS) throw malformed(`the token has more than ${MAX_CAVEATS} caveats`);
  while (caveats.length < count) {
    const start = reader.at;
    const [predicates, creatorHash, audience] = [reader.text(4), reader.hash(), reader.text(2)];
    if (!isSpiffePattern(audience)) throw malformed("an audience is not a SPIFFE ID or pattern");
    const encoded = reader.bytes.subarray(start, reader.at);
    caveats.push({ predicates, creatorHash, audience, encoded, mac: nextMac(token, encoded) });
  }
  const expected = macAt(token, count);
  const mac = reader.take(expected.length);
  if (reader.at !== reader.bytes.length) throw malformed("the token has trailing bytes");
  return { token, macMatches: mac.equals(expected) };
}

/** The token's text as it stood with its first `hop` caveats. */
export function encodeToken(token: Token, hop: number = token.caveats.length): string {
  const { block, signature } = token.root;
  return Buffer.concat([
    VERSION,
    block,
    encodeFields([2, signature.length]),
    signature,
    encodeFields([2, hop]),
    ...token.caveats.slice(0, hop).map((caveat) => caveat.encoded),
    macAt(token, hop),
  ]).toString("base64url");
}

export function signRoot(fields: RootFields, key: Key): Token {
  const block = encodeFields(
    [2, fields.tenantId],
    [1, fields.humanHash],
    [1, fields.workloadHash],
    [2, fields.keyId],
    [1, ALGORITHM_NAMES[key.algorithm]],
    [2, 0],
    [6, fields.issuedAt],
    [2, 0],
  );
  return { root: { ...fields, algorithm: key.algorithm, block, signature: key.sign(block) }, caveats: [] };
}

export function appendCaveat(token: Token, fields: CaveatFields): Token {
  const encoded = encodeFields([4, fields.predicates], [1, fields.creatorHash], [2, fields.audience]);
  return { root: token.root, caveats: [...token.caveats, { ...fields, encoded, mac: nextMac(token, encoded) }] };
}

/** The id of the token as it stood at `hop`. Hop 0 is the root. */
export function tokenId(token: Token, hop: number = token.caveats.length): string {
  return sha256(macAt(token, hop));
}
