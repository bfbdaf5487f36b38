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
import { signedForms } from "./signed-forms.ts";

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

/** Empty if the form cannot be made, or if RFC 8785 cannot encode it. */
function payloadsOfForm(form: () => unknown): string[] {
  try {
    return payloadsOf(form());
  } catch {
    return [];
  }
}

/**
 * Gives the members that one of the card's signatures covers, or undefined if none is valid. Each signature is a JWS
 * with a detached payload (A2A §8.4). Use only what this returns, as anyone may have added the rest.
 */
export async function verifyCard(
  { signatures, ...card }: JsonObject,
  keyFor: FlattenedVerifyGetKey,
): Promise<JsonObject | undefined> {
  const entries = Array.isArray(signatures) ? signatures.filter(isObject).slice(0, MAX_SIGNATURES) : [];
  for (const payload of new Set((await signedForms(card)).flatMap(payloadsOfForm))) {
    const encoded = Buffer.from(payload).toString("base64url");
    for (const entry of entries) {
      if (typeof entry.protected !== "string" || typeof entry.signature !== "string") continue;
      const jws = { protected: entry.protected, signature: entry.signature, payload: encoded };
      const isValid = await flattenedVerify(jws, keyFor, { algorithms: ALGORITHMS }).then(Boolean, () => false);
      if (isValid) return (JSON.parse(payload) ?? {}) as JsonObject;
    }
  }
  return undefined;
}
