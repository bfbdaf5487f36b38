import * as z from "zod";
import type { AuditEvent } from "../audit/events.ts";
import { sha256 } from "../identity/keys.ts";
import type { Peer, Policy } from "../store/policy-schema.ts";

export const factSchema = z.object({
  kind: z.string(),
  subject: z.string(),
  state: z.string(),
  direction: z.string().optional(),
  agents: z.string().optional(),
  except: z.string().optional(),
  /** Differs when the thing is replaced under the same subject. */
  content: z.string().optional(),
});

/** One thing that a policy says, with the state that it is in. */
export type Fact = z.output<typeof factSchema>;

const peerDigests = new WeakMap<Peer, string>();

export function factsOf(policy: Policy): Fact[] {
  return [
    ...policy.agents.map(({ name, removed_at }) => ({
      kind: "agent",
      subject: name,
      state: removed_at ? "removed" : "added",
    })),
    ...policy.suspended_agents.map(({ agent }) => ({ kind: "sidecar", subject: `agent:${agent}`, state: "suspended" })),
    ...(policy.suspended ? [{ kind: "sidecar", subject: "self", state: "suspended" }] : []),
    ...policy.keys.map((key) => ({
      kind: "key",
      subject: `key:${key.name}`,
      state: key.revoked_at ? "revoked" : "issued",
      content: key.sha256,
      agents: key.agents?.join(),
    })),
    ...policy.peers.map(({ name, peer, agents }) => ({
      kind: "peer",
      subject: `${name} ${peer.spiffe_id}`,
      state: "added",
      content: peerDigests.getOrInsertComputed(peer, () => sha256(JSON.stringify(peer))),
      agents: agents?.join(),
    })),
    ...policy.outside_agents.map(({ name, card_url, agents }) => ({
      agents: agents?.join(),
      kind: "peer",
      subject: name,
      state: "added",
      content: card_url,
    })),
    ...policy.rules.map(({ peer, action, direction, class: content, agents, except }) => ({
      agents: agents?.join(),
      except: except?.join(),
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
  // A subject can be blocked for some agents and allowed for others, each under its own class. Those are separate facts.
  const variant = ({ kind, state, agents, except, content }: Fact): string =>
    kind === "rule" && (agents ?? except ?? content) ? `${state} ${content}` : "";
  return new Map(facts.map((fact) => [`${fact.kind} ${fact.subject} ${fact.direction} ${variant(fact)}`, fact]));
}

/** One audit event for each difference between two policies. */
export function policyChanges(before: readonly Fact[], after: readonly Fact[]): AuditEvent[] {
  const [old, current] = [byId(before), byId(after)];
  const changed = [...current].filter(([id, fact]) => !Bun.deepEquals(old.get(id), fact));
  const gone = [...old].filter(([id]) => !current.has(id));
  return [
    ...changed.map(([, fact]) => fact),
    ...gone.map(([, fact]) => ({ ...fact, state: fact.kind === "sidecar" ? "resumed" : "removed" })),
  ].map(({ kind, state, subject, direction, agents, except }) => ({
    event_type: "access",
    result: "success",
    change: `${kind}.${state}`,
    subject,
    direction,
    agents,
    except,
  }));
}
