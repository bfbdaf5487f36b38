import type { Resources } from "../agent/state.ts";
import type { Expiries } from "./certificate-expiry.ts";

export function registerGauges({ metrics, slots, forwards, audit, sending }: Resources, expiries: Expiries): void {
  metrics.gauge(
    "aac_certificate_expiry_days",
    "Days until each certificate expires",
    () => expiries.daysLeft(),
    "setting",
  );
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
