import { randomUUID } from "node:crypto";
import { JwsError, type JwsSigner, type JwsVerifier, splitJws } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import { type Svid, SvidError } from "../identity/svid.ts";
import { Refusal } from "../lib/errors.ts";

export const PROOF_TYPE = "aac-dpop+jwt";
const MAX_LIFETIME_SECONDS = 60;
export const MAX_AHEAD_SECONDS = 30;

/** A verified DPoP proof (claims as in RFC 9449 §4.2). `ReplayGuard` checks separately that it is used only once. */
export interface Proof {
  presenter: SpiffeId;
  jti: string;
  issuedAt: number;
  expiresAt: number;
  /** The `bh` claim, with which our own sidecars bind a proof to its body: the body's SHA-256 in base64url. */
  bodyHash?: unknown;
}

export interface ProofTarget {
  tokenText: string;
  /** The request's HTTP method, if it may be other than POST. Only HTTP+JSON has such requests. */
  method?: string;
  /** Whether a proof's `htu` names the request that it came with. */
  isOurUrl(htu: string): boolean;
}

export function signProof(
  signer: JwsSigner,
  tokenText: string,
  url: string,
  nowSeconds: number,
  body?: Uint8Array,
): string {
  const ath = sha256(tokenText, "base64url");
  return signer.sign({
    ath,
    bh: body && sha256(body, "base64url"),
    exp: nowSeconds + MAX_LIFETIME_SECONDS,
    htm: "POST",
    htu: url,
    iat: nowSeconds,
    jti: randomUUID(),
  });
}

function isInteger(value: unknown): value is number {
  return Number.isSafeInteger(value);
}

/** RFC 9449 §11.1: a proof is accepted only for a short time after it is made. */
export function checkWindow(iat: number, exp: number, now: number): void {
  if (exp - iat > MAX_LIFETIME_SECONDS) throw new Refusal("ERR_DPOP_TTL_TOO_LONG", `it declares ${exp - iat} s`);
  if (exp < iat) throw new Refusal("ERR_DPOP_TIME", "it expires before it is issued");
  if (iat > now + MAX_AHEAD_SECONDS || exp < now) {
    const skew = `${Math.abs(iat - now)} s ${iat > now ? "ahead of" : "behind"}`;
    throw new Refusal("ERR_DPOP_TIME", `its issue time is ${skew} the receiver's clock`);
  }
}

/** The checks of RFC 9449 §4.3, except that AAC has its own `typ`, takes the key from `x5c`, and requires `exp`. */
export async function verifyProof(
  verifier: JwsVerifier,
  text: string,
  target: ProofTarget,
  nowMs: number,
): Promise<Proof & Pick<Svid, "anchor" | "key">> {
  let verified: Awaited<ReturnType<JwsVerifier["verify"]>>;
  try {
    verified = await verifier.verify(splitJws(text), { from: nowMs, until: nowMs });
  } catch (error) {
    if (error instanceof SvidError) throw new Refusal("ERR_DPOP_CHAIN", error.message);
    throw error instanceof JwsError ? new Refusal("ERR_DPOP_SIG", error.message) : error;
  }
  const { htm, htu, ath, iat, exp, jti } = verified.claims;
  if (htm !== (target.method ?? "POST")) throw new Refusal("ERR_DPOP_HTM");
  if (typeof htu !== "string" || !target.isOurUrl(htu)) throw new Refusal("ERR_DPOP_HTU");
  if (ath !== sha256(target.tokenText, "base64url")) throw new Refusal("ERR_DPOP_ATH_MISMATCH");
  if (!isInteger(iat) || !isInteger(exp)) throw new Refusal("ERR_DPOP_TIME", "iat and exp must be integers");
  checkWindow(iat, exp, Math.floor(nowMs / 1000));
  if (typeof jti !== "string" || !jti || jti.length > 256) {
    throw new Refusal("ERR_DPOP_SIG", "its jti must be 1 to 256 characters");
  }
  const { id: presenter, anchor, key } = verified.signer;
  return { presenter, anchor, key, jti, issuedAt: iat, expiresAt: exp, bodyHash: verified.claims.bh };
}
