import { isOwnUrl } from "../authn/own-address.ts";
import type { Credential } from "../identity/jws.ts";
import { keyFingerprint } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { verifySvid } from "../identity/svid.ts";
import type { Trust } from "../identity/trust.ts";
import { messageOf } from "../lib/errors.ts";
import { attestationOf, identityOf } from "./derive.ts";
import type { Config } from "./load.ts";

/**
 * The credential that signs receipts. Without attestation files it is the workload's own, because an issuer such as
 * SPIRE gives only one. The vendor's configuration (no `state_dir`) has no such fallback, and cannot settle without them.
 */
export function receiptCredentialOf(config: Config): Credential | undefined {
  return attestationOf(config) ?? (config.sidecar.state_dir ? identityOf(config) : undefined);
}

/** Skips a certificate that is expired or not yet valid, because `expiryOfCertificate` reports that. */
function identityFault(credential: Credential | undefined, trust: Trust, nowMs: number): string | undefined {
  if (!credential) return undefined;
  const { id, chain } = credential;
  const authorities = trust.authorities(trustDomainOf(id));
  if (authorities.length === 0 || nowMs < chain[0].notBefore || nowMs > chain[0].notAfter) return undefined;
  try {
    verifySvid(chain, () => authorities, { from: nowMs, until: nowMs });
    return undefined;
  } catch (error) {
    return `peers that have the CAs in spiffe_bundles would refuse it, as ${messageOf(error)}; add its intermediates to the file, or its CA to spiffe_bundles`;
  }
}

function hostFault({ sidecar, a2a }: Config): string | undefined {
  const tlsCertificate = sidecar.tls_cert_file?.content[0].x509;
  if (!tlsCertificate || !a2a) return undefined;
  const url = `${a2a.public_base_url}/`;
  if (isOwnUrl(url, url, { publicBaseUrl: undefined, tlsCertificate })) return undefined;
  return `it does not name ${new URL(url).hostname}, the host of a2a.public_base_url; supply one that does`;
}

function rootKeyFault({ tenant }: Config, trust: Trust): string | undefined {
  const [ours, published] = [tenant.signing_key_file?.content, trust.rootKey(tenant.id, tenant.key_id ?? "")];
  if (!ours || !published || keyFingerprint(ours.object) === keyFingerprint(published.object)) return undefined;
  return "it is not the key that trust_anchors has under tenant.key_id; give a new key a new id";
}

/** For each setting, why peers would refuse our certificate or key, assuming that they trust what we trust. */
export function credentialFaults(config: Config, trust: Trust, nowMs: number): Map<string, string> {
  const faults = {
    "sidecar.tls_cert_file": hostFault(config),
    "tenant.signing_key_file": rootKeyFault(config, trust),
    "agent.svid_cert_file": identityFault(identityOf(config), trust, nowMs),
    "agent.attestation_cert_file": identityFault(attestationOf(config), trust, nowMs),
  };
  return new Map(Object.entries(faults).flatMap(([setting, fault]) => (fault ? [[setting, fault] as const] : [])));
}
