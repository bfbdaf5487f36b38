import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import type { Config } from "../config/load.ts";
import type { Certificate } from "../identity/certificate.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import type { Resources } from "./resources.ts";

const DAY_MS = 86_400_000;
/** A warning is repeated this often in a certificate's life, but at least daily. */
const WARNINGS_PER_LIFETIME = 50;

/** Our own certificates, and the longest-lived CA of our own trust domain. */
function watched(config: Config, { trustSources }: Resources): Map<string, Certificate> {
  const certificates = ownCertificates(config);
  const [ca] = trustSources.trust
    .authorities(trustDomainOf(config.agent.spiffe_id))
    .sort((a, b) => b.notAfter - a.notAfter);
  return ca ? certificates.set("spiffe_bundles", ca) : certificates;
}

export function registerGauges(resources: Resources, config: () => Config): void {
  const { metrics, slots, forwards, audit, sending, clock } = resources;
  const daysLeft = (): Record<string, number> =>
    Object.fromEntries(
      [...watched(config(), resources)].map(([key, { notAfter }]) => [key, (notAfter - clock.now()) / DAY_MS]),
    );
  metrics.gauge("aac_certificate_expiry_days", "Days until each of our own certificates expires", daysLeft, "setting");
  metrics.gauge(
    "aac_calls_in_progress",
    "Inbound calls that hold a slot",
    () => ({ a2a: slots.a2a.used, receive: slots.native.used }),
    "route",
  );
  metrics.gauge("aac_forwards_in_progress", "Native forwards that have not ended", () => forwards.count);
  metrics.gauge("aac_audit_writable", "1 while audit events reach their sink", () => Number(audit.writable));
  metrics.gauge("process_resident_memory_bytes", "Resident memory", () => process.memoryUsage.rss());
  if (sending)
    metrics.gauge("aac_retained_outcomes", "Dispatch outcomes within their retention", () => sending.outcomes.entries);
}

/** Returns a function that logs each certificate that is near or past its end, at a pace that fits its lifetime. */
export function expiryWarner(resources: Resources, config: () => Config): () => void {
  const { log, clock } = resources;
  const quietUntil = new Map<string, number>();
  return () => {
    for (const [setting, certificate] of watched(config(), resources)) {
      const { state, text } = expiryOfCertificate(certificate, clock.now());
      if (state === "valid" || clock.elapsed() < (quietUntil.get(setting + state) ?? 0)) continue;
      const pause = Math.min((certificate.notAfter - certificate.notBefore) / WARNINGS_PER_LIFETIME, DAY_MS);
      quietUntil.set(setting + state, clock.elapsed() + pause);
      log[state === "expiring" ? "warn" : "error"](`a certificate ${text}`, { setting });
    }
  };
}
