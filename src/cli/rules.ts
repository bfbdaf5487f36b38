import { Gate } from "../access/gate.ts";
import { setRule, subjectsOf } from "../access/peers.ts";
import { type Policy, updatePolicy } from "../access/policy.ts";
import { directionsOf, isSubject, SUBJECT_RULE } from "../access/rules.ts";
import { accessOf } from "../config/derive.ts";
import type { PolicyHome } from "../config/load.ts";
import { OperatorError } from "../errors.ts";
import { isSpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import { type Command, type Input, tell } from "./command.ts";
import { openSite, policyHomeOf } from "./context.ts";

const OPTIONS = {
  direction: { value: "WAY", help: "inbound, outbound or both (the default)" },
  agent: { help: "This agent alone, not its trust domain and tenant" },
};

/** What a name or subject covers: the agent first, then, unless it is one of our own, its whole organization. */
function resolve(
  given: string,
  policy: Policy,
  { self, tenantId }: PolicyHome,
): [agent: string, ...organization: string[]] {
  const peer = policy.peers.find((one) => one.name === given || one.peer.spiffe_id === given)?.peer;
  const id = peer?.spiffe_id ?? given;
  if (isSpiffeId(id)) {
    if (trustDomainOf(id) === trustDomainOf(self) || peer?.tenant_id === tenantId) return [id];
    return peer ? subjectsOf(peer) : [id, `spiffe://${trustDomainOf(id)}/*`];
  }
  if (policy.outside_agents.some((one) => one.name === given)) return [`destination:${given}`];
  if (isSubject(given)) return [given];
  throw new OperatorError(`There is no such peer. Give a name from \`aac-sidecar peer list\`, or ${SUBJECT_RULE}.`);
}

/** A destination in the configuration file stands for its audience. Blocking must work even if that file is broken. */
async function targetOf(input: Input): Promise<string> {
  const given = input.arg(0);
  const site = await openSite(input.configPath, { offline: true }).catch(() => undefined);
  if (!site || !Object.hasOwn(site.config.destinations, given)) return given;
  return site.config.destinations[given]?.audience_pattern ?? `destination:${given}`;
}

function directionsIn(input: Input) {
  return directionsOf(input.choice("direction", ["inbound", "outbound", "both"]) ?? "both");
}

export const peerBlock: Command = {
  arguments: ["PEER"],
  options: OPTIONS,
  async run(input) {
    const [home, directions, target] = [policyHomeOf(input), directionsIn(input), await targetOf(input)];
    const subjects = await updatePolicy(home.stateDir, (policy) => {
      const covered = resolve(target, policy, home).slice(0, input.has("agent") ? 1 : undefined);
      for (const subject of covered) setRule(policy, subject, "block", directions);
      return covered;
    });
    input.result(
      { blocked: subjects, directions },
      `Blocked ${directions.join(" and ")} calls: ${subjects.join(", ")}`,
    );
  },
};

export const peerAllow: Command = {
  arguments: ["PEER"],
  options: { ...OPTIONS, agent: { help: "Leave any block on its trust domain and tenant in place" } },
  async run(input) {
    const [home, directions, target] = [policyHomeOf(input), directionsIn(input), await targetOf(input)];
    const subject = await updatePolicy(home.stateDir, (policy) => {
      const [agent, ...organization] = resolve(target, policy, home);
      const lifted = input.has("agent") ? [] : organization;
      policy.rules = policy.rules.filter(
        (rule) => !(rule.action === "block" && lifted.includes(rule.peer) && directions.includes(rule.direction)),
      );
      setRule(policy, agent, "allow", directions);
      return agent;
    });
    input.result({ allowed: subject, directions }, `Allowed ${directions.join(" and ")} calls: ${subject}`);

    const { config, policy, trust } = await openSite(input.configPath, { offline: true });
    const gate = new Gate(home.self, accessOf(config), policy, trust);
    const party = isSpiffeId(subject) ? gate.workloadParty(subject) : { name: subject, sameOrganization: false };
    for (const direction of directions) {
      const { allowed, reason } = gate.verdict(direction, party);
      if (!allowed) tell(`warning: ${direction} calls are still refused (${reason}). See \`aac-sidecar peer list\`.`);
    }
  },
};

export const suspend: Command = {
  options: { reason: { value: "TEXT", help: "Kept in the policy for whoever resumes" } },
  async run(input) {
    await updatePolicy(policyHomeOf(input).stateDir, (policy) => {
      policy.suspended ??= { at: new Date().toISOString(), reason: input.option("reason") };
    });
    input.result({ suspended: true }, "Suspended. Every call is refused until `aac-sidecar resume`.");
  },
};

export const resume: Command = {
  async run(input) {
    await updatePolicy(policyHomeOf(input).stateDir, (policy) => {
      policy.suspended = undefined;
    });
    input.result({ suspended: false }, "Resumed.");
  },
};
