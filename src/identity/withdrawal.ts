import type { KeyObject } from "node:crypto";
import * as z from "zod";
import type { Certificate } from "./certificate.ts";
import { decodeSegment, encodeSegment, splitJws } from "./jws.ts";
import { Key, keyFingerprint } from "./keys.ts";
import { isTenantId, isTrustDomain } from "./spiffe.ts";

const WITHDRAWAL_TYPE = "aac-withdrawal+jwt";

/** How many keys one CA may withdraw. So many still fit in a peer file. */
export const MAX_WITHDRAWN_KEYS = 10_000;

export const fingerprintSchema = z.string().regex(/^[\w-]{43}$/);

const claimsSchema = z.object({
  trust_domain: z.string().refine(isTrustDomain),
  tenant_id: z.string().refine(isTenantId),
  keys: z.array(fingerprintSchema).max(MAX_WITHDRAWN_KEYS),
});

export const withdrawalSchema = z.strictObject({
  ...claimsSchema.shape,
  /** The fingerprint of the key of the CA that withdrew them. */
  ca: fingerprintSchema,
  /** The signed form, which our peer file carries. Only our own withdrawals have it. */
  signed: z.string().optional(),
});

/**
 * The keys that one CA has declared leaked. They are refused in that CA's own trust domain and tenant, for as long as
 * the CA is trusted there. So a CA can do no harm elsewhere, and none that outlasts the trust in it.
 */
export type Withdrawal = z.output<typeof withdrawalSchema>;

/** How a withdrawal names a key. */
export function fingerprintOf(key: KeyObject): string {
  return keyFingerprint(key, "base64url");
}

export function signWithdrawal({ trust_domain, tenant_id, keys }: Omit<Withdrawal, "ca">, caKey: KeyObject): string {
  const key = new Key(caKey);
  const header = { alg: key.algorithm, kid: fingerprintOf(caKey), typ: WITHDRAWAL_TYPE };
  const input = `${encodeSegment(header)}.${encodeSegment({ keys, tenant_id, trust_domain })}`;
  return `${input}.${key.sign(Buffer.from(input)).toString("base64url")}`;
}

/** Throws unless one of `cas` signed it with its own key. A certificate that the CA issued does not count. */
export async function verifyWithdrawal(signed: string, cas: readonly Certificate[]): Promise<Withdrawal> {
  const jws = splitJws(signed);
  const header = decodeSegment(jws.header);
  if (header?.typ !== WITHDRAWAL_TYPE || "crit" in header) throw new Error("it is not a withdrawal");
  const caKey = cas.map((ca) => ca.publicKey).find((key) => key && fingerprintOf(key) === header.kid);
  const key = caKey && new Key(caKey);
  if (!key || header.alg !== key.algorithm || !(await key.verify(jws.signingInput, jws.signature))) {
    throw new Error("the organization's CA did not sign it");
  }
  const claims = claimsSchema.safeParse(decodeSegment(jws.payload));
  if (!claims.success) throw new Error("its claims are malformed");
  return { ...claims.data, ca: fingerprintOf(key.object) };
}

/** Whether one of `cas` made this withdrawal. */
export function isWithdrawnBy({ ca }: Withdrawal, cas: readonly Certificate[]): boolean {
  return cas.some(({ publicKey }) => publicKey && fingerprintOf(publicKey) === ca);
}
