import { agentIds, agentsOf, FIRST_AGENT, type ForAgents, forAgents, ruleCovers } from "../store/policy-agents.ts";
import type { Direction, Policy, RuleAction } from "../store/policy-schema.ts";
import { BOTH_DIRECTIONS, givePeer, setClosed } from "./directions.ts";

type StoredRule = Policy["rules"][number];
type PeerEntry = Policy["peers"][number];

function without(ids: readonly string[], removed: readonly string[]): string[] {
  return [...new Set(ids).difference(new Set(removed))];
}

/** Gives a key, a rule or an external agent to more agents. */
function extend(grant: ForAgents, agents: readonly string[]): void {
  grant.agents = forAgents([...agentsOf(grant), ...agents]);
}

/** What is left of a rule once it no longer holds for these agents: the rule narrowed, or nothing. */
export function narrowed(policy: Policy, rule: StoredRule, agents: readonly string[]): StoredRule[] {
  if (rule.action === "block" && !rule.agents) {
    const except = [...new Set([...(rule.except ?? []), ...agents])];
    return without(agentIds(policy), except).length > 0 ? [{ ...rule, except }] : [];
  }
  const left = without(agentsOf(rule), agents);
  return left.length > 0 ? [{ ...rule, agents: rule.action === "block" ? left : forAgents(left) }] : [];
}

/** There is one allow rule for each class, because agents may give one subject different classes. */
function withAllow(policy: Policy, rules: StoredRule[], allow: StoredRule, agents: readonly string[]): StoredRule[] {
  const kept = rules.flatMap((rule) => narrowed(policy, rule, agents));
  const classOf = (agent: string): string | undefined =>
    allow.class ?? rules.find((rule) => rule.class && ruleCovers(rule, agent))?.class;
  for (const [className, ids] of Map.groupBy(agents, classOf)) {
    const same = kept.find((rule) => rule.action === "allow" && rule.class === className);
    if (same) extend(same, ids);
    else kept.push({ ...allow, class: className, agents: forAgents(ids) });
  }
  return kept;
}

function withBlock(policy: Policy, rules: StoredRule[], block: StoredRule, agents?: readonly string[]): StoredRule[] {
  const earlier = rules.find((rule) => rule.action === "block");
  // An allow rule with a class stays under the block, which wins, so that each agent gets its own class back.
  const allows = rules
    .filter((rule) => rule.action === "allow")
    .flatMap((rule) => (rule.class ? [rule] : agents ? narrowed(policy, rule, agents) : []));
  const common = { ...block, class: earlier?.class };
  if (!agents) return [...allows, common];
  if (!earlier || earlier.agents)
    return [...allows, { ...common, agents: [...new Set([...(earlier?.agents ?? []), ...agents])] }];
  const except = without(earlier.except ?? [], agents);
  return [...allows, { ...common, except: except.length > 0 ? except : undefined }];
}

/**
 * Allows or blocks a subject for some of the site's agents, and leaves it as it was for the others. Without `agents`, a
 * block is for all of them and an allow rule is for the first. A subject keeps its class until it is given another, so
 * that blocking and allowing it again lifts no limit.
 */
export function setRule(
  policy: Policy,
  peer: string,
  action: RuleAction,
  directions: readonly Direction[],
  { className, agents }: { className?: string; agents?: readonly string[] } = {},
): void {
  for (const direction of directions) {
    const isSame = (rule: StoredRule): boolean => rule.peer === peer && rule.direction === direction;
    const [rules, rule] = [policy.rules.filter(isSame), { peer, action, direction }];
    const changed =
      action === "block"
        ? withBlock(policy, rules, rule, agents)
        : withAllow(
            policy,
            rules,
            { ...rule, class: direction === "inbound" ? className : undefined },
            agents ?? [FIRST_AGENT],
          );
    policy.rules = [...policy.rules.filter((one) => !isSame(one)), ...changed];
  }
}

/** Allows a subject wherever no rule has decided yet, so that adding a peer never lifts a block that was asked for. */
export function allowByDefault(
  policy: Policy,
  peer: string,
  directions: readonly Direction[],
  agents: readonly string[] = [FIRST_AGENT],
): void {
  for (const direction of directions) {
    const rules = policy.rules.filter(
      (rule) => rule.peer === peer && rule.direction === direction && !rule.from_removal,
    );
    const undecided = agents.filter((agent) => !rules.some((rule) => ruleCovers(rule, agent)));
    if (undecided.length > 0) setRule(policy, peer, "allow", [direction], { agents: undecided });
  }
}

/** Gives the key, the peer or the external agent that a rule's subject names to more agents. */
export function extendSubject(
  policy: Policy,
  subject: string,
  agents: readonly string[],
  directions: readonly Direction[],
): void {
  for (const entry of policy.peers) if (subject === entry.peer.spiffe_id) givePeer(entry, agents, directions);
  const grants = [
    ...policy.keys.filter(({ name }) => subject === `key:${name}`),
    ...policy.outside_agents.filter(({ name }) => subject === `destination:${name}`),
  ];
  for (const grant of grants) extend(grant, agents);
}

/** Gives a peer to some agents, and allows its calls in these directions. */
export function openPeer(
  policy: Policy,
  entry: PeerEntry,
  agents: readonly string[],
  directions: readonly Direction[],
): void {
  givePeer(entry, agents, directions);
  allowByDefault(policy, entry.peer.spiffe_id, directions, agents);
}

/** Takes one direction of a peer away from some agents, with their allow rule for it. */
export function closePeer(policy: Policy, entry: PeerEntry, agents: readonly string[], direction: Direction): void {
  setClosed(entry, direction, agents, true);
  policy.rules = policy.rules.flatMap((rule) =>
    rule.action === "allow" && rule.direction === direction && rule.peer === entry.peer.spiffe_id
      ? narrowed(policy, rule, agents)
      : [rule],
  );
}

/** Takes a peer away from some agents, with their allow rules for it. Returns whether any agent still has it. */
export function takeFromAgents(policy: Policy, entry: PeerEntry, agents: readonly string[]): boolean {
  const left = without(agentsOf(entry), agents);
  entry.agents = forAgents(left);
  for (const direction of BOTH_DIRECTIONS) {
    closePeer(policy, entry, agents, direction);
    setClosed(entry, direction, agents, false);
  }
  return left.length > 0;
}
