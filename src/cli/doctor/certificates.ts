import { isOwnUrl } from "../../access/own-address.ts";
import { expiryOfCertificate, ownCertificates } from "../../config/expiry.ts";
import { messageOf } from "../../errors.ts";
import type { Certificate } from "../../identity/certificate.ts";
import { namesOurIssuer } from "../../identity/issue.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import { verifySvid } from "../../identity/svid.ts";
import type { Site } from "../context.ts";
import { utc } from "../wording.ts";
import { type Finding, Findings } from "./finding.ts";

export function longestLived(certificates: readonly Certificate[]): Certificate | undefined {
  return certificates.toSorted((a, b) => b.notAfter - a.notAfter)[0];
}

export function checkExpiry(findings: Findings, name: string, certificate: Certificate, fix: string): void {
  const { state } = expiryOfCertificate(certificate, Date.now());
  const [from, until] = [utc(certificate.notBefore), utc(certificate.notAfter)];
  if (state === "valid") findings.ok("expiry", `${name} is valid until ${until}`);
  else if (state === "expiring") findings.add("warning", "expiry", `${name} expires at ${until}`, fix);
  else if (state === "expired") findings.add("failed", "expiry", `${name} expired at ${until}`, fix);
  else findings.add("failed", "expiry", `${name} is not valid until ${from}`, "Correct this host's clock.");
}

function renewalFix(certificate: Certificate): string {
  return namesOurIssuer(certificate)
    ? "Run `aac-sidecar renew`, and put it on a daily timer."
    : "Have its issuer replace it. The running sidecar takes up the new file.";
}

export function checkCertificates({ config, trust }: Site): Finding[] {
  const findings = new Findings("certificates");
  const { agent, sidecar, a2a } = config;
  for (const [setting, certificate] of ownCertificates(config)) {
    checkExpiry(findings, setting, certificate, renewalFix(certificate));
  }
  const domain = trustDomainOf(agent.spiffe_id);
  const ca = longestLived(trust.authorities(domain));
  if (ca) checkExpiry(findings, "our CA", ca, renewalFix(ca));
  for (const file of ca ? [agent.svid_cert_file, agent.attestation_cert_file] : []) {
    try {
      // Expiry has been reported, so any time will do.
      if (file) verifySvid(file.content, () => trust.authorities(domain), { from: 0, until: Number.MAX_SAFE_INTEGER });
    } catch (error) {
      const fix = `Put the CA that issued it in spiffe_bundles for ${domain}, and any intermediates after it in its file.`;
      findings.add("failed", "chain", `${file?.path} does not verify: ${messageOf(error)}`, fix);
    }
  }
  const tls = sidecar.tls_cert_file?.content[0];
  const url = a2a && `${a2a.public_base_url}/`;
  if (tls && url && !isOwnUrl(url, url, { publicBaseUrl: undefined, tlsCertificate: tls.x509 })) {
    const fix = namesOurIssuer(tls) ? "run `aac-sidecar renew --force`" : "get a certificate for that name";
    const message = "the TLS certificate does not name the host of a2a.public_base_url";
    findings.add("warning", "name", message, `Unless a proxy ends TLS at that address, ${fix}.`);
  }
  return findings.all;
}
