import { randomBytes } from "node:crypto";
import * as z from "zod";
import { equalSecrets } from "../client/pairing.ts";
import { isBaseUrl } from "../http/agent-path.ts";
import { decodeSegment, encodeSegment } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { DAY_MS } from "../lib/clock.ts";
import { OperatorError, Refusal } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { agentsOf, FIRST_AGENT, isFor, ruleCovers } from "../store/policy-agents.ts";
import type { Invitation, Peer, PeerDirection, Policy } from "../store/policy-schema.ts";
import { BOTH_DIRECTIONS, isClosed, openedBy } from "./directions.ts";
import { closePeer, openPeer, takeFromAgents } from "./grants.ts";
import { freeName, invitationStatus, nameConflict, suffixedName } from "./names.ts";
import { hasDerivedNames } from "./peer-file.ts";
import { addPeer, type Configured, isOwnAgent, removePeer, subjectsOf } from "./peers.ts";

const HOUR_MS = 3_600_000;
const PREFIX = "aaci1_";
const WITHDRAWAL_MS = 600_000;

export const INVITATION_PATH = "/v1/invitations";
export const ACCEPTANCE_TYPE = "aac-invitation+jwt";
export const MAX_BUNDLED_AGENTS = 25;
export const INVITATION_LIMITS = { perHour: 20, perDay: 100, openPerAddressee: 3, maxLifetimeMs: 30 * DAY_MS };

/** `preview` changes nothing. `withdraw` undoes an acceptance that the invitee could not complete on its side. */
export const STEPS = ["preview", "accept", "withdraw"] as const;
export type Step = (typeof STEPS)[number];

const tokenSchema = z.strictObject({
  secret: z.string().length(43),
  /** The SHA-256 of the inviter's `identity_cas`. */
  pin: z.string().length(64),
  /** The agents' TLS roots. An agent without `tls` has a certificate from a public CA. */
  tls_cas: z.array(z.string()),
  agents: z
    .array(z.strictObject({ url: z.string().refine(isBaseUrl), tls: z.int().min(0).optional() }))
    .min(1)
    .max(MAX_BUNDLED_AGENTS),
});

export type InvitationToken = z.output<typeof tokenSchema>;

export function newInvitationToken(agents: readonly [Peer, ...Peer[]]): { text: string; sha256: string } {
  const secret = randomBytes(32).toString("base64url");
  const tls_cas = [...new Set(agents.flatMap((agent) => agent.tls_cas ?? []))];
  const token: InvitationToken = {
    secret,
    pin: sha256(agents[0].identity_cas),
    tls_cas,
    agents: agents.map(({ url, tls_cas: roots }) => ({ url, tls: roots ? tls_cas.indexOf(roots) : undefined })),
  };
  return { text: PREFIX + encodeSegment(token), sha256: sha256(secret) };
}

/** Mail programs break and quote long lines, so white space and `>` are ignored, as is a message around the token. */
export function readInvitationToken(text: string): InvitationToken {
  const [, encoded] = new RegExp(`${PREFIX}(.*)`).exec(text.replace(/[\s>]/g, "")) ?? [];
  // The token's JSON ends with its list of agents, and whatever follows that is the rest of the message.
  const [json] = /^.*?\}\]\}/.exec(Buffer.from(encoded ?? "", "base64url").toString()) ?? [];
  const parsed = tokenSchema.safeParse(json && decodeSegment(Buffer.from(json).toString("base64url")));
  // An agent whose `tls` index has no entry in `tls_cas` would silently be verified against the public CAs.
  if (!parsed.success || parsed.data.agents.some(({ tls }) => tls !== undefined && !parsed.data.tls_cas[tls]))
    throw new OperatorError(`This is not a whole invitation token. Copy all of it, starting with ${PREFIX}.`);
  return parsed.data;
}

/** Records an invitation within the limits, and drops those that ended over a month ago. */
export function addInvitation(policy: Policy, invitation: Invitation, nowMs: number): void {
  const { perHour, perDay, openPerAddressee } = INVITATION_LIMITS;
  // Only the clock says that an unused invitation has ended, and it may be ahead. So the newest of those stay.
  const newest = new Set(policy.invitations.filter((one) => !one.accepted && !one.revoked_at).slice(-perDay));
  policy.invitations = policy.invitations.filter(
    (one) => newest.has(one) || Date.parse(one.expires_at) > nowMs - 30 * DAY_MS,
  );
  const since = (ms: number): number =>
    // One that a wrong clock dated further ahead would otherwise count until that date.
    policy.invitations.filter((one) => Math.abs(nowMs - Date.parse(one.created_at)) < ms).length;
  if (since(HOUR_MS) >= perHour || since(DAY_MS) >= perDay) {
    throw new OperatorError(`At most ${perHour} invitations an hour and ${perDay} a day can be made. Try again later.`);
  }
  const pending = policy.invitations.filter((one) => invitationStatus(one, nowMs) === "pending");
  for (const field of ["to", "email"] as const) {
    const addressee = invitation[field]?.toLowerCase();
    if (addressee && pending.filter((one) => one[field]?.toLowerCase() === addressee).length >= openPerAddressee) {
      throw new OperatorError(`${addressee} already has ${openPerAddressee} open invitations. Revoke one first.`);
    }
  }
  policy.invitations.push(invitation);
}

/** Finds the pending or accepted invitation that has this secret. Throws if it is unknown, revoked or expired. */
export function findInvitation(policy: Policy, secret: string, nowMs: number): Invitation {
  const hash = sha256(secret);
  const invitation = policy.invitations.find((one) => equalSecrets(hash, one.sha256));
  if (!invitation || invitation.revoked_at || nowMs >= Date.parse(invitation.expires_at))
    throw new Refusal("ERR_INVITATION_INVALID");
  return invitation;
}

/** The name of the existing peer that has the same SPIFFE ID and the same CAs, if there is one. */
export function knownAs(policy: Policy, { spiffe_id, identity_cas }: Peer): string | undefined {
  return policy.peers.find(({ peer }) => peer.spiffe_id === spiffe_id && peer.identity_cas === identity_cas)?.name;
}

function checkInvitee(invitation: Invitation, invitee: Peer, policy: Policy, configured: Configured): void {
  const { to } = invitation;
  if (isOwnAgent(invitee.spiffe_id, policy, configured))
    throw new Refusal(
      "ERR_INVITATION_REFUSED",
      "an agent cannot accept its own invitation; run this on the other host",
    );
  if (to === undefined && !hasDerivedNames(invitee)) {
    throw new Refusal(
      "ERR_INVITATION_REFUSED",
      "its trust domain does not derive from its CA key; ask for an invitation made with --to",
    );
  }
  if (to !== undefined && to !== invitee.spiffe_id && to !== trustDomainOf(invitee.spiffe_id)) {
    throw new Refusal("ERR_INVITATION_INVALID");
  }
  const subjects: string[] = subjectsOf(invitee);
  const blocks = policy.rules.filter(
    (rule) => rule.action === "block" && !rule.from_removal && subjects.includes(rule.peer),
  );
  const refuses = (agent: string): boolean =>
    policy.suspended_agents.some((one) => one.agent === agent) || blocks.some((rule) => ruleCovers(rule, agent));
  if (policy.suspended || agentsOf(invitation).some(refuses)) {
    throw new Refusal("ERR_ACCESS_DENIED", "worker");
  }
}

/** What connecting one peer changed. */
export type Opened = NonNullable<NonNullable<Invitation["accepted"]>["opened"]>[number];

interface Connection {
  agents: readonly string[];
  direction?: PeerDirection;
  /** Its name here, unless it is a peer already. */
  wanted?: string;
  nowMs: number;
}

/** Makes a peer one of these agents' peers, adding it unless it is known. It takes nothing from a known peer. */
export function connectPeer(
  policy: Policy,
  configured: Configured,
  peer: Peer,
  { agents, direction = "both", wanted, nowMs }: Connection,
): Opened {
  const known = knownAs(policy, peer);
  const entry = policy.peers.find((one) => one.name === known);
  if (!entry) {
    const name = wanted ?? freeName(peer.name, policy, configured, nowMs);
    addPeer(policy, configured, peer, { name, replace: false, nowMs, agents, direction });
    return { peer_name: name, agents: [...agents] };
  }
  const opened: Opened = { peer_name: entry.name, agents: agents.filter((agent) => !isFor(entry, agent)) };
  for (const way of openedBy(direction)) {
    const widened = agents.filter((agent) => isClosed(entry, way, agent));
    if (widened.length > 0) opened.widened = { ...opened.widened, [way]: widened };
  }
  openPeer(policy, entry, opened.agents, openedBy(direction));
  for (const way of BOTH_DIRECTIONS) openPeer(policy, entry, opened.widened?.[way] ?? [], [way]);
  return opened;
}

/** Takes back what an acceptance opened, and nothing that the invitee had before it. */
function undoAcceptance(policy: Policy, { peer_name, was_known, opened }: NonNullable<Invitation["accepted"]>): void {
  const changes: Opened[] = opened ?? [{ peer_name, agents: was_known ? [] : [FIRST_AGENT] }];
  for (const one of changes) {
    const entry = policy.peers.find(({ name }) => name === one.peer_name);
    if (!entry) continue;
    for (const way of BOTH_DIRECTIONS) closePeer(policy, entry, one.widened?.[way] ?? [], way);
    if (!takeFromAgents(policy, entry, one.agents)) removePeer(policy, entry.name);
  }
}

export interface StepRequest {
  step: Step;
  secret: string;
  /** The agent that signed the request, and the other agents of its site that accept with it. */
  invitee: Peer;
  others?: readonly Peer[];
  nowMs: number;
}

/**
 * Applies one step on the inviter's side, for an authenticated invitee. Repeating an acceptance changes nothing,
 * so an invitee that was interrupted can finish on its own side. If it throws, discard `policy`.
 */
export function applyStep(
  policy: Policy,
  configured: Configured,
  { step, secret, invitee, others = [], nowMs }: StepRequest,
): { repeated: boolean } {
  const invitation = findInvitation(policy, secret, nowMs);
  const { accepted } = invitation;
  const known = knownAs(policy, invitee);
  if (accepted) {
    const wasAccepted = (peer: Peer): unknown =>
      accepted.opened?.some((one) => one.peer_name === knownAs(policy, peer));
    if (accepted.spiffe_id !== invitee.spiffe_id || known !== accepted.peer_name || !others.every(wasAccepted))
      throw new Refusal("ERR_INVITATION_INVALID");
    if (step !== "withdraw") return { repeated: true };
    if (nowMs - Date.parse(accepted.at) > WITHDRAWAL_MS) throw new Refusal("ERR_INVITATION_INVALID");
    undoAcceptance(policy, accepted);
    invitation.accepted = undefined;
    // Bind the invitation to this invitee, or it could escape a block by withdrawing and returning under a new CA.
    invitation.to = others.length > 0 ? (invitation.to ?? trustDomainOf(invitee.spiffe_id)) : invitee.spiffe_id;
    // Shorten its life too, so that the invitee cannot keep accepting and withdrawing for weeks.
    invitation.expires_at = new Date(Math.min(Date.parse(invitation.expires_at), nowMs + HOUR_MS)).toISOString();
    return { repeated: false };
  }
  if (step === "withdraw") return { repeated: true };
  const invitees = [invitee, ...others];
  for (const peer of invitees) checkInvitee(invitation, peer, policy, configured);
  const { name: reserved, direction } = invitation;
  const at = new Date(nowMs).toISOString();
  // It is marked first, which ends its reservation, so that the invitee can take the name.
  const acceptance = {
    at,
    spiffe_id: invitee.spiffe_id,
    peer_name: "",
    was_known: known ? (true as const) : undefined,
  };
  invitation.accepted = acceptance;
  // No operator sees this happen, so the invitee must not get a name of its own choice, which our agent may send to.
  const nameOf = (peer: Peer): string =>
    reserved && peer === invitee && !nameConflict(reserved, policy, configured, nowMs)
      ? reserved
      : freeName(suffixedName(peer), policy, configured, nowMs);
  let opened: Opened[];
  try {
    opened = invitees.map((peer) =>
      connectPeer(policy, configured, peer, { agents: agentsOf(invitation), direction, wanted: nameOf(peer), nowMs }),
    );
  } catch (cause) {
    if (!(cause instanceof OperatorError)) throw cause;
    throw new Refusal("ERR_INVITATION_REFUSED", "the inviter knows this agent, tenant or trust domain by other keys", {
      cause,
    });
  }
  invitation.accepted = { ...acceptance, peer_name: opened[0]?.peer_name ?? "", opened };
  return { repeated: false };
}

/** What an invitee signs, so that nobody can redeem an invitation with another's public peer file. */
export function acceptanceClaims(step: Step, secret: string, inviterUrl: string): JsonObject {
  return { step, aud: inviterUrl, invitation: sha256(secret) };
}
