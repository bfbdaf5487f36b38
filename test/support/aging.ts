import { readFileSync, writeFileSync } from "node:fs";
import { readSiteAuthority } from "../../src/cli/init/identity.ts";
import { SITE_FILES } from "../../src/cli/site-files.ts";
import { type Certificate, parseCertificates } from "../../src/identity/certificate.ts";
import { type CertificateAuthority, issueLeaf, LEAF_LIFETIME_MS, startingAt } from "../../src/identity/issue.ts";
import { parsePrivateKey } from "../../src/identity/keys.ts";
import type { Site } from "./site.ts";

export const DAY_MS = 86_400_000;
export const LEAVES = ["tls", "svid", "attestation"] as const;

export function certificateAt(path: string): Certificate {
  return parseCertificates(readFileSync(path, "utf8"))[0];
}

/** Makes one of a site's certificates as if it had been issued `days` ago. */
export async function age(
  site: Site,
  leaf: (typeof LEAVES)[number],
  days: number,
  ca: CertificateAuthority = readSiteAuthority(site.folder),
): Promise<void> {
  const key = parsePrivateKey(readFileSync(site.path(SITE_FILES[`${leaf}Key`]), "utf8"));
  const names = leaf === "tls" ? { hosts: ["127.0.0.1"] } : { spiffeId: site.id };
  const certificate = await issueLeaf(ca, key, names, startingAt(Date.now() - days * DAY_MS, LEAF_LIFETIME_MS));
  writeFileSync(site.path(SITE_FILES[`${leaf}Cert`]), certificate.pem);
}
