import { sha256 } from "../identity/keys.ts";
import type { AuditEvent } from "../telemetry/audit.ts";
import type { Policy } from "./policy.ts";

/** Each thing that a policy says, by a subject, with the state that it is in. */
type Facts = Map<string, { kind: string; subject: string; state: string; direction?: string; content?: unknown }>;

function factsOf(policy: Policy): Facts {
  const facts = [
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
    ...policy.rules.map(({ peer, action, direction }) => ({ kind: "rule", subject: peer, state: action, direction })),
    ...policy.invitations.map(({ id, revoked_at, accepted }) => ({
      kind: "invitation",
      subject: id,
      state: revoked_at ? "revoked" : accepted ? "accepted" : "pending",
    })),
  ];
  return new Map(
    facts.map((fact) => [`${fact.kind} ${fact.subject} ${"direction" in fact ? fact.direction : ""}`, fact]),
  );
}

/** One audit event for each difference between two policies. */
export function policyChanges(before: Policy, after: Policy): AuditEvent[] {
  const [old, current] = [factsOf(before), factsOf(after)];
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
