import * as z from "zod";
import { skillSchema } from "../a2a/external-card.ts";
import { parseCertificates } from "../identity/certificate.ts";
import { derivedNames, looksDerived, looksDerivedTenant } from "../identity/derived-names.ts";
import { type Credential, JwsSigner, JwsVerifier, splitJws } from "../identity/jws.ts";
import { parsePublicKey, sha256 } from "../identity/keys.ts";
import { isSpiffeId, isTenantId, trustDomainOf } from "../identity/spiffe.ts";
import { authorityProblem } from "../identity/svid.ts";
import { Trust, type TrustMaterial } from "../identity/trust.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { canonicalJson, firstIssue } from "../lib/json/text.ts";
import { DESTINATION_NAME } from "./destination.ts";

const FORMAT = "aac-peer";
const VERSION = 1;
const SIGNATURE_TYPE = "aac-peer+jwt";

function pem(parse: (text: string) => unknown, length: number): z.ZodString {
  const parses = (text: string): boolean => {
    try {
      return Boolean(parse(text));
    } catch {
      return false;
    }
  };
  return z.string().max(length).refine(parses, "is not valid PEM");
}

export function isHttpsOrigin(text: string): boolean {
  return text.startsWith("https://") && URL.parse(text)?.origin === text;
}

export const peerSchema = z.strictObject({
  name: z.string().regex(DESTINATION_NAME),
  spiffe_id: z.string().refine(isSpiffeId, "is not a SPIFFE ID"),
  tenant_id: z.string().refine(isTenantId, "is not a tenant id"),
  url: z.string().max(2048).refine(isHttpsOrigin, "must be an https origin"),
  root_keys: z
    .array(z.strictObject({ key_id: z.string().min(1).max(256), public_key: pem(parsePublicKey, 1024) }))
    .max(16),
  identity_cas: pem(parseCertificates, 32_768),
  /** Absent where the peer's TLS certificate comes from a public CA. */
  tls_cas: pem(parseCertificates, 32_768).optional(),
  streaming: z.boolean(),
  card: z.strictObject({
    name: z.string().optional(),
    description: z.string().optional(),
    skills: z.array(skillSchema).max(32).optional(),
  }),
});

/** Everything public that another sidecar needs in order to trust and call an agent. */
export type Peer = z.output<typeof peerSchema>;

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

/** Whether its trust domain and tenant id both come from its one CA key, so that nobody else could claim them. */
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

/** The signature covers the canonical form, so the file survives being re-indented or saved on another system. */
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
