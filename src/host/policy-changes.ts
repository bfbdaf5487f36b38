import * as z from "zod";
import type { AuditEvent } from "../audit/events.ts";
import { sha256 } from "../identity/keys.ts";
import type { Policy } from "../store/policy-schema.ts";

export const factSchema = z.object({
  kind: z.string(),
  subject: z.string(),
  state: z.string(),
  direction: z.string().optional(),
  /** Differs when the thing is replaced under the same subject. */
  content: z.string().optional(),
});

/** One thing that a policy says, with the state that it is in. */
export type Fact = z.output<typeof factSchema>;

export function factsOf(policy: Policy): Fact[] {
  return [
    ...(policy.suspended ? [{ kind: "sidecar", subject: "self", state: "suspended" }] : []),
    ...policy.keys.map((key) => ({
      kind: "key",
      subject: `key:${key.name}`,
      state: key.revoked_at ? "revoked" : "issued",
      content: key.sha256,
    })),
    ...policy.peers.map(({ name, peer }) => ({
      kind: "peer",
      subject: `${name} ${peer.spiffe_id}`,
      state: "added",
      content: sha256(JSON.stringify(peer)),
    })),
    ...policy.outside_agents.map(({ name, card_url }) => ({
      kind: "peer",
      subject: name,
      state: "added",
      content: card_url,
    })),
    ...policy.rules.map(({ peer, action, direction, class: content }) => ({
      kind: "rule",
      subject: peer,
      state: action,
      direction,
      content,
    })),
    ...(policy.withdrawals ?? []).flatMap(({ trust_domain, keys }) =>
      keys.map((key) => ({ kind: "signing_key", subject: `${trust_domain} ${key}`, state: "withdrawn" })),
    ),

    ...policy.invitations.map(({ id, revoked_at, accepted }) => ({
      kind: "invitation",
      subject: id,
      state: accepted ? "accepted" : revoked_at ? "revoked" : "pending",
    })),
  ];
}

function byId(facts: readonly Fact[]): Map<string, Fact> {
  return new Map(facts.map((fact) => [`${fact.kind} ${fact.subject} ${fact.direction ?? ""}`, fact]));
}

/** One audit event for each difference between two policies. */
export function policyChanges(before: readonly Fact[], after: readonly Fact[]): AuditEvent[] {
  const [old, current] = [byId(before), byId(after)];
  const changed = [...current].filter(
    ([id, fact]) => old.get(id)?.state !== fact.state || old.get(id)?.content !== fact.content,
  );
  const gone = [...old].filter(([id]) => !current.has(id));
  return [
    ...changed.map(([, fact]) => fact),
    ...gone.map(([, fact]) => ({ ...fact, state: fact.kind === "sidecar" ? "resumed" : "removed" })),
  ].map(({ kind, state, subject, direction }) => ({
    event_type: "access",
    result: "success",
    change: `${kind}.${state}`,
    subject,
    direction,
  }));
}
