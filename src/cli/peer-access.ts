// Tells the operator which calls a new peer takes part in. Rules and settings count too, so it asks the authorizer.
import type { Verdict } from "../authz/decide.ts";
import { AgentDestinations } from "../config/destinations.ts";
import { BOTH_DIRECTIONS, openedBy } from "../peers/directions.ts";
import { peersTrust } from "../peers/peers.ts";
import { addedAgents } from "../store/policy-agents.ts";
import { type Direction, PEER_DIRECTIONS, type PeerDirection } from "../store/policy-schema.ts";
import { agentNames, asHint, readAgent } from "./agent-options.ts";
import { type Input, type Option, shellWord, tell } from "./command.ts";
import { authorizerOf, type Site } from "./context.ts";

export function directionOption(byDefault: string): Record<string, Option> {
  return {
    direction: {
      value: "WAY",
      help: `outbound (we call it), inbound (it calls us), both or none (default: ${byDefault})`,
    },
  };
}

export function peerDirectionIn(input: Input): PeerDirection | undefined {
  return input.choice("direction", PEER_DIRECTIONS);
}

/** The verdict on calls in one direction between one peer and one of our agents. */
export interface Access extends Verdict {
  peer: string;
  agent: string;
  direction: Direction;
}

/** `site` has the policy as it is after the change. An agent whose settings cannot be read is left out. */
export function accessOfPeers(site: Site, names: readonly string[], agents: readonly string[]): Access[] {
  site.trust.setPeers(peersTrust(site.policy.peers));
  return agents.flatMap((agent) => {
    const { config } = readAgent(site.config, agent);
    if (!config) return [];
    const authorizer = authorizerOf({ ...site, config });
    const destinations = new AgentDestinations(config, site.policy, () => undefined);
    return names.flatMap((peer) => {
      const destination = destinations.get(peer);
      if (!destination) return [];
      const verdicts = authorizer.verdictsOn(destination);
      return BOTH_DIRECTIONS.flatMap((direction) => {
        const verdict = verdicts[direction];
        return verdict ? [{ ...verdict, peer, agent, direction }] : [];
      });
    });
  });
}

/** For `--json`: the directions in which a peer is allowed with every agent that it was added for. */
export function allowedDirections(access: readonly Access[], name: string): Direction[] {
  return BOTH_DIRECTIONS.filter((direction) => {
    const verdicts = access.filter((one) => one.peer === name && one.direction === direction);
    return verdicts.length > 0 && verdicts.every(({ allowed }) => allowed);
  });
}

/** Says which calls are allowed, and warns where that is not what was `asked` for. An update may ask for nothing. */
export function tellAccess(site: Site, access: readonly Access[], asked: PeerDirection | undefined): void {
  const groups = Map.groupBy(access, ({ direction, reason }) => `${direction} ${reason}`);
  for (const group of groups.values()) {
    const [{ direction, allowed, reason, agent }] = group as [Access];
    const peers = [...new Set(group.map(({ peer }) => peer))];
    const ours = agentNames([...new Set(group.map((one) => one.agent))], site.config.agent.spiffe_id).join(",");
    const hasSeveral = addedAgents(site.policy).length > 0;
    const [us, them] = [hasSeveral ? ours : "us", peers.join(", ")];
    const calls = `${direction} calls, from ${direction === "inbound" ? `${them} to ${us}` : `${us} to ${them}`}`;
    const rule = `${peers.length === 1 ? them : "NAME"} --agent --direction ${direction}${hasSeveral ? ` --for ${ours}` : ""}`;
    const isWanted = asked === undefined ? allowed : openedBy(asked).includes(direction);
    if (allowed && isWanted) tell(`Allowed: ${calls}.`);
    else if (allowed)
      tell(
        `warning: ${calls}, are allowed all the same (${reason}). To stop them, run \`aac-sidecar peer block ${rule}\`.`,
      );
    else if (isWanted)
      tell(`warning: ${calls}, are still refused (${reason}). See \`aac-sidecar peer list${asHint([agent])}\`.`);
    else tell(`Not allowed: ${calls}. To allow them, run \`aac-sidecar peer allow ${rule.replace(" --agent", "")}\`.`);
  }
  if (asked === "none") tell("Chains that its organization starts are accepted from the peers that may call us.");
}

/** An operator who overlooked the number would send to the earlier holder of the name. */
export function warnIfRenamed(own: string, given: string | undefined): void {
  if (given !== own) tell(`warning: the name ${own} already stands for another agent, so this one is called ${given}.`);
}

/** Suggests a first message, if we may call one of the new peers. */
export function suggestSending(access: readonly Access[], configPath: string): void {
  const open = access.find(({ direction, allowed }) => direction === "outbound" && allowed);
  if (open) tell(`Try it: aac-sidecar send ${open.peer} hello${asHint([open.agent])} -config ${shellWord(configPath)}`);
}
