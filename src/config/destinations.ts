import { capabilitiesOf } from "../a2a/capabilities.ts";
import { PolicyIndex } from "../authz/policy-index.ts";
import { agentPrefix } from "../http/agent-path.ts";
import type { ConnectOptions } from "../http/client.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import type { Destination, Destinations } from "../peers/destination.ts";
import { FIRST_AGENT, isFor } from "../store/policy-agents.ts";
import type { Policy } from "../store/policy-schema.ts";
import { agentIdOf, agentNameOf, siteConfigOf } from "./agent-config.ts";
import { configuredDestination, externalDestination, peerDestination } from "./derive.ts";
import type { Config } from "./load.ts";

/** Gives the configuration of one of the site's agents, or undefined if its settings cannot be used. */
export type ConfigOf = (agentId: string) => Config | undefined;

/** The other agents of the site, as one agent sees them. */
export interface Siblings {
  configOf: ConfigOf;
  /** How a call reaches the site's own external routes. */
  connect: ConnectOptions;
}

/** Every destination by name, apart from the site's other agents. */
export function destinationsOf(
  config: Config,
  policy: Policy | undefined,
  onProblem: (error: unknown) => void,
): Map<string, Destination> {
  const all = new AgentDestinations(config, policy, onProblem).values();
  return new Map(all.map((destination) => [destination.name, destination]));
}

/**
 * Every destination of one agent. A name is looked up in the configuration file, then among the site's other agents,
 * and then in the policy. Peers and agents may number thousands, so each is built only when it is asked for.
 */
export class AgentDestinations implements Destinations {
  readonly #agent: string;
  readonly #index: PolicyIndex | undefined;
  readonly #configured: ReadonlyMap<string, Destination>;
  readonly #fromPolicy = new Map<string, Destination>();

  /** An external agent whose key cannot be read is left out, and reported to `onProblem`. */
  constructor(
    private readonly config: Config,
    policy: Policy | undefined,
    onProblem: (error: unknown) => void,
    private readonly siblings?: Siblings,
  ) {
    this.#agent = agentIdOf(config);
    this.#index = policy && PolicyIndex.of(policy);
    this.#configured = new Map(
      Object.entries(config.destinations).map(([name, given]) => [
        name,
        this.#guarded(configuredDestination(config, name, given)),
      ]),
    );
    for (const external of policy?.outside_agents ?? []) {
      try {
        if (isFor(external, this.#agent)) this.#fromPolicy.set(external.name, externalDestination(config, external));
      } catch (error) {
        onProblem(error);
      }
    }
  }

  get(name: string): Destination | undefined {
    return this.#configured.get(name) ?? this.#sibling(name) ?? this.#fromPolicy.get(name) ?? this.#peer(name);
  }

  values(): Destination[] {
    const { peersByName, agents, policy } = this.#index ?? {};
    const names = new Set([
      ...(peersByName?.keys() ?? []),
      ...(policy?.outside_agents.map(({ name }) => name) ?? []),
      ...this.#configured.keys(),
      agentNameOf(siteConfigOf(this.config)),
      ...(agents?.keys() ?? []),
    ]);
    return [...names].flatMap((name) => this.get(name) ?? []);
  }

  /** Makes its connections refuse a server whose key its own CA has withdrawn. */
  #guarded(destination: Destination): Destination {
    if (destination.kind !== "aac") return destination;
    const withdrawnKeys = this.#index?.withdrawnKeys.get(trustDomainOf(destination.terms.audience));
    return withdrawnKeys ? { ...destination, connect: { ...destination.connect, withdrawnKeys } } : destination;
  }

  #peer(name: string): Destination | undefined {
    const entry = this.#index?.peersByName.get(name);
    if (!entry || !isFor(entry, this.#agent)) return undefined;
    const destination = this.#guarded(peerDestination(this.config, entry));
    this.#fromPolicy.set(name, destination);
    return destination;
  }

  /** It is not kept, because the other agent's settings can change without a change to ours. */
  #sibling(name: string): Destination | undefined {
    const { config, siblings } = this;
    const site = siteConfigOf(config);
    const added = this.#index?.agents.get(name);
    const isFirst = !added && config.added !== undefined && name === agentNameOf(site);
    if (!siblings || !site.a2a || name === this.#agent || !(added || isFirst)) return undefined;
    const theirs = siblings.configOf(added?.name ?? FIRST_AGENT)?.a2a;
    const peer = {
      spiffe_id: added?.spiffe_id ?? site.agent.spiffe_id,
      tenant_id: site.tenant.id,
      url: site.a2a.public_base_url + agentPrefix(added?.name),
      streaming: capabilitiesOf(theirs?.profile).openTasks && theirs?.agent_card.streaming !== false,
      card: theirs?.agent_card ?? {},
    };
    return { ...peerDestination(config, { name, peer }), connect: siblings.connect };
  }
}
