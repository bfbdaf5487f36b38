import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import type { Config } from "../config/load.ts";
import { OperatorError } from "../errors.ts";
import { fileStamp } from "../state/files.ts";

/** The settings behind sockets and stores, which only a start can open. */
const RESTART_ONLY: Record<string, (config: Config) => unknown> = {
  "sidecar.loopback_port or loopback_bind_address": ({ sidecar }) => [
    sidecar.loopback_port,
    sidecar.loopback_bind_address,
  ],
  "sidecar.external_port or external_bind_address": ({ sidecar }) => [
    sidecar.external_port,
    sidecar.external_bind_address,
  ],
  "whether the external listener has TLS": ({ sidecar }) => sidecar.tls_cert_file !== undefined,
  "sidecar.state_dir": ({ sidecar }) => sidecar.state_dir,
  "sidecar.telemetry.sink": ({ sidecar }) => sidecar.telemetry.sink,
  "agent.spiffe_id": ({ agent }) => agent.spiffe_id,
  replay_protection: (config) => config.replay_protection,
  "a2a.profile": ({ a2a }) => a2a?.profile,
  "a2a.egress_idempotency.state_file": ({ a2a }) => a2a?.egress_idempotency?.state_file,
};

/** Throws unless `next` can take over from `running` in the same process, and would serve no worse. */
export function checkTakeover(running: Config, next: Config, nowMs: number): void {
  const fixed = Object.entries(RESTART_ONLY).filter(([, read]) => !Bun.deepEquals(read(running), read(next)));
  if (fixed.length > 0) throw new OperatorError(`Changing ${fixed.map(([name]) => name).join(", ")} needs a restart.`);
  const serving = ownCertificates(running);
  for (const [setting, certificate] of ownCertificates(next)) {
    const { state, text } = expiryOfCertificate(certificate, nowMs);
    if ((state === "expired" || state === "early") && certificate.pem !== serving.get(setting)?.pem) {
      throw new OperatorError(`${setting}: the new certificate ${text}.`);
    }
  }
}

/** Notices when the files that a configuration names have changed and come to rest. */
export class FileWatch {
  #seen = "";

  /** A certificate and its key are replaced one after the other, so a change counts once two polls agree on it. */
  haveSettled({ files }: Config): boolean {
    const stamps = [...files.keys()].map(fileStamp).join();
    const isSteady = stamps === this.#seen;
    this.#seen = stamps;
    return isSteady && stamps !== [...files.values()].join();
  }
}
