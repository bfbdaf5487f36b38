import { decodeToken } from "../authority/token.ts";
import { decodeSegment } from "../identity/jws.ts";
import { isObject } from "../lib/json/admit.ts";
import type { SecretFinder } from "./agent-secrets.ts";
import type { Capabilities } from "./capabilities.ts";

const MAX_CREDENTIAL_CHARS = 65_536;
const SHORTEST_TOKEN_CHARS = 300;
/** A token begins with the base64url of its version bytes and of the high byte of its tenant id's length. */
const TOKEN_WORDS = /(?<![\w-])AQAA[\w-]+/g;
const API_KEY = /aac_[0-9a-f]{16}_[0-9a-f]{64}/;
/** The header of a JWS, wherever one stands in a text. */
const JWS_HEADERS = /(?<![\w-])eyJ[\w-]{17,}(?=\.[\w-]+\.[\w-])/g;
const PROOF_TYPE = "aac-dpop+jwt";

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
  return text.length >= SHORTEST_TOKEN_CHARS && (text.match(TOKEN_WORDS)?.some(isToken) ?? false);
}

function holdsProof(text: string): boolean {
  if (!text.includes(".") || !text.includes("eyJ")) return false;
  for (const [header] of text.matchAll(JWS_HEADERS))
    if (header.length <= MAX_CREDENTIAL_CHARS && decodeSegment(header)?.typ === PROOF_TYPE) return true;
  return false;
}

/** Each function names the credential that a member's name or a string holds, if it holds one. */
interface Scan {
  name(name: string): string | undefined;
  text(text: string): string | undefined;
}

function realCredential(text: string): string | undefined {
  if (text.length < 32) return undefined;
  if (text.includes("_") && API_KEY.test(text)) return "a sidecar's API key";
  if (holdsProof(text)) return "an AAC proof";
  return holdsToken(text) ? "an AAC token" : undefined;
}

/** Only what a sidecar would accept, so that ordinary text and the tool calls of an agent pass. */
const REAL: Scan = { name: realCredential, text: realCredential };

const SHAPED = "something shaped like a credential";
const SCHEME = /^(?:aac-macaroon |bearer [\w.~+/-]{16,}=*$)/i;
const JWS = /^([\w-]{20,})\.[\w-]+\.[\w-]+$/;
const PROOF_TYPES: readonly unknown[] = ["dpop+jwt", PROOF_TYPE];

/** The vendor's contract also refuses whatever merely looks like a credential. */
const LOOKALIKES: Scan = {
  name(name) {
    if (!/c/i.test(name) || !/a[^a-z0-9]*a/i.test(name)) return undefined;
    const reduced = name.replace(/[^a-z0-9]/gi, "").toLowerCase();
    return reduced === "aacmacaroon" || reduced.startsWith("xaac") ? SHAPED : undefined;
  },
  text(text) {
    if (text.length < 13) return undefined;
    if (SCHEME.test(text.length > MAX_CREDENTIAL_CHARS ? text.slice(0, 13) : text)) return SHAPED;
    const header = text.length <= MAX_CREDENTIAL_CHARS && text.includes(".") && JWS.exec(text)?.[1];
    return (header && PROOF_TYPES.includes(decodeSegment(header)?.typ)) || holdsToken(text) ? SHAPED : undefined;
  },
};

interface Found {
  what: string;
  path: string[];
}

/** The names inside `data` and `metadata` are a user's text, and so are never repeated. */
function under(name: string, { what, path }: Found): Found {
  if (!/^\w{1,32}$/.test(name)) return { what, path: [] };
  return { what, path: name === "data" || name === "metadata" ? [name] : [name, ...path] };
}

function search(value: unknown, scan: Scan): Found | undefined {
  if (typeof value === "string") {
    const what = scan.text(value);
    return what ? { what, path: [] } : undefined;
  }
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index++) {
      const found = search(value[index], scan);
      if (found) return under(String(index), found);
    }
  } else if (isObject(value)) {
    for (const name in value) {
      const what = scan.name(name);
      if (what) return { what, path: [] };
      const found = search(value[name], scan);
      if (found) return under(name, found);
    }
  }
  return undefined;
}

/** Says which credential a JSON value holds and where, as in "an AAC token at params.message.parts.0.text". */
export function findCredential(value: unknown, { vendorContract, findAgentSecret }: Capabilities): string | undefined {
  const { name, text } = vendorContract ? LOOKALIKES : REAL;
  return locate(value, {
    name: (given) => name(given) ?? findAgentSecret?.(given),
    text: (given) => text(given) ?? findAgentSecret?.(given),
  });
}

/** Like `findCredential`, for the agent's own secrets alone. A native payload may hold any other credential. */
export function locateAgentSecret(value: unknown, find: SecretFinder | undefined): string | undefined {
  return find && locate(value, { name: find, text: find });
}

function locate(value: unknown, scan: Scan): string | undefined {
  const found = search(value, scan);
  return found && (found.path.length > 0 ? `${found.what} at ${found.path.join(".")}` : found.what);
}
