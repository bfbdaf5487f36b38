import { existsSync } from "node:fs";
import { readCertificates } from "../config/file-fields.ts";
import type { Config } from "../config/load.ts";
import { readNamedFile } from "./context.ts";

/** Where `init` puts each file, relative to its folder. */
export const SITE_FILES = {
  config: "sidecar-config.yaml",
  caKey: "keep/ca.key",
  caCert: "sidecar/ca.crt",
  /** A copy for the agent, which may change it, so nothing trusts it. */
  agentCaCert: "agent/ca.crt",
  pairingSecret: "agent/pairing.secret",
  localToken: "agent/local-token",
  rootKey: "sidecar/root.key",
  svidKey: "sidecar/workload.key",
  svidCert: "sidecar/workload.crt",
  attestationKey: "sidecar/receipt.key",
  attestationCert: "sidecar/receipt.crt",
  tlsKey: "sidecar/server.key",
  tlsCert: "sidecar/server.crt",
  cardKey: "sidecar/card.key",
  trust: "trust",
  state: "state",
} as const;

/** The file that a client needs in order to verify our TLS certificate, if a private CA issued that. */
export function ownTlsRootFile({ sidecar, a2a, source }: Config): string | undefined {
  if (a2a?.public_tls_ca_file) return a2a.public_tls_ca_file.path;
  const top = sidecar.tls_cert_file?.content.at(-1);
  const candidates = [source.resolve(SITE_FILES.caCert), sidecar.tls_ca_file?.path, sidecar.tls_cert_file?.path];
  return candidates.find(
    (path) => path && existsSync(path) && readNamedFile(path, readCertificates).some((ca) => top?.isIssuedBy(ca)),
  );
}
