import { decodeToken } from "../authority/token.ts";
import { decodeSegment } from "../identity/jws.ts";
import { isObject } from "../lib/json/admit.ts";

const SCHEME = /^(?:aac-macaroon |bearer [\w.~+/-]{16,}=*$)/i;
const JWS = /^([\w-]{20,})\.[\w-]+\.[\w-]+$/;
const PROOF_TYPES: readonly unknown[] = ["dpop+jwt", "aac-dpop+jwt"];
const MAX_CREDENTIAL_CHARS = 65_536;
const SHORTEST_TOKEN_CHARS = 300;
/** The base64url of a token's version bytes and of the high byte of its tenant id's length. */
const TOKEN_START = "AQAA";

function isCredentialName(name: string): boolean {
  if (!/c/i.test(name) || !/a[^a-z0-9]*a/i.test(name)) return false;
  const reduced = name.replace(/[^a-z0-9]/gi, "").toLowerCase();
  return reduced === "aacmacaroon" || reduced.startsWith("xaac");
}

function isToken(word: string): boolean {
  if (word.length < SHORTEST_TOKEN_CHARS || word.length > MAX_CREDENTIAL_CHARS) return false;
  try {
    decodeToken(word);
    return true;
  } catch {
    return false;
  }
}

function holdsToken(text: string): boolean {
  if (text.length < SHORTEST_TOKEN_CHARS || !text.includes(TOKEN_START)) return false;
  for (const [word] of text.matchAll(/(?<![\w-])AQAA[\w-]+/g)) if (isToken(word)) return true;
  return false;
}

function isCredentialText(text: string): boolean {
  if (text.length < 13) return false;
  if (SCHEME.test(text.length > MAX_CREDENTIAL_CHARS ? text.slice(0, 13) : text)) return true;
  const header = text.length <= MAX_CREDENTIAL_CHARS && text.includes(".") && JWS.exec(text)?.[1];
  return (header && PROOF_TYPES.includes(decodeSegment(header)?.typ)) || holdsToken(text);
}

/** Whether a JSON value has, at any depth, a name or a string shaped like a credential. */
export function holdsCredential(value: unknown): boolean {
  if (typeof value === "string") return isCredentialText(value);
  if (Array.isArray(value)) return value.some(holdsCredential);
  if (isObject(value))
    for (const name in value) if (isCredentialName(name) || holdsCredential(value[name])) return true;
  return false;
}
