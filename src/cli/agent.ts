import { existsSync, renameSync } from "node:fs";
import { join } from "node:path";
import { PolicyIndex } from "../authz/policy-index.ts";
import { AGENT_FILE, agentFolder } from "../config/agent-config.ts";
import { loopbackUrlOf } from "../config/derive.ts";
import { OperatorError } from "../lib/errors.ts";
import { invitationStatus } from "../peers/names.ts";
import { isFor } from "../store/policy-agents.ts";
import { changePolicy } from "../store/policy-store.ts";
import { eachAgent, findAgent } from "./agent-options.ts";
import { type Command, table, tell } from "./command.ts";
import { openSite, policyHomeOf } from "./context.ts";

export const agentList: Command = {
  async run(input) {
    const site = await openSite(input.configPath, { offline: true });
    const index = PolicyIndex.of(site.policy);
    const agents = eachAgent(site).map(({ id, name, config, problem }) => ({
      name,
      status: problem ? "unavailable" : index.isSuspended(id) ? "suspended" : "served",
      profile: config?.a2a?.profile,
      spiffe_id: config?.agent.spiffe_id,
      url: config?.a2a?.public_base_url,
      loopback_url: config && loopbackUrlOf(config),
      handler_url: config?.a2a?.local_handler_url,
      problem,
    }));
    const rows = agents.map(({ name, status, profile, url }) => [name, status, profile ?? "-", url ?? "-"]);
    const removed = site.policy.agents.filter((agent) => agent.removed_at).map(({ name }) => name);
    input.result({ agents, removed }, table(["NAME", "STATUS", "PROFILE", "URL"], rows));
    if (agents.some(({ problem }) => problem)) tell("See `aac-sidecar check` for why an agent is unavailable.");
  },
};

export const agentRemove: Command = {
  arguments: ["NAME"],
  async run(input) {
    const home = policyHomeOf(input);
    const { self } = home;
    const name = input.arg(0);
    const spoiled = await changePolicy(home, (policy) => {
      const id = findAgent(name, policy, self);
      const agent = policy.agents.find((one) => one.name === id);
      if (!agent)
        throw new OperatorError(
          `${name} is the site's first agent. To stop its calls, run \`aac-sidecar suspend --as ${name}\`.`,
        );
      agent.removed_at = new Date().toISOString();
      // An invitation is accepted for all of its agents or for none.
      const pending = policy.invitations.filter(
        (one) => isFor(one, id) && invitationStatus(one, Date.now()) === "pending",
      );
      for (const invitation of pending) invitation.revoked_at = agent.removed_at;
      return pending.map((invitation) => invitation.id);
    });
    // Commands that read no policy, such as `renew`, go by this file.
    const folder = agentFolder(input.configPath, name);
    const file = join(folder, AGENT_FILE);
    if (existsSync(file)) renameSync(file, `${file}.removed`);
    input.result({ removed: name, revoked_invitations: spoiled }, `Removed ${name}.`);
    if (spoiled.length > 0)
      tell(
        `These invitations included it, and are now revoked: ${spoiled.join(", ")}. Make new ones for the other agents.`,
      );
    tell(`Its files stay in ${folder}, and its tasks and records in the site's state.`);
  },
};
