import type { Certificate } from "./certificate.ts";

/**
 * Sorts the CAs of one bundle into those that can be trusted and those that are left out. A CA is left out if it has an
 * extension that we do not enforce, such as name constraints, because trusting it would ignore that limit. The limit
 * also binds every CA that it issued, so those are left out too.
 */
export function withoutConstrained(bundle: readonly Certificate[]): { usable: Certificate[]; leftOut: string[] } {
  const reasons = new Map<Certificate, string>();
  for (const ca of bundle) {
    if (ca.unenforcedExtension)
      reasons.set(ca, `has the extension ${ca.unenforcedExtension}, which is not enforced here`);
  }
  // A Map's iterator also visits what is added meanwhile, so this follows each line of issuers to its end.
  for (const issuer of reasons.keys()) {
    for (const ca of bundle) {
      if (!reasons.has(ca) && ca.isIssuedBy(issuer)) reasons.set(ca, "was issued by a CA that is left out");
    }
  }
  return {
    usable: bundle.filter((ca) => !reasons.has(ca)),
    leftOut: [...reasons].map(([ca, reason]) => `the CA with serial ${ca.x509.serialNumber} is left out: it ${reason}`),
  };
}
