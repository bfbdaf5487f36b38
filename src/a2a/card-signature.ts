import { createPublicKey, type KeyObject } from "node:crypto";
import {
  calculateJwkThumbprint,
  exportJWK,
  FlattenedSign,
  type FlattenedVerifyGetKey,
  flattenedVerify,
  type JWK,
} from "jose";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { asciiJson, canonicalJson } from "../lib/json/text.ts";
import { withoutEmptyValues } from "./card.ts";

const ALGORITHMS = ["ES256", "ES384", "EdDSA", "Ed25519", "RS256", "PS256"];
const MAX_SIGNATURES = 8;

export interface CardSignature {
  protected: string;
  signature: string;
}

/** The RFC 8785 form (A2A §8.4) and, if it differs, the ASCII-escaped form that a2a-sdk 1.1 for Python verifies. */
function payloadsOf(card: unknown): string[] {
  const canonical = canonicalJson(card);
  return [...new Set([canonical, asciiJson(canonical)])];
}

export async function cardJwk(key: KeyObject): Promise<JWK> {
  const jwk = await exportJWK(createPublicKey(key));
  return { ...jwk, alg: "ES256", use: "sig", kid: await calculateJwkThumbprint(jwk) };
}

export async function signCard(card: JsonObject, keys: readonly KeyObject[], jku: string): Promise<JsonObject> {
  const signatures: CardSignature[] = [];
  for (const key of keys) {
    const header = { alg: "ES256", typ: "JOSE", kid: (await cardJwk(key)).kid, jku };
    for (const payload of payloadsOf(card)) {
      const signed = await new FlattenedSign(Buffer.from(payload)).setProtectedHeader(header).sign(key);
      signatures.push({ protected: signed.protected ?? "", signature: signed.signature });
    }
  }
  return { ...card, signatures };
}

/** A2A §8.4: signers leave out default values, such as an extension's `"required": false`. */
function withoutDefaults(card: JsonObject): unknown {
  const text = JSON.stringify(card, (name, value: unknown) =>
    name === "required" && value === false ? undefined : value,
  );
  return withoutEmptyValues(JSON.parse(text));
}

/** The payloads that a signer may have used. They differ only in defaults. Empty if RFC 8785 cannot encode the card. */
function signedForms(card: JsonObject): Set<string> {
  try {
    return new Set([card, withoutDefaults(card)].flatMap(payloadsOf));
  } catch {
    return new Set();
  }
}

/** Whether any of the card's signatures is valid. Each is a JWS with a detached payload (A2A §8.4). */
export async function verifyCard({ signatures, ...card }: JsonObject, keyFor: FlattenedVerifyGetKey): Promise<boolean> {
  const payloads = signedForms(card);
  for (const entry of Array.isArray(signatures) ? signatures.filter(isObject).slice(0, MAX_SIGNATURES) : []) {
    if (typeof entry.protected !== "string" || typeof entry.signature !== "string") continue;
    for (const payload of payloads) {
      const jws = {
        protected: entry.protected,
        signature: entry.signature,
        payload: Buffer.from(payload).toString("base64url"),
      };
      if (await flattenedVerify(jws, keyFor, { algorithms: ALGORITHMS }).then(Boolean, () => false)) return true;
    }
  }
  return false;
}
