import { derivedNames } from "../../src/identity/derived-names.ts";
import {
  CA_LIFETIME_MS,
  type CertificateAuthority,
  createAuthority,
  generateKey,
  issueLeaf,
  LEAF_LIFETIME_MS,
  startingAt,
} from "../../src/identity/issue.ts";
import type { Credential } from "../../src/identity/jws.ts";
import { type Algorithm, Key } from "../../src/identity/keys.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import type { Period } from "../../src/identity/svid.ts";
import { Trust } from "../../src/identity/trust.ts";
import { NOW_MS } from "./clock.ts";

export const KEY_ID = "root-1";

export interface Organization {
  trustDomain: string;
  tenantId: string;
  ca: CertificateAuthority;
  rootKey: Key;
}

export interface Workload extends Credential {
  organization: Organization;
}

/** Without a `trustDomain`, it takes the one that derives from its CA key, as `init` does. */
async function newOrganization(trustDomain?: string, algorithm: Algorithm = "EdDSA"): Promise<Organization> {
  const ca = await createAuthority(generateKey(algorithm), startingAt(NOW_MS, CA_LIFETIME_MS));
  const names = trustDomain ? { trustDomain, tenantId: `tnt-${crypto.randomUUID()}` } : derivedNames(ca.key);
  return { ...names, ca, rootKey: new Key(generateKey(algorithm)) };
}

export async function newWorkload(
  organization: Organization,
  path = "agent",
  validity: Period = startingAt(NOW_MS, LEAF_LIFETIME_MS),
): Promise<Workload> {
  const id = `spiffe://${organization.trustDomain}/${path}` as SpiffeId;
  const key = generateKey(organization.rootKey.algorithm);
  const leaf = await issueLeaf(organization.ca, key, { spiffeId: id }, validity);
  return { id, key: new Key(key), chain: [leaf], organization };
}

/** The one workload of a new organization. */
export async function newAgent(trustDomain?: string, algorithm?: Algorithm): Promise<Workload> {
  return newWorkload(await newOrganization(trustDomain, algorithm));
}

/** Trusts the organizations of these workloads, replacing what an earlier call put in `trust`. */
export function trusting(workloads: readonly Workload[], trust: Trust = new Trust()): Trust {
  const organizations = [...new Set(workloads.map((workload) => workload.organization))];
  trust.set("test", {
    rootKeys: organizations.map(({ tenantId, rootKey }) => ({ tenantId, keyId: KEY_ID, key: rootKey })),
    authorities: organizations.map(({ trustDomain, tenantId, ca }) => ({
      trustDomain,
      tenantId,
      certificate: ca.certificate,
    })),
  });
  return trust;
}

/** The other valid ECDSA signature of the same message, which anyone can compute. */
export function withNegatedS(signature: Buffer): Buffer {
  const order = 0xffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551n;
  const s = order - BigInt(`0x${signature.toString("hex", 32)}`);
  return Buffer.concat([signature.subarray(0, 32), Buffer.from(s.toString(16).padStart(64, "0"), "hex")]);
}
