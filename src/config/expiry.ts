import type { Certificate } from "../identity/certificate.ts";
import type { Config } from "./load.ts";

/** `renew` and SPIRE both renew before only this share of the lifetime is left, so a warning means they did not. */
const WARN_AT_LIFE_LEFT = 0.2;

/** The leaf of each certificate file, by the setting that names it. */
export function ownCertificates({ sidecar, agent }: Config): Map<string, Certificate> {
  const files = {
    "sidecar.tls_cert_file": sidecar.tls_cert_file,
    "agent.svid_cert_file": agent.svid_cert_file,
    "agent.attestation_cert_file": agent.attestation_cert_file,
  };
  return new Map(Object.entries(files).flatMap(([key, file]) => (file ? [[key, file.content[0]] as const] : [])));
}

export interface Expiry {
  state: "valid" | "expiring" | "expired" | "early";
  /** Completes a sentence that starts with "the certificate". */
  text: string;
}

export function expiryOfCertificate({ notBefore, notAfter }: Certificate, nowMs: number): Expiry {
  const [from, until] = [notBefore, notAfter].map((time) => new Date(time).toISOString());
  const renew = "run `aac-sidecar renew`, or have its issuer replace it";
  if (nowMs > notAfter) return { state: "expired", text: `expired at ${until}; ${renew}` };
  if (nowMs < notBefore - 30_000)
    return { state: "early", text: `is not valid until ${from}; check this host's clock` };
  if (notAfter - nowMs < (notAfter - notBefore) * WARN_AT_LIFE_LEFT) {
    return { state: "expiring", text: `expires at ${until}; ${renew}` };
  }
  return { state: "valid", text: `is valid until ${until}` };
}
