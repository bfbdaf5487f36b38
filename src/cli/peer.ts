import type { Verdict } from "../authz/decide.ts";
import { agentNameOf } from "../config/agent-config.ts";
import { destinationsOf } from "../config/destinations.ts";
import { ownPeer } from "../config/own-peer.ts";
import { messageOf } from "../lib/errors.ts";
import { peerNamed } from "../peers/names.ts";
import { removePeer } from "../peers/peers.ts";
import { addedAgents, FIRST_AGENT, ruleCovers } from "../store/policy-agents.ts";
import { changePolicy } from "../store/policy-store.ts";
import { AS_OPTION, actingSite, asAgent, findAgents, peerFileOf } from "./agent-options.ts";
import { type Command, print, table, tell } from "./command.ts";
import { authorizerOf, openSite, policyHomeOf } from "./context.ts";
import { blockIfStillAdmitted, tellBlocked } from "./peer-removal.ts";
import { siteOf } from "./rules.ts";

export const peerExport: Command = {
  options: { as: { value: "NAMES", help: "The agents to describe, with commas between, or all (default: the first)" } },
  run: (input) => printPeerFile(input.configPath, input.option("as")),
};

/** `names` is the value of `--as`. */
export async function printPeerFile(configPath: string, names: string | undefined): Promise<void> {
  const site = await openSite(configPath);
  const ids = names === undefined ? [FIRST_AGENT] : findAgents(names, site.policy, site.config.agent.spiffe_id);
  print(JSON.stringify(peerFileOf(site, ids), null, 2));
  const peer = ownPeer(asAgent(site, ids[0] ?? FIRST_AGENT).config, site.trust, Date.now());
  if (!peer.tls_cas) {
    tell(
      `Peers will verify ${peer.url} against public CAs. If a private CA issued its certificate, set a2a.public_tls_ca_file and export again.`,
    );
  }
}

function describe(verdict: Verdict | undefined): string {
  return verdict ? `${verdict.allowed ? "allowed" : "refused"} (step ${verdict.step}: ${verdict.reason})` : "-";
}

export const peerList: Command = {
  options: AS_OPTION,
  async run(input) {
    const site = await actingSite(input);
    const { config, policy } = site;
    const authorizer = authorizerOf(site);
    const destinations = destinationsOf(config, policy, (error) => tell(`warning: ${messageOf(error)}`));
    const peers = [...destinations.values()].map((destination) => {
      const id = destination.kind === "aac" ? destination.terms.audience : undefined;
      const verdicts = authorizer.verdictsOn(destination);
      const url = destination.kind === "aac" ? destination.url : destination.cardUrl;
      return { name: destination.name, kind: destination.kind, spiffe_id: id, url, ...verdicts };
    });
    const rows = peers.map((peer) => [
      peer.name,
      describe(peer.inbound),
      describe(peer.outbound),
      peer.spiffe_id ?? peer.url,
    ]);
    const blocks = policy.rules
      .filter((rule) => rule.action === "block" && ruleCovers(rule, authorizer.agent))
      .map((rule) => [rule.peer, rule.direction]);
    const tables = [table(["NAME", "INBOUND", "OUTBOUND", "IDENTITY"], rows), table(["BLOCKED", "DIRECTION"], blocks)];
    const text = tables.filter(Boolean).join("\n\n");
    input.result({ peers, rules: policy.rules, suspended: policy.suspended ?? null }, text);
    if (addedAgents(policy).length > 0)
      tell(`These are the peers of ${agentNameOf(config)}. For another agent's, add --as NAME.`);
    else if (rows.length === 0)
      tell("There are no peers. Add one with `aac-sidecar peer add` or `aac-sidecar invite create`.");
  },
};

export const peerRemove: Command = {
  arguments: ["NAME"],
  async run(input) {
    const name = input.arg(0);
    const [home, site] = [policyHomeOf(input), await siteOf(input)];
    const blocked = await changePolicy(home, (policy) => {
      const peer = peerNamed(name, policy);
      removePeer(policy, name);
      return blockIfStillAdmitted(site, policy, peer);
    });
    input.result({ removed: name, blocked }, `Removed ${name}.`);
    tellBlocked(blocked);
  },
};
