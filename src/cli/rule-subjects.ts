import { nameFromId } from "../config/agent-config.ts";
import { tenantResolver } from "../config/derive.ts";
import type { PolicyHome } from "../config/load.ts";
import { isSpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import { OperatorError } from "../lib/errors.ts";
import { addedAgents, agentIds } from "../store/policy-agents.ts";
import { isSubject, type Policy, SUBJECT_RULE } from "../store/policy-schema.ts";
import { readAgent } from "./agent-options.ts";
import { tell } from "./command.ts";
import type { Site } from "./context.ts";

/** The subject of the peer, the external agent or the site's own agent that has this name, if there is one. */
function subjectInPolicy(name: string, policy: Policy, self: string): string | undefined {
  const agents = addedAgents(policy);
  return (
    agents.find((one) => one.name === name)?.spiffe_id ??
    policy.peers.find((one) => one.name === name)?.peer.spiffe_id ??
    (policy.outside_agents.some((one) => one.name === name) ? `destination:${name}` : undefined) ??
    (agents.length > 0 && name === nameFromId(self) ? self : undefined)
  );
}

/**
 * Whom these agents mean by a name. Each has its own `destinations`, so one name can stand for different peers. If none
 * of them knows the name, the site's other agents are asked.
 */
function meaningOf(
  name: string,
  agents: readonly string[],
  policy: Policy,
  self: string,
  site: Site | undefined,
): string | undefined {
  const inPolicy = subjectInPolicy(name, policy, self);
  const meaningFor = (id: string): string | undefined => {
    const { destinations = {} } = (site && readAgent(site.config, id).config) ?? {};
    if (!Object.hasOwn(destinations, name)) return inPolicy;
    return destinations[name]?.audience_pattern ?? `destination:${name}`;
  };
  for (const ids of [agents, agentIds(policy)]) {
    const meanings = [...new Set(ids.flatMap((id) => meaningFor(id) ?? []))];
    if (meanings.length > 1) {
      throw new OperatorError(
        `The site's agents call different peers ${name}: ${meanings.join(", ")}. Give one of these in its place, or name fewer agents with --for.`,
      );
    }
    if (meanings[0]) return meanings[0];
  }
  return undefined;
}

/**
 * The subjects of a rule about `name` that is for `agents`: the peer first and then, unless it is one of ours, its trust
 * domain and tenant.
 */
export function ruleSubjects(
  name: string,
  agents: readonly string[],
  policy: Policy,
  { self, tenantId }: PolicyHome,
  site: Site | undefined,
): [agent: string, ...organization: string[]] {
  const subject = isSubject(name) ? name : meaningOf(name, agents, policy, self, site);
  if (!subject)
    throw new OperatorError(`There is no such peer. Give a name from \`aac-sidecar peer list\`, or ${SUBJECT_RULE}.`);
  if (isSpiffeId(subject)) {
    const domain = trustDomainOf(subject);
    const sibling = policy.peers.find((one) => trustDomainOf(one.peer.spiffe_id) === domain)?.peer;
    const tenant = sibling?.tenant_id ?? (site && tenantResolver(site.config, site.trust)(subject));
    if (domain === trustDomainOf(self) || tenant === tenantId) return [subject];
    return [subject, `spiffe://${domain}/*`, ...(tenant ? [`tenant:${tenant}`] : [])];
  }
  if (subject.startsWith("key:") && !policy.keys.some((key) => `key:${key.name}` === subject))
    tell("warning: no key has that name yet. See `aac-sidecar key list`.");
  return [subject];
}
