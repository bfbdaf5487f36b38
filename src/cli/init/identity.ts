import { type KeyObject, randomBytes, randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { localToken, pairingSecret } from "../../client/pairing.ts";
import { readCertificates, readPrivateKey } from "../../config/file-fields.ts";
import { readConfig } from "../../config/load.ts";
import { derivedNames, looksDerivedTenant } from "../../identity/derived-names.ts";
import {
  CA_LIFETIME_MS,
  type CertificateAuthority,
  createAuthority,
  generateKey,
  issueLeaf,
  LEAF_LIFETIME_MS,
  privatePem,
  startingAt,
} from "../../identity/issue.ts";
import { type Algorithm, publicPem } from "../../identity/keys.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import { verifySvid } from "../../identity/svid.ts";
import { messageOf, OperatorError } from "../../lib/errors.ts";
import { readNamedFile } from "../context.ts";
import { asOwner, ownerOf } from "../file-owner.ts";
import { SITE_FILES } from "../site-files.ts";
import { hostOf, type Plan } from "./plan.ts";

const ROOT_KEY_ID = "root-v1";

export interface Identity {
  spiffeId: string;
  tenantId: string;
  keyId: string;
  /** The content of each new file, by its path in the folder. */
  files: Map<string, string>;
  /** Links to files that the user's own issuer keeps current. */
  links: Map<string, string>;
}

interface Tenant {
  ca: CertificateAuthority;
  trustDomain: string;
  tenantId: string;
  keyId: string;
  rootKey: KeyObject;
}

/** The CA that `init` made in a folder. */
export function readSiteAuthority(folder: string): CertificateAuthority {
  return {
    key: readNamedFile(join(folder, SITE_FILES.caKey), readPrivateKey),
    certificate: readNamedFile(join(folder, SITE_FILES.caCert), readCertificates)[0],
  };
}

/** The CA is P-256, because some TLS clients do not accept Ed25519. */
function newAuthority(): Promise<CertificateAuthority> {
  return createAuthority(generateKey("ES256"), startingAt(Date.now(), CA_LIFETIME_MS));
}

async function newTenant({ trustDomain, svid }: Plan): Promise<Tenant> {
  const ca = await newAuthority();
  const derived = derivedNames(ca.key);
  return {
    // A derived id is tied to this one CA key, so it is not used with another issuer or a chosen trust domain.
    tenantId: trustDomain || svid ? `tnt-${randomUUID()}` : derived.tenantId,
    trustDomain: trustDomain ?? derived.trustDomain,
    ca,
    keyId: ROOT_KEY_ID,
    rootKey: generateKey("EdDSA"),
  };
}

async function existingTenant(folder: string, { name, svid }: Plan): Promise<Tenant> {
  const path = join(folder, SITE_FILES.config);
  if (!existsSync(path)) throw new OperatorError(`${path} does not exist. Give --tenant-of a folder that init made.`);
  const owner = ownerOf(path);
  const { tenant, agent } = asOwner(owner, () => readConfig(path));
  if (!tenant.signing_key_file || !tenant.key_id)
    throw new OperatorError(`${folder} has no root key. Name a folder that init made.`);
  const rootKey = tenant.signing_key_file.content.object;
  const shared = { trustDomain: trustDomainOf(agent.spiffe_id), tenantId: tenant.id, keyId: tenant.key_id, rootKey };
  if (svid && looksDerivedTenant(tenant.id)) {
    throw new OperatorError(
      `The tenant of ${folder} is bound to its own CA, so peers would refuse another issuer's identity in it. Leave out --tenant-of or --svid-cert.`,
    );
  }
  if (svid) return { ...shared, ca: await newAuthority() };
  if (agent.spiffe_id.endsWith(`/${name}`))
    throw new OperatorError(`The agent in ${folder} is already called ${name}. Choose another name.`);
  const ca = existsSync(join(folder, SITE_FILES.caCert)) ? asOwner(owner, () => readSiteAuthority(folder)) : undefined;
  if (!ca || !agent.svid_cert_file.content[0].isIssuedBy(ca.certificate)) {
    throw new OperatorError(
      `The agent in ${folder} has its identity from another issuer. Get one there too, and add --svid-cert.`,
    );
  }
  return { ...shared, ca };
}

/** The ID in the user's own SVID, once that is seen to verify against the bundle. */
function ownIssuersId({ cert, bundle }: NonNullable<Plan["svid"]>): string {
  const chain = readNamedFile(cert, readCertificates);
  const authorities = readNamedFile(bundle, readCertificates);
  try {
    return verifySvid(chain, () => authorities, { from: Date.now(), until: Date.now() }).id;
  } catch (error) {
    throw new OperatorError(
      `${cert} does not verify against ${bundle}: ${messageOf(error)}. Supply a current SVID and its bundle.`,
    );
  }
}

/** Makes the keys and certificates that the user did not supply. */
export async function makeIdentity(plan: Plan): Promise<Identity> {
  const { ca, tenantId, keyId, rootKey, ...tenant } = plan.tenantOf
    ? await existingTenant(plan.tenantOf, plan)
    : await newTenant(plan);
  const spiffeId = plan.svid ? ownIssuersId(plan.svid) : `spiffe://${tenant.trustDomain}/agents/${plan.name}`;
  const secret = `${randomBytes(32).toString("hex")}\n`;
  const caFile = `${SITE_FILES.trust}/${trustDomainOf(spiffeId)}.ca.pem`;
  const links = new Map<string, string>();
  const files = new Map<string, string>([
    [SITE_FILES.pairingSecret, secret],
    [SITE_FILES.localToken, `${localToken(pairingSecret(secret))}\n`],
    [SITE_FILES.rootKey, privatePem(rootKey)],
    [SITE_FILES.cardKey, privatePem(generateKey("ES256"))],
    [`${SITE_FILES.trust}/${tenantId}.${keyId}.pub.pem`, publicPem(rootKey)],
  ]);
  const issue = async (kind: "svid" | "attestation" | "tls", algorithm: Algorithm): Promise<void> => {
    const key = generateKey(algorithm);
    const names = kind === "tls" ? { hosts: [hostOf(plan.url)] } : { spiffeId };
    files.set(SITE_FILES[`${kind}Key`], privatePem(key));
    files.set(
      SITE_FILES[`${kind}Cert`],
      (await issueLeaf(ca, key, names, startingAt(Date.now(), LEAF_LIFETIME_MS))).pem,
    );
    files.set(SITE_FILES.caKey, privatePem(ca.key));
    for (const name of [SITE_FILES.caCert, SITE_FILES.agentCaCert]) files.set(name, ca.certificate.pem);
  };
  if (plan.tls === "issue") await issue("tls", "ES256");
  if (plan.svid) links.set(caFile, plan.svid.bundle);
  else {
    await Promise.all([issue("svid", "EdDSA"), issue("attestation", "EdDSA")]);
    files.set(caFile, ca.certificate.pem);
  }
  return { spiffeId, tenantId, keyId, files, links };
}
