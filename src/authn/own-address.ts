import type { X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import { splitAgentPath } from "../http/agent-path.ts";
import { pathOf } from "../http/body.ts";

/** The addresses by which this sidecar knows itself. */
export interface OwnAddress {
  /** The agent's own, with no trailing slash. */
  publicBaseUrl: string | undefined;
  /** The path of the site's public URL, if that has one. */
  basePath?: string;
  tlsCertificate: X509Certificate | undefined;
  /** The port of the external listener, which a port mapping may hide from callers. */
  listenerPort?: number;
}

function names(certificate: X509Certificate, hostname: string): boolean {
  const address = hostname.replace(/^\[|\]$/g, "");
  return (
    (isIP(address) ? certificate.checkIP(address) : certificate.checkHost(hostname, { subject: "never" })) !== undefined
  );
}

function portOf({ port, protocol }: URL): number {
  return Number(port || (protocol === "https:" ? 443 : 80));
}

/**
 * Whether a proof's `htu` names this request, port included (RFC 9449 §4.3). The caller chooses `Host`, so it adds an
 * address only if no public URL is configured.
 */
export function isOwnUrl(htu: string, requestUrl: string, address: OwnAddress): boolean {
  const { publicBaseUrl, basePath = "", tlsCertificate, listenerPort } = address;
  const path = pathOf(requestUrl);
  const publicUrl = publicBaseUrl && publicBaseUrl + splitAgentPath(path, basePath).route;
  if (htu === publicUrl) return true;
  const url = URL.parse(htu);
  if (!url || url.username || url.password) return false;
  // Other sites may share the public origin, so there only the whole public path is ours.
  if (publicUrl?.startsWith(`${url.origin}/`)) return url.origin + url.pathname === publicUrl;
  if (url.pathname !== path) return false;
  if (tlsCertificate && !(url.protocol === "https:" && names(tlsCertificate, url.hostname))) return false;
  const isAsRequested = url.origin === URL.parse(requestUrl)?.origin;
  if (!publicBaseUrl) return isAsRequested;
  if (!tlsCertificate) return false;
  // Behind a port mapping, the listener's number may be another service's on the outside, so `Host` must agree with it.
  return portOf(url) === portOf(new URL(publicBaseUrl)) || (isAsRequested && portOf(url) === listenerPort);
}
