import { trustDomainOf } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";
import { OperatorError } from "../lib/errors.ts";
import { admitJson } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { readText } from "../lib/json/text.ts";
import { allowByDefault } from "../peers/grants.ts";
import { freeName, peerNamed } from "../peers/names.ts";
import { readPeerFiles } from "../peers/peer-bundle.ts";
import type { ReceivedPeer } from "../peers/peer-file.ts";
import { addPeer, type Configured, claimName, isOwnAgent, peersTrust } from "../peers/peers.ts";
import { agentsOf, forAgents } from "../store/policy-agents.ts";
import type { PeerDirection, Policy } from "../store/policy-schema.ts";
import { changePolicy } from "../store/policy-store.ts";
import { configuredFor, FOR_OPTION, grantedAgents } from "./agent-options.ts";
import { type Command, type Input, tell, UsageError } from "./command.ts";
import { nameOption, openSite, policyHomeOf, readNamedFile, type Site } from "./context.ts";
import {
  accessOfPeers,
  allowedDirections,
  directionOption,
  peerDirectionIn,
  suggestSending,
  tellAccess,
  warnIfRenamed,
} from "./peer-access.ts";
import { CARD_OPTIONS, completeEntry, externalEntryOf, withEarlierSettings } from "./peer-add-external.ts";
import { blockIfStillAdmitted, tellBlocked } from "./peer-removal.ts";
import { counted } from "./wording.ts";

const PEER_FILE_LIMITS = { maxBytes: 16 * 1024 * 1024, maxDepth: 10, maxNodes: 500_000 };

export function readPeerJson(path: string): unknown {
  try {
    return admitJson(Buffer.from(readText(path === "-" ? 0 : path)), PEER_FILE_LIMITS).value;
  } catch (error) {
    if (!(error instanceof JsonFault)) throw error;
    throw new Error("it is not a whole peer file; ask its owner for one from `aac-sidecar peer export`");
  }
}

function ownAuthorityOption(input: Input): true | undefined {
  return input.has("own-authority") || undefined;
}

/** The peers that were added, and the ids of our agents that they are for. */
interface Added {
  peers: { name: string; id: string }[];
  agents: string[];
  /** The site, with its policy as it now is. */
  site: Site;
  /** What the command was to allow. A peer's newer file alone asks for nothing. */
  asked?: PeerDirection;
  /** How many keys the file withdrew that had not been withdrawn before. */
  withdrawn?: number;
  /** The SPIFFE ID of a replaced peer that had to be blocked. */
  blocked?: string;
}

function countWithdrawn({ withdrawals = [] }: Policy): number {
  return withdrawals.flatMap(({ keys }) => keys).length;
}

/** Whether the file is a newer one of the peer that `--name` names. Another identity under that name is a new grant. */
function isUpdate(input: Input, policy: Policy, peers: readonly ReceivedPeer[]): boolean {
  const named = peerNamed(input.option("name"), policy);
  return input.has("replace") && peers.some(({ spiffe_id }) => spiffe_id === named?.spiffe_id);
}

/** An external agent that is replaced stays with its agents, unless `--for` names others. */
function agentsForExternal(input: Input, policy: Policy, self: string): string[] {
  const replaced = policy.outside_agents.find(({ name }) => name === input.option("name"));
  return replaced && input.has("replace") && !input.has("for")
    ? agentsOf(replaced)
    : grantedAgents(input, policy, self);
}

/**
 * Adds each agent of a file that has several, under its own name where that is free. With `--replace`, it updates
 * those that are peers already, if they are of the same trust domain as the peer that `--name` names.
 */
function addBundle(
  input: Input,
  policy: Policy,
  configured: Configured,
  peers: ReceivedPeer[],
  agents: string[],
): string[] {
  const [updates, direction] = [isUpdate(input, policy, peers), peerDirectionIn(input)];
  if (input.has("name") && !updates)
    throw new UsageError(
      "This file has several agents, so --name goes only with --replace, and names one that is a peer already.",
    );
  return peers.map((peer) => {
    const known = updates ? policy.peers.find((one) => one.peer.spiffe_id === peer.spiffe_id) : undefined;
    const name = known?.name ?? freeName(peer.name, policy, configured, Date.now());
    if (!known && agents.length === 0)
      throw new UsageError(`This file also has a new agent, ${peer.name}. Say whom it is for, with --for.`);
    addPeer(policy, configured, peer, { name, replace: known !== undefined, nowMs: Date.now(), agents, direction });
    if (!known) warnIfRenamed(peer.name, name);
    return name;
  });
}

/** A withdrawal cannot remove a root key from a trust source, unless something ties that tenant to the withdrawing CA. */
function warnOfKeysStillTrusted(policy: Policy, trust: Trust, { tenant_id, spiffe_id }: ReceivedPeer): void {
  trust.setPeers(peersTrust(policy.peers));
  trust.setWithdrawals(policy.withdrawals);
  for (const { keyId, key } of trust.rootKeys(tenant_id)) {
    if (!trust.isWithdrawn(trustDomainOf(spiffe_id), key)) continue;
    tell(
      `warning: the root key ${keyId} of ${tenant_id} has leaked, but is still trusted. Remove it from trust_anchors.`,
    );
  }
}

async function addSidecar(input: Input): Promise<Added> {
  const misplaced = Object.keys(CARD_OPTIONS).find((option) => input.has(option));
  if (misplaced) throw new UsageError(`--${misplaced} goes with a card URL, not with a peer file.`);
  const [nowMs, direction] = [Date.now(), peerDirectionIn(input)];
  const peers = await readPeerFiles(readNamedFile(input.arg(0), readPeerJson), nowMs);
  const home = policyHomeOf(input);
  const site = await openSite(input.configPath);
  const configured = configuredFor(site);
  return changePolicy(home, (policy) => {
    if (peers.some((peer) => isOwnAgent(peer.spiffe_id, policy, configured)))
      throw new OperatorError(
        "This is this agent's own peer file. Give it to the other side to add, and add theirs here.",
      );
    // A newer file leaves the peer's agents and their rules as they are, so it needs `--for` only to change those.
    const updates = isUpdate(input, policy, peers);
    const changesRules = !updates || input.has("for") || direction !== undefined;
    const agents = changesRules ? grantedAgents(input, policy, configured.self) : [];
    const replaced = peerNamed(input.option("name"), policy);
    const withdrawnBefore = countWithdrawn(policy);
    const name = nameOption(input) ?? peers[0].name;
    if (peers.length === 1)
      addPeer(policy, configured, peers[0], { name, replace: input.has("replace"), nowMs, agents, direction });
    const names = peers.length === 1 ? [name] : addBundle(input, policy, configured, peers, agents);
    for (const added of policy.peers) if (names.includes(added.name)) added.own_authority ??= ownAuthorityOption(input);
    if (peers[0].file?.withdrawals.length) warnOfKeysStillTrusted(policy, site.trust, peers[0]);
    const kept = agentsOf(policy.peers.find((one) => one.name === names[0]) ?? {});
    return {
      peers: peers.map((peer, at) => ({ name: names[at] ?? name, id: peer.spiffe_id })),
      agents: agents.length > 0 ? agents : kept,
      blocked: blockIfStillAdmitted(site, policy, replaced),
      site: { ...site, policy },
      asked: direction ?? (updates ? undefined : "outbound"),
      withdrawn: countWithdrawn(policy) - withdrawnBefore,
    };
  });
}

async function addExternal(input: Input): Promise<Added> {
  if ((peerDirectionIn(input) ?? "outbound") !== "outbound") {
    throw new UsageError(
      "An external agent can only be called, so its --direction is outbound. To let it call us, give it a key from `aac-sidecar key create`.",
    );
  }
  const given = { ...externalEntryOf(input), own_authority: ownAuthorityOption(input) };
  const home = policyHomeOf(input);
  const site = await openSite(input.configPath);
  const { config, http } = site;
  const replaced = site.policy.outside_agents.find(({ name }) => input.has("replace") && name === given.name);
  const agent = await completeEntry(withEarlierSettings(given, replaced), config, http);
  return changePolicy(home, (policy) => {
    const agents = agentsForExternal(input, policy, config.agent.spiffe_id);
    const replacedPeer = peerNamed(agent.name, policy);
    claimName(agent.name, policy, configuredFor(site), input.has("replace"), Date.now());
    const blocked = blockIfStillAdmitted(site, policy, replacedPeer);
    policy.outside_agents.push({ ...agent, agents: forAgents(agents) });
    allowByDefault(policy, `destination:${agent.name}`, ["outbound"], agents);
    return {
      peers: [{ name: agent.name, id: agent.card_url }],
      agents,
      site: { ...site, policy },
      asked: "outbound",
      blocked,
    };
  });
}

export const peerAdd: Command = {
  arguments: ["FILE|URL"],
  options: {
    ...FOR_OPTION,
    ...directionOption("outbound"),
    name: { value: "NAME", help: "The peer's name here (default: the name that it gives itself)" },
    replace: { help: "Replace the peer that --name names" },
    "own-authority": { help: "Call it on the agent's own authority, even while serving a caller who set limits" },
    ...CARD_OPTIONS,
  },
  async run(input) {
    // Otherwise the file or the card would choose which peer it replaces.
    if (input.has("replace") && !input.has("name"))
      throw new UsageError("--replace needs --name, the peer to replace.");
    const isUrl = /^https?:\/\//i.test(input.arg(0));
    const { peers, agents, site, asked, withdrawn, blocked } = await (isUrl ? addExternal : addSidecar)(input);
    const access = accessOfPeers(
      site,
      peers.map(({ name }) => name),
      agents,
    );
    const listed = peers.map(({ name, id }) => ({
      name,
      [isUrl ? "card_url" : "spiffe_id"]: id,
      allowed: allowedDirections(access, name),
    }));
    input.result(
      listed.length > 1 ? { peers: listed } : listed[0],
      peers.map(({ name, id }) => `Added ${name}: ${id}`).join("\n"),
    );
    if (withdrawn)
      tell(
        `The file withdraws ${counted(withdrawn, "leaked key")}. Such a key is refused from now on, and its open tasks are canceled.`,
      );
    tellBlocked(blocked);
    tellAccess(site, access, asked);
    suggestSending(access, input.configPath);
  },
};
