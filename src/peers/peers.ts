import { keyFingerprint } from "../identity/keys.ts";
import { providerOf } from "../identity/provider-names.ts";
import { isSpiffePattern, trustDomainOf } from "../identity/spiffe.ts";
import { mergeTrust, type Trust, type TrustMaterial } from "../identity/trust.ts";
import { isWithdrawnBy } from "../identity/withdrawal.ts";
import { OperatorError } from "../lib/errors.ts";
import { FIRST_AGENT, isFor } from "../store/policy-agents.ts";
import type { Direction, Peer, PeerDirection, Policy } from "../store/policy-schema.ts";
import { BOTH_DIRECTIONS, openedBy } from "./directions.ts";
import { closePeer, openPeer } from "./grants.ts";
import { type ConfiguredNames, isPeerName, nameConflict } from "./names.ts";
import { hasDerivedNames, isSameOrganization, type ReceivedPeer, trustOf } from "./peer-file.ts";
import { recordWithdrawal } from "./withdrawals.ts";

/** The trust and names in the configuration file, which a peer file may not contradict. */
export interface Configured extends ConfiguredNames {
  /** The SPIFFE ID of the site's first agent. */
  self: string;
  /** Trust from the configured sources alone, without peer files. */
  trust: Trust;
  /** Every SPIFFE ID, pattern, `tenant:ID`, tenant id and trust domain that the configuration names. */
  mentions: readonly string[];
}

export function peersTrust(peers: Policy["peers"]): TrustMaterial {
  return mergeTrust(peers.map(({ peer }) => trustOf(peer)));
}

function bareName(mention: string): string {
  return isSpiffePattern(mention) ? trustDomainOf(mention) : mention.replace(/^tenant:/, "");
}

/** The fingerprints of a tenant's root keys, or of a trust domain's CA keys. */
function keysFor(name: string, { rootKeys, authorities }: TrustMaterial): string[] {
  return [
    ...rootKeys.filter((one) => one.tenantId === name).map((one) => `${one.keyId} ${keyFingerprint(one.key.object)}`),
    ...authorities
      .filter((one) => one.trustDomain === name)
      .map((one) => keyFingerprint(one.certificate.x509.publicKey)),
  ];
}

/** Stops a new peer from impersonating an organization that we already trust, or that a rule already names. */
function checkNames(peer: Peer, policy: Policy, configured: Configured, replaced: Peer | undefined): void {
  const trustDomain = trustDomainOf(peer.spiffe_id);
  const others = policy.peers.filter((entry) => entry.peer !== replaced);
  const related = others.filter(
    (one) => one.peer.tenant_id === peer.tenant_id || trustDomainOf(one.peer.spiffe_id) === trustDomain,
  );
  const fromConfiguration: TrustMaterial = {
    rootKeys: configured.trust.rootKeys(peer.tenant_id),
    authorities: configured.trust.authorities(trustDomain).map((certificate) => ({ trustDomain, certificate })),
  };
  const knownKeys = (name: string): string[] => [
    ...keysFor(name, fromConfiguration),
    ...keysFor(name, peersTrust(related)),
  ];
  const ruled = policy.rules.map((rule) => bareName(rule.peer));
  const vacated = replaced ? [replaced.tenant_id, trustDomainOf(replaced.spiffe_id)] : [];
  const mentioned = new Set([
    ...configured.mentions.map(bareName),
    ...configured.trust.configuredNames(),
    ...ruled,
    ...related.map((one) => one.peer.tenant_id),
  ]);
  const isOurs = trustDomain === trustDomainOf(configured.self);

  // An organization's next root key arrives in one agent's file, and must not need a new file for each other agent.
  const mayAddRootKeys =
    replaced !== undefined &&
    fromConfiguration.rootKeys.length === 0 &&
    [replaced, ...related.map((one) => one.peer)].every((known) => isSameOrganization(known, peer));
  const knownIds = related.flatMap((one) => one.peer.root_keys.map(({ key_id }) => `${key_id} `));
  const isNewRootKey = (name: string, key: string): boolean =>
    mayAddRootKeys && name === peer.tenant_id && !knownIds.some((id) => key.startsWith(id));

  for (const name of [peer.tenant_id, trustDomain]) {
    const known = knownKeys(name);
    const brought = keysFor(name, trustOf(peer)).filter((key) => !isNewRootKey(name, key));
    if (known.length > 0 && brought.some((key) => !known.includes(key))) {
      throw new OperatorError(
        `${name} is already trusted with other keys. If its keys have changed, update or remove that trust first.`,
      );
    }
    if (known.length === 0 && mentioned.has(name) && (isOurs || !vacated.includes(name)) && !hasDerivedNames(peer)) {
      throw new OperatorError(
        `${name} is already named in the configuration or policy, so a peer file cannot bring its keys. Put them in the trust folders first.`,
      );
    }
  }
  const sibling = related.find((one) => one.peer.tenant_id !== peer.tenant_id);
  if (sibling)
    throw new OperatorError(`${trustDomain} belongs to the tenant of peer ${sibling.name}. Remove that peer first.`);
  // Root keys are public, so listing a known tenant's does not show that a new trust domain is that tenant's.
  if (knownKeys(peer.tenant_id).length > 0 && knownKeys(trustDomain).length === 0) {
    throw new OperatorError(
      `${peer.tenant_id} is already trusted under another trust domain. Put this domain's CA in the trust folder first.`,
    );
  }
}

export function isOwnAgent(spiffeId: string, policy: Policy, { self }: Configured): boolean {
  return spiffeId === self || policy.agents.some((agent) => agent.spiffe_id === spiffeId);
}

/** Frees the destination name `name`, removing the peer that has it if `replace` is set. Otherwise it throws. */
export function claimName(name: string, policy: Policy, configured: Configured, replace: boolean, nowMs: number): void {
  const conflict = nameConflict(name, policy, configured, nowMs);
  if (!conflict) return;
  if (configured.destinations.has(name) || !isPeerName(name, policy))
    throw new OperatorError(`${conflict}. Choose another name with --name.`);
  if (!replace) throw new OperatorError(`${conflict}. Choose another with --name, or pass --name ${name} --replace.`);
  removePeer(policy, name);
}

/**
 * An API key only calls us, and a destination is only called by us. Returns the kind of subject if a rule for
 * `direction` would not do what it says: a `key:` rule that is only outbound, or a `destination:` rule that is not.
 */
export function misdirectedKind(subject: string, direction: Direction | "both"): "key" | "destination" | undefined {
  const kind = direction === "outbound" ? "key" : "destination";
  if (kind === "key" && providerOf(subject) !== undefined) return kind;
  return subject.startsWith(`${kind}:`) ? kind : undefined;
}

/** Records the file's withdrawals, and refuses a file that a withdrawn key signed or that lists one. */
function takeWithdrawals(policy: Policy, peer: Peer, file: ReceivedPeer["file"]): void {
  for (const withdrawal of file?.withdrawals ?? []) recordWithdrawal(policy, withdrawal);
  const trustDomain = trustDomainOf(peer.spiffe_id);
  const { rootKeys, authorities } = trustOf(peer);
  const cas = authorities.map(({ certificate }) => certificate);
  const inForce = policy.withdrawals?.filter((one) => one.trust_domain === trustDomain && isWithdrawnBy(one, cas));
  const withdrawn = new Set(inForce?.flatMap((one) => one.keys));
  if ((file && withdrawn.has(file.signer)) || rootKeys.some(({ key }) => withdrawn.has(key.fingerprint))) {
    throw new OperatorError(
      `This peer file uses a key that ${trustDomain} has withdrawn, so it is old or forged. Ask its owner for a new one, from \`aac-sidecar peer export\`.`,
    );
  }
}

export interface Addition {
  name: string;
  replace: boolean;
  nowMs: number;
  agents?: readonly string[];
  /**
   * The calls that `agents` are to allow, also where they have the peer already. Without it, such agents keep their
   * rules, and the others get `outbound`.
   */
  direction?: PeerDirection;
}

/** Adds a peer's trust, destination and allow rules. If it throws `OperatorError`, discard `policy`. */
export function addPeer(
  policy: Policy,
  configured: Configured,
  { file, ...peer }: ReceivedPeer,
  { name, replace, nowMs, agents = [FIRST_AGENT], direction }: Addition,
): void {
  // A peer's newer file keeps what the operator set for the older one: its agents, directions and `own_authority`.
  const earlier = policy.peers.find((one) => replace && one.name === name && one.peer.spiffe_id === peer.spiffe_id);
  const replaced = replace ? policy.peers.find((one) => one.name === name)?.peer : undefined;
  const twin = policy.peers.find((one) => one.peer.spiffe_id === peer.spiffe_id && one.peer !== replaced);
  if (twin)
    throw new OperatorError(
      `This agent is already the peer ${twin.name}. To update it, pass --name ${twin.name} --replace.`,
    );
  takeWithdrawals(policy, peer, file);
  checkNames(peer, policy, configured, replaced);
  const keptRules = replaced?.spiffe_id === peer.spiffe_id ? policy.rules : undefined;
  claimName(name, policy, configured, replace, nowMs);
  if (keptRules) policy.rules = keptRules;
  const entry = { ...(earlier ?? { agents: [] }), name, added_at: new Date(nowMs).toISOString(), peer };
  policy.peers.push(entry);
  const had = agents.filter((agent) => isFor(entry, agent));
  const opened = openedBy(direction ?? "outbound");
  openPeer(policy, entry, direction ? agents : agents.filter((agent) => !isFor(entry, agent)), opened);
  for (const other of BOTH_DIRECTIONS) if (direction && !opened.includes(other)) closePeer(policy, entry, had, other);
}

/** Removes a peer and its allow rules, except rules that still cover another peer. Block rules stay. */
export function removePeer(policy: Policy, name: string): void {
  const peer = policy.peers.find((one) => one.name === name)?.peer;
  if (!isPeerName(name, policy)) {
    throw new OperatorError(
      "There is no such peer. See `aac-sidecar peer list`. For a destination in the configuration or an agent of this site, use `aac-sidecar peer block`.",
    );
  }
  policy.peers = policy.peers.filter((one) => one.name !== name);
  policy.outside_agents = policy.outside_agents.filter((one) => one.name !== name);
  const stillUsed = new Set(policy.peers.flatMap((one) => subjectsOf(one.peer)));
  const freed = [`destination:${name}`, ...(peer ? subjectsOf(peer) : [])].filter((subject) => !stillUsed.has(subject));
  policy.rules = policy.rules.filter((rule) => rule.action === "block" || !freed.includes(rule.peer));
}

/** The subjects that cover a peer: the agent, its trust domain and its tenant. */
export function subjectsOf(peer: Peer): [agent: string, domain: string, tenant: string] {
  return [peer.spiffe_id, `spiffe://${trustDomainOf(peer.spiffe_id)}/*`, `tenant:${peer.tenant_id}`];
}
