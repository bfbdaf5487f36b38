import { credentialFaults } from "../config/credentials.ts";
import { databaseOf } from "../config/database.ts";
import { ownCertificates } from "../config/expiry.ts";
import type { Config } from "../config/load.ts";
import type { Trust } from "../identity/trust.ts";
import { OperatorError } from "../lib/errors.ts";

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
  "the server or the name of the database": ({ sidecar }) => {
    const address = databaseOf(sidecar);
    return address && [address.hostname, address.port, address.database];
  },
  "sidecar.telemetry.sink": ({ sidecar }) => sidecar.telemetry.sink,
  "sidecar.telemetry.otlp_endpoint or otlp_ca_file": ({ sidecar: { telemetry } }) => [
    telemetry.otlp_endpoint,
    telemetry.otlp_ca_file?.path,
  ],
  "agent.spiffe_id": ({ agent }) => agent.spiffe_id,
  replay_protection: (config) => config.replay_protection,
  "a2a.profile": ({ a2a }) => a2a?.profile,
  "a2a.egress_idempotency.state_file": ({ a2a }) => a2a?.egress_idempotency?.state_file,
};

/** The settings that differ, of those that cannot change under open sockets and stores. */
export function restartOnlyChanges(running: Config, next: Config): string[] {
  if (running === next) return [];
  return Object.entries(RESTART_ONLY).flatMap(([name, read]) =>
    Bun.deepEquals(read(running), read(next)) ? [] : name,
  );
}

/**
 * Throws unless `next` can take over from `running` in the same process, and would serve no worse. `trust` is that of
 * `running`.
 */
export function checkTakeover(running: Config, next: Config, trust: Trust, nowMs: number): void {
  const fixed = restartOnlyChanges(running, next);
  if (fixed.length > 0) throw new OperatorError(`Changing ${fixed.join(", ")} needs a restart.`);
  checkCredentials(running, next, trust, nowMs);
}

/** Throws if a certificate or key of `next` would be refused where that of `running` is not. */
export function checkCredentials(running: Config, next: Config, trust: Trust, nowMs: number): void {
  const serving = ownCertificates(running);
  for (const [setting, { pem, notBefore, notAfter }] of ownCertificates(next)) {
    if (pem === serving.get(setting)?.pem || (notBefore <= nowMs && nowMs <= notAfter)) continue;
    const [from, until] = [notBefore, notAfter].map((time) => new Date(time).toISOString());
    throw new OperatorError(`${setting}: the new certificate is valid only from ${from} until ${until}.`);
  }
  // An edited configuration may bring other trust or another address, which the files then have to fit.
  const termsOf = (config: Config): unknown => [
    config.trust_anchors,
    config.spiffe_bundles,
    config.a2a?.public_base_url,
  ];
  if (!Bun.deepEquals(termsOf(running), termsOf(next))) return;
  const known = credentialFaults(running, trust, nowMs);
  for (const [setting, fault] of credentialFaults(next, trust, nowMs)) {
    const hasRunOut = (serving.get(setting)?.notAfter ?? nowMs) < nowMs;
    if (!known.has(setting) && !hasRunOut) throw new OperatorError(`${setting}: ${fault}.`);
  }
}
