import type { X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import { pathOf } from "../http/body.ts";

/** The addresses by which this sidecar knows itself. */
export interface OwnAddress {
  /** An origin, with no trailing slash. */
  publicBaseUrl: string | undefined;
  tlsCertificate: X509Certificate | undefined;
}

function names(certificate: X509Certificate, hostname: string): boolean {
  const address = hostname.replace(/^\[|\]$/g, "");
  return (
    (isIP(address) ? certificate.checkIP(address) : certificate.checkHost(hostname, { subject: "never" })) !== undefined
  );
}

/** Whether a proof's `htu` names this request. The caller chooses `Host`, so it counts only if we know no address. */
export function isOwnUrl(htu: string, requestUrl: string, { publicBaseUrl, tlsCertificate }: OwnAddress): boolean {
  const path = pathOf(requestUrl);
  if (publicBaseUrl && htu === publicBaseUrl + path) return true;
  const url = URL.parse(htu);
  if (!url || url.pathname !== path || url.username || url.password) return false;
  if (url.origin === publicBaseUrl) return true;
  if (tlsCertificate) return url.protocol === "https:" && names(tlsCertificate, url.hostname);
  return !publicBaseUrl && url.origin === URL.parse(requestUrl)?.origin;
}
