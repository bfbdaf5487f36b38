// Destination names. An agent sends to a name, so whoever gets a name gets the messages that were meant for it.
import { keyFingerprint, sha256 } from "../identity/keys.ts";
import { addedAgents } from "../store/policy-agents.ts";
import type { Invitation, Peer, Policy } from "../store/policy-schema.ts";
import { trustOf } from "./peer-file.ts";

/** 48 bits, so that an invitee cannot search for a CA key that gives it another organization's suffix. */
const SUFFIX_DIGITS = 12;
/** Leaves room for both suffixes within the 128 characters of a destination name. */
const STEM_LENGTH = 106;
const NUMBERED_STEM_LENGTH = 120;

/** The names that the configuration files take. */
export interface ConfiguredNames {
  /** The name of the site's first agent. */
  firstAgentName?: string;
  destinations: ReadonlySet<string>;
}

export function invitationStatus(
  invitation: Invitation,
  nowMs: number,
): "pending" | "accepted" | "revoked" | "expired" {
  if (invitation.accepted) return "accepted";
  return invitation.revoked_at ? "revoked" : nowMs >= Date.parse(invitation.expires_at) ? "expired" : "pending";
}

/** The pending invitation that has reserved this name for its invitee, if there is one. */
export function reservationOf(name: string, policy: Policy, nowMs: number): Invitation | undefined {
  return policy.invitations.find((one) => one.name === name && invitationStatus(one, nowMs) === "pending");
}

/** Whether the site's agents call one of their own by this name. */
function isAgentName(name: string, policy: Policy, { firstAgentName }: ConfiguredNames): boolean {
  const added = addedAgents(policy);
  return added.some((agent) => agent.name === name) || (added.length > 0 && name === firstAgentName);
}

export function peerNamed(name: string | undefined, policy: Policy): Peer | undefined {
  return policy.peers.find((one) => one.name === name)?.peer;
}

export function isPeerName(name: string, policy: Policy): boolean {
  return [...policy.peers, ...policy.outside_agents].some((one) => one.name === name);
}

/** Says what has this name already, as a sentence without its full stop. Returns undefined if the name is free. */
export function nameConflict(
  name: string,
  policy: Policy,
  configured: ConfiguredNames,
  nowMs: number,
): string | undefined {
  if (configured.destinations.has(name)) return `The configuration file already has a destination called ${name}`;
  if (isPeerName(name, policy)) return `There is already a peer called ${name}`;
  if (isAgentName(name, policy, configured)) return `An agent of this site is called ${name}`;
  const reservation = reservationOf(name, policy, nowMs);
  return reservation && `The invitation ${reservation.id} has reserved the name ${name}`;
}

/** `wanted`, with a number added if it is taken. */
export function freeName(wanted: string, policy: Policy, configured: ConfiguredNames, nowMs: number): string {
  let name = wanted;
  for (let suffix = 2; nameConflict(name, policy, configured, nowMs); suffix++)
    name = `${wanted.slice(0, NUMBERED_STEM_LENGTH)}-${suffix}`;
  return name;
}

/**
 * The name that an invitee gives itself, followed by the start of its CA key's fingerprint, which also starts a derived
 * trust domain. Several CAs count together, because anyone can list another organization's CA beside their own.
 */
export function suffixedName(peer: Peer): string {
  const keys = [
    ...new Set(trustOf(peer).authorities.map(({ certificate }) => keyFingerprint(certificate.x509.publicKey))),
  ];
  const fingerprint = keys.length === 1 ? keys.join() : sha256(keys.join());
  return `${peer.name.slice(0, STEM_LENGTH)}-${fingerprint.slice(0, SUFFIX_DIGITS)}`;
}
