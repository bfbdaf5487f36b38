import { PROOF_TYPE } from "../../authority/proof.ts";
import { SEAL_TYPE } from "../../authority/seals.ts";
import { RECEIPT_TYPE } from "../../authority/terminal-attestation.ts";
import { decodeSegment } from "../../identity/jws.ts";

export type Kind = "token" | "proof" | "seal" | "receipt";

/** The credentials in some text, each once. */
export type Credentials = Record<Kind, string[]>;

const KINDS = new Map<unknown, Kind>([
  [PROOF_TYPE, "proof"],
  [SEAL_TYPE, "seal"],
  [RECEIPT_TYPE, "receipt"],
]);

/** A token's version bytes in base64url, followed by enough characters to rule out an ordinary word. */
const TOKEN = /^AQA[\w-]{20,}$/;

function headerOf(word: string): ReturnType<typeof decodeSegment> {
  return word.startsWith("ey") ? decodeSegment(word.split(".", 1)[0] ?? "") : undefined;
}

function wordsOf(text: string): string[] {
  return [...new Set(text.match(/[\w-]+(?:\.[\w-]+){0,2}/g))];
}

function kindOf(word: string): Kind | undefined {
  return TOKEN.test(word) ? "token" : KINDS.get(headerOf(word)?.typ);
}

export function holdsAnyCredential(text: string): boolean {
  return wordsOf(text).some(kindOf);
}

/** Whether it holds a JWS of none of our kinds, which a reader could take for one that was verified. */
export function holdsUnknownJws(text: string): boolean {
  return wordsOf(text).some((word) => word.includes(".") && headerOf(word) && !kindOf(word));
}

/** Finds credentials in any text, such as a dump of headers, JSON or an audit file. */
export function findCredentials(text: string): Credentials {
  const credentials: Credentials = { token: [], proof: [], seal: [], receipt: [] };
  for (const word of wordsOf(text)) {
    const kind = kindOf(word);
    if (kind) credentials[kind].push(word);
  }
  return credentials;
}
