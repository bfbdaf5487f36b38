import { parseCertificates } from "../identity/certificate.ts";
import { derivedNames, looksDerived, looksDerivedTenant } from "../identity/derived-names.ts";
import { type Credential, JwsSigner, JwsVerifier, splitJws } from "../identity/jws.ts";
import { parsePublicKey, sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { authorityProblem } from "../identity/svid.ts";
import { Trust, type TrustMaterial } from "../identity/trust.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { canonicalJson, firstIssue } from "../lib/json/text.ts";
import { type Peer, peerSchema } from "../store/policy-schema.ts";

const FORMAT = "aac-peer";
const VERSION = 1;
const SIGNATURE_TYPE = "aac-peer+jwt";

export function trustOf(peer: Peer): TrustMaterial {
  const [tenantId, trustDomain] = [peer.tenant_id, trustDomainOf(peer.spiffe_id)];
  return {
    rootKeys: peer.root_keys.map(({ key_id, public_key }) => ({
      tenantId,
      keyId: key_id,
      key: parsePublicKey(public_key),
    })),
    authorities: parseCertificates(peer.identity_cas).map((certificate) => ({ trustDomain, certificate, tenantId })),
  };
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
export function writePeerFile(peer: Peer, identity: Credential): JsonObject {
  const content = { format: FORMAT, version: VERSION, ...peer };
  return {
    ...content,
    signature: new JwsSigner(identity, SIGNATURE_TYPE).sign({ sha256: sha256(canonicalJson(content)) }),
  };
}

export async function readPeerFile(file: unknown, nowMs: number): Promise<Peer> {
  const again = "Ask its owner for a new one, from `aac-sidecar peer export`.";
  const { signature, ...content } = isObject(file) ? file : {};
  const { format, version, ...fields } = content;
  if (format !== FORMAT) throw new OperatorError(`This is not a peer file. ${again}`);
  if (typeof version === "number" && version > VERSION) {
    throw new OperatorError("The peer file is from a newer release. Upgrade aac-sidecar.");
  }
  if (version !== VERSION)
    throw new OperatorError(`The peer file is invalid (version: must be the number ${VERSION}). ${again}`);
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
  return peer;
}
