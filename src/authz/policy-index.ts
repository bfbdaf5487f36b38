import { sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { withdrawnByPeers } from "../peers/withdrawals.ts";
import { type AddedAgent, addedAgents, FIRST_AGENT, ruleCovers } from "../store/policy-agents.ts";
import type { ApiKey, Policy } from "../store/policy-schema.ts";
import { RuleIndex } from "./rules.ts";

/** One policy, arranged for lookups. It is built once for each change, and every agent of the site shares it. */
export class PolicyIndex {
  static readonly #known = new WeakMap<Policy, PolicyIndex>();

  readonly keysById: ReadonlyMap<string, ApiKey>;
  readonly rules: RuleIndex<Policy["rules"][number]>;
  readonly peersByName: ReadonlyMap<string, Policy["peers"][number]>;
  readonly peersByTrustDomain: ReadonlyMap<string, Policy["peers"]>;
  /** The agents that were added and have not been removed, by name. */
  readonly agents: ReadonlyMap<string, AddedAgent>;
  /** The SPIFFE IDs of the agents that were removed. */
  readonly removedIds: ReadonlySet<string>;
  /** Their hashes, by which a token names the creators of its caveats. */
  readonly removedCreators: ReadonlySet<string>;
  /** The keys that peers' CAs have withdrawn, by trust domain. */
  readonly withdrawnKeys: ReadonlyMap<string, string[]>;
  readonly #suspended: ReadonlySet<string>;

  private constructor(readonly policy: Policy) {
    this.keysById = new Map(policy.keys.map((key) => [key.id, key]));
    this.rules = new RuleIndex(policy.rules, ruleCovers);
    this.peersByName = new Map(policy.peers.map((entry) => [entry.name, entry]));
    this.peersByTrustDomain = Map.groupBy(policy.peers, ({ peer }) => trustDomainOf(peer.spiffe_id));
    this.agents = new Map(addedAgents(policy).map((agent) => [agent.name, agent]));
    this.removedIds = new Set(policy.agents.filter((agent) => agent.removed_at).map((agent) => agent.spiffe_id));
    this.removedCreators = new Set([...this.removedIds].map((id) => sha256(id)));
    this.withdrawnKeys = withdrawnByPeers(policy);
    this.#suspended = new Set(policy.suspended_agents.map(({ agent }) => agent));
  }

  /** The policy must not be changed afterwards. */
  static of(policy: Policy): PolicyIndex {
    return PolicyIndex.#known.getOrInsertComputed(policy, () => new PolicyIndex(policy));
  }

  /** Whether the agent may take part in no call, because it or the site is suspended, or because it was removed. */
  isSuspended(agent: string): boolean {
    const isRemoved = agent !== FIRST_AGENT && !this.agents.has(agent);
    return this.policy.suspended !== undefined || this.#suspended.has(agent) || isRemoved;
  }
}
