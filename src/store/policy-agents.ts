import type { Policy } from "./policy-schema.ts";

/**
 * An agent's id is how the policy and the host name it. An agent that `agent add` made has its name as its id. The
 * first agent, which the site's own configuration describes, has the path at which it is served.
 */
export const FIRST_AGENT = "/";

/** Anything in the policy that gives access to some agents. Without `agents`, it is for the first agent alone. */
export interface ForAgents {
  agents?: string[];
}

export type AddedAgent = Policy["agents"][number];

/** A list may hold thousands of ids and is searched at every call. Lists are replaced, and never changed in place. */
const idSets = new WeakMap<readonly string[], ReadonlySet<string>>();

function lists(ids: readonly string[], agent: string): boolean {
  return idSets.getOrInsertComputed(ids, () => new Set(ids)).has(agent);
}

export function agentsOf({ agents }: ForAgents): string[] {
  return agents ?? [FIRST_AGENT];
}

export function isFor({ agents }: ForAgents, agent: string): boolean {
  return agents ? lists(agents, agent) : agent === FIRST_AGENT;
}

/** The value of `agents` that stands for these ids. */
export function forAgents(ids: Iterable<string>): string[] | undefined {
  const unique = [...new Set(ids)];
  return unique.length === 1 && unique[0] === FIRST_AGENT ? undefined : unique;
}

/** An allow rule is a grant like any other. A block covers every agent, present and future, unless it is narrowed. */
export function ruleCovers(rule: Policy["rules"][number], agent: string): boolean {
  if (rule.action === "allow" || rule.agents) return isFor(rule, agent);
  return !(rule.except && lists(rule.except, agent));
}

/** The agents that were added and have not been removed. */
export function addedAgents(policy: Policy): AddedAgent[] {
  return policy.agents.filter((agent) => !agent.removed_at);
}

export function agentIds(policy: Policy): string[] {
  return [FIRST_AGENT, ...addedAgents(policy).map((agent) => agent.name)];
}
