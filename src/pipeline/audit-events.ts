import { type AuditEvent, type AuditFields, failureFields } from "../audit/audit.ts";
import { chainFields, type Grant } from "../authority/grant.ts";
import type { Refusal } from "../lib/errors.ts";

/** This sidecar, as audit events name it. */
export interface Actor {
  tenant_id: string;
  actor_spiffe_id: string;
}

/** One of the events that say what happened to a chain here. Without a grant, no chain was verified or made. */
export function chainEvent(
  type: "mint" | "dispatch" | "receive" | "respond",
  actor: Actor,
  grant: Grant | undefined,
  fields: AuditFields,
  refusal?: Refusal,
): AuditEvent {
  return {
    event_type: type,
    result: refusal ? "failure" : "success",
    ...(grant && chainFields(grant)),
    ...actor,
    ...fields,
    ...(refusal && failureFields(refusal)),
  };
}
