import { credentialFaults } from "../../config/credentials.ts";
import { expiryOfCertificate, ownCertificates } from "../../config/expiry.ts";
import { type Certificate, longestLived } from "../../identity/certificate.ts";
import { namesOurIssuer } from "../../identity/issue.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import type { Site } from "../context.ts";
import { utc } from "../wording.ts";
import { type Finding, Findings } from "./finding.ts";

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
  const { agent, sidecar } = config;
  for (const [setting, certificate] of ownCertificates(config)) {
    checkExpiry(findings, setting, certificate, renewalFix(certificate));
  }
  const domain = trustDomainOf(agent.spiffe_id);
  const ca = longestLived(trust.authorities(domain));
  if (ca) checkExpiry(findings, "our CA", ca, renewalFix(ca));
  for (const [setting, fault] of credentialFaults(config, trust, Date.now())) {
    const [cause, fix] = fault.split("; ");
    const tls = setting === "sidecar.tls_cert_file" ? sidecar.tls_cert_file?.content[0] : undefined;
    const step = tls && namesOurIssuer(tls) ? "run `aac-sidecar renew --force`" : fix;
    findings.add("warning", "credential", `${setting}: ${cause}`, `Unless a proxy or other trust covers it, ${step}.`);
  }
  return findings.all;
}
