import * as z from "zod";
import { type Certificate, parseCertificates } from "../identity/certificate.ts";
import { derivedNames, looksDerived, looksDerivedTenant } from "../identity/derived-names.ts";
import { type Credential, decodeSegment, headerChain, JwsSigner, JwsVerifier, splitJws } from "../identity/jws.ts";
import { parsePublicKey, sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { authorityProblem } from "../identity/svid.ts";
import { Trust, type TrustMaterial } from "../identity/trust.ts";
import { fingerprintOf, type Withdrawal } from "../identity/withdrawal.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { canonicalJson, firstIssue } from "../lib/json/text.ts";
import { type Peer, peerSchema } from "../store/policy-schema.ts";
import { verifyWithdrawals } from "./withdrawals.ts";

const FORMAT = "aac-peer";
/** The newest version. A file has version 1 unless it needs more, so that release 0.1.0 can read it. */
const VERSION = 2;
const SIGNATURE_TYPE = "aac-peer+jwt";

const withdrawalsSchema = z.array(z.string()).max(16).default([]);

/** Our own side of a peer file. `withdrawals` are in their signed form. */
export type OwnPeer = Peer & { withdrawals?: string[] };

/** A peer as its file gave it. `file` holds the fingerprint of the key that signed the file, and its withdrawals. */
export type ReceivedPeer = Peer & { file?: { signer: string; withdrawals: Withdrawal[] } };

/** A peer's keys and certificates, parsed. */
export interface PeerTrust extends TrustMaterial {
  tlsRoots: readonly Certificate[];
}

const parsedTrust = new WeakMap<Peer, PeerTrust>();

function parseTrust(peer: Peer): PeerTrust {
  const [tenantId, trustDomain] = [peer.tenant_id, trustDomainOf(peer.spiffe_id)];
  const identityCas = parseCertificates(peer.identity_cas);
  return {
    rootKeys: peer.root_keys.map(({ key_id, public_key }) => ({
      tenantId,
      trustDomain,
      keyId: key_id,
      key: parsePublicKey(public_key),
    })),
    authorities: identityCas.map((certificate) => ({ trustDomain, certificate, tenantId })),
    tlsRoots: peer.tls_cas === peer.identity_cas ? identityCas : peer.tls_cas ? parseCertificates(peer.tls_cas) : [],
  };
}

/** Each peer is parsed once, so it must not be changed in place. Throws if a key or a certificate is damaged. */
export function trustOf(peer: Peer): PeerTrust {
  return parsedTrust.getOrInsertComputed(peer, parseTrust);
}

/** Whether the peer's trust domain and tenant id both derive from its one CA key, so nobody else can claim them. */
export function hasDerivedNames(peer: Peer): boolean {
  return parseCertificates(peer.identity_cas).every(({ x509 }) => {
    const { trustDomain, tenantId } = derivedNames(x509.publicKey);
    return trustDomain === trustDomainOf(peer.spiffe_id) && tenantId === peer.tenant_id;
  });
}

/** Whether two agents share a tenant, a trust domain and its CAs, as those of one invitation must. */
export function isSameOrganization(one: Peer, other: Peer): boolean {
  return (
    one.tenant_id === other.tenant_id &&
    trustDomainOf(one.spiffe_id) === trustDomainOf(other.spiffe_id) &&
    one.identity_cas === other.identity_cas
  );
}

/** The claims of a JWS that the peer's own workload signed. Throws if anyone else did. */
export async function signedBy(peer: Peer, typ: string, jws: string, nowMs: number): Promise<JsonObject> {
  const trust = new Trust();
  trust.setPeers(trustOf(peer));
  const { signer, claims } = await new JwsVerifier(trust, typ).verify(splitJws(jws), { from: nowMs, until: nowMs });
  if (signer.id !== peer.spiffe_id) throw new Error("another workload signed it");
  return claims;
}

/** The signature covers the RFC 8785 form, so the file survives being re-indented or saved on another system. */
export function writePeerFile(peer: OwnPeer, identity: Credential): JsonObject {
  // An older release must refuse a file with withdrawals, or its operator would think that they were in force.
  const content = { format: FORMAT, version: peer.withdrawals ? VERSION : 1, ...peer };
  return {
    ...content,
    signature: new JwsSigner(identity, SIGNATURE_TYPE).sign({ sha256: sha256(canonicalJson(content)) }),
  };
}

export async function readPeerFile(file: unknown, nowMs: number): Promise<ReceivedPeer> {
  const again = "Ask its owner for a new one, from `aac-sidecar peer export`.";
  const { signature, ...content } = isObject(file) ? file : {};
  const { format, version, withdrawals: signedWithdrawals, ...fields } = content;
  if (format !== FORMAT) throw new OperatorError(`This is not a peer file. ${again}`);
  if (typeof version === "number" && version > VERSION) {
    throw new OperatorError("The peer file is from a newer release. Upgrade aac-sidecar.");
  }
  if (version !== 1 && version !== VERSION)
    throw new OperatorError(`The peer file is invalid (version: must be the number 1 or ${VERSION}). ${again}`);
  const parsed = peerSchema.safeParse(fields);
  if (!parsed.success) throw new OperatorError(`The peer file is invalid (${firstIssue(parsed.error)}). ${again}`);
  const peer = parsed.data;
  try {
    const claims = await signedBy(peer, SIGNATURE_TYPE, typeof signature === "string" ? signature : "", nowMs);
    if (claims.sha256 !== sha256(canonicalJson(content))) throw new Error("the file was changed after it was signed");
  } catch (error) {
    throw new OperatorError(`The peer file's signature does not hold: ${messageOf(error)}. ${again}`);
  }
  const unfit = parseCertificates(peer.identity_cas)
    .map((certificate) => authorityProblem(certificate))
    .find(Boolean);
  if (unfit) throw new OperatorError(`The peer file is invalid (a certificate in identity_cas ${unfit}). ${again}`);
  if ((looksDerived(trustDomainOf(peer.spiffe_id)) || looksDerivedTenant(peer.tenant_id)) && !hasDerivedNames(peer)) {
    throw new OperatorError(`The peer file claims a trust domain or tenant that belongs to another CA key. ${again}`);
  }
  try {
    const withdrawals = await verifyWithdrawals(peer, withdrawalsSchema.parse(signedWithdrawals));
    const [leaf] = headerChain(decodeSegment(splitJws(String(signature)).header) ?? {});
    return { ...peer, file: { signer: fingerprintOf(leaf.x509.publicKey), withdrawals } };
  } catch (error) {
    const problem = error instanceof z.ZodError ? firstIssue(error) : messageOf(error);
    throw new OperatorError(`A withdrawal in the peer file does not hold: ${problem}. ${again}`);
  }
}
