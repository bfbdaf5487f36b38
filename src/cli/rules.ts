import { directionsOf } from "../authz/rules.ts";
import { providerOf, subjectsCovering } from "../identity/provider-names.ts";
import { isSpiffeId } from "../identity/spiffe.ts";
import { OperatorError } from "../lib/errors.ts";
import { extendSubject, narrowed, setRule } from "../peers/grants.ts";
import { misdirectedKind } from "../peers/peers.ts";
import { agentIds, ruleCovers } from "../store/policy-agents.ts";
import type { Direction } from "../store/policy-schema.ts";
import { changePolicy } from "../store/policy-store.ts";
import {
  agentNames,
  asHint,
  assertClassExists,
  FOR_OPTION,
  findAgent,
  findAgents,
  grantedAgents,
  readAgent,
} from "./agent-options.ts";
import { type Command, type Input, tell } from "./command.ts";
import { authorizerOf, openSite, policyHomeOf, type Site } from "./context.ts";
import { ruleSubjects } from "./rule-subjects.ts";

const OPTIONS = {
  direction: { value: "WAY", help: "inbound, outbound or both (the default)" },
  agent: { help: "Block only this agent, not its whole trust domain and tenant" },
};

const MISDIRECTED = {
  key: "A key only calls us, so this would stop nothing. Leave out --direction.",
  destination:
    "A destination: rule stops only our calls to it. Give the peer's name alone, or add --direction outbound.",
};

/** Rules must change even while the configuration is broken, so it is used only if it loads. */
export function siteOf(input: Input): Promise<Site | undefined> {
  return openSite(input.configPath, { offline: true }).catch(() => undefined);
}

function directionIn(input: Input): Direction | "both" {
  return input.choice("direction", ["inbound", "outbound", "both"]) ?? "both";
}

export const peerBlock: Command = {
  arguments: ["PEER"],
  options: {
    ...OPTIONS,
    for: { value: "NAMES", help: "Block it only for these agents (default: for all, now and later)" },
  },
  async run(input) {
    const [home, directions, site] = [policyHomeOf(input), directionsOf(directionIn(input)), await siteOf(input)];
    const misdirected = misdirectedKind(input.arg(0), directionIn(input));
    if (misdirected) throw new OperatorError(MISDIRECTED[misdirected]);
    const subjects = await changePolicy(home, (policy) => {
      const names = input.option("for") ?? "all";
      const agents = names === "all" ? undefined : findAgents(names, policy, home.self);
      const all = ruleSubjects(input.arg(0), agents ?? agentIds(policy), policy, home, site);
      const covered = all.slice(0, input.has("agent") ? 1 : undefined);
      for (const subject of covered) setRule(policy, subject, "block", directions, { agents });
      return covered;
    });
    input.result(
      { blocked: subjects, directions },
      `Blocked ${directions.join(" and ")} calls: ${subjects.join(", ")}`,
    );
    const [, domain, tenant] = subjects;
    if (domain && !tenant)
      tell("warning: its tenant is not known here. Block that too, with `aac-sidecar peer block tenant:ID`.");
  },
};

/** Refuses to allow callers of an unknown provider, or to give a class to a rule that cannot have one. */
function checkProviderRule(input: Input, site: Site | undefined): void {
  const [provider, className] = [providerOf(input.arg(0)), input.option("class")];
  if (className !== undefined && (!provider || directionIn(input) === "outbound"))
    throw new OperatorError("--class goes only with an inbound rule for idp:NAME/SUB or idp:NAME/*.");
  if (!provider || !site) return;
  if (!site.config.identity_providers.some(({ name }) => name === provider))
    throw new OperatorError("There is no such provider. Add it to identity_providers, and reload the sidecar.");
  assertClassExists(site.config, grantedAgents(input, site.policy, site.config.agent.spiffe_id), className);
}

export const peerAllow: Command = {
  arguments: ["PEER"],
  options: {
    ...OPTIONS,
    ...FOR_OPTION,
    class: { value: "NAME", help: "Limit the callers of an idp: rule by this class of action" },
    agent: { help: "Leave any block on its trust domain and tenant in place" },
  },
  async run(input) {
    const [home, directions, site] = [policyHomeOf(input), directionsOf(directionIn(input)), await siteOf(input)];
    checkProviderRule(input, site);
    const { subject, unblocked, policy, agents } = await changePolicy(home, (policy) => {
      const agents = grantedAgents(input, policy, home.self);
      const [subject, ...organization] = ruleSubjects(input.arg(0), agents, policy, home, site);
      const lifted = policy.rules.filter(
        (rule) =>
          !input.has("agent") &&
          rule.action === "block" &&
          organization.includes(rule.peer) &&
          directions.includes(rule.direction) &&
          agents.some((agent) => ruleCovers(rule, agent)),
      );
      policy.rules = policy.rules.flatMap((rule) => (lifted.includes(rule) ? narrowed(policy, rule, agents) : [rule]));
      setRule(policy, subject, "allow", directions, { className: input.option("class"), agents });
      if (!misdirectedKind(subject, "outbound") || directions.includes("inbound"))
        extendSubject(policy, subject, agents, directions);
      return { subject, unblocked: [...new Set(lifted.map((rule) => rule.peer))], policy, agents };
    });
    const also = unblocked.length > 0 ? `\nNo longer blocked: ${unblocked.join(", ")}` : "";
    input.result(
      { allowed: subject, unblocked, directions },
      `Allowed ${directions.join(" and ")} calls: ${subject}${also}`,
    );
    if (site) warnIfRefused({ ...site, policy }, subject, directions, agents);
  },
};

/** Warns if a suspension or a wider block still refuses a subject that was just allowed. */
function warnIfRefused(site: Site, subject: string, directions: Direction[], agents: readonly string[]): void {
  for (const id of agents) {
    const { config } = readAgent(site.config, id);
    if (config) warnForAgent({ ...site, config }, subject, directions);
  }
}

function warnForAgent(site: Site, subject: string, directions: Direction[]): void {
  const authorizer = authorizerOf(site);
  const party = isSpiffeId(subject)
    ? authorizer.workloadParty(subject)
    : { name: subject, aliases: subjectsCovering(subject), sameOrganization: false };
  for (const direction of directions) {
    const { allowed, reason } = authorizer.verdict(direction, party);
    if (!allowed)
      tell(
        `warning: ${direction} calls are still refused (${reason}). See \`aac-sidecar peer list${asHint([authorizer.agent])}\`.`,
      );
  }
}

const ONE_AGENT = { as: { value: "NAME", help: "Only this agent (default: the whole site)" } };

export const suspend: Command = {
  options: {
    ...ONE_AGENT,
    reason: { value: "TEXT", help: "A note that is kept in the policy until someone resumes" },
    "keep-tasks": { help: "Leave open tasks as they are, instead of canceling them" },
  },
  async run(input) {
    input.refuseTogether("keep-tasks", "as");
    const [home, name] = [policyHomeOf(input), input.option("as")];
    const { self } = home;
    await changePolicy(home, (policy) => {
      const suspension = { at: new Date().toISOString(), reason: input.option("reason") };
      const agent = name && findAgent(name, policy, self);
      if (!agent)
        policy.suspended = { ...(policy.suspended ?? suspension), keeps_tasks: input.has("keep-tasks") || undefined };
      else if (!policy.suspended_agents.some((one) => one.agent === agent))
        policy.suspended_agents.push({ agent, ...suspension });
    });
    const [calls, as] = name ? [`call of ${name}`, ` --as ${name}`] : ["call", ""];
    input.result(
      { suspended: true, agent: name },
      `Suspended. Every ${calls} is refused until \`aac-sidecar resume${as}\`.`,
    );
  },
};

export const resume: Command = {
  options: ONE_AGENT,
  async run(input) {
    const [home, name] = [policyHomeOf(input), input.option("as")];
    const { self } = home;
    const policy = await changePolicy(home, (policy) => {
      const agent = name && findAgent(name, policy, self);
      if (agent) policy.suspended_agents = policy.suspended_agents.filter((one) => one.agent !== agent);
      else policy.suspended = undefined;
      return policy;
    });
    input.result({ suspended: policy.suspended !== undefined, agent: name }, "Resumed.");
    const still = agentNames(
      policy.suspended_agents.map(({ agent }) => agent).filter((id) => agentIds(policy).includes(id)),
      self,
    );
    if (policy.suspended) tell("warning: the whole site is still suspended. Run `aac-sidecar resume`.");
    else if (still.length > 0) tell(`Still suspended, until \`aac-sidecar resume --as NAME\`: ${still.join(", ")}`);
  },
};
