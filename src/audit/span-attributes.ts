import { oneLine } from "../lib/printable.ts";
import type { SpanAttributes } from "../telemetry/tracer.ts";
import type { AuditEvent } from "./events.ts";

/**
 * The audit fields that a span repeats, with their names there. Spans leave the host, so this lists only identities
 * and ids. It has no free text, such as a task reference, a predicate, an error's detail or a receipt's summary.
 */
const ATTRIBUTES = Object.entries({
  actor_spiffe_id: "aac.agent",
  caller: "aac.caller",
  presenter_spiffe_id: "aac.caller",
  destination: "aac.destination",
  method: "rpc.method",
  task_id: "aac.task_id",
  dispatch_id: "aac.dispatch_id",
  root_token_id: "aac.root_token_id",
  hop_index: "aac.hop_index",
  request_id: "aac.request_id",
});

export function spanAttributesOf(events: readonly AuditEvent[]): SpanAttributes {
  const fields: SpanAttributes = Object.assign(
    {},
    ...events.map((event) => Object.fromEntries(Object.entries(event).filter(([, value]) => value !== undefined))),
  );
  const shown = (value: unknown): unknown => (typeof value === "string" ? oneLine(value) : value);
  return Object.fromEntries(
    ATTRIBUTES.flatMap(([field, name]) => (field in fields ? [[name, shown(fields[field])]] : [])),
  ) as SpanAttributes;
}
