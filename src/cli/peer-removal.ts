// Removing a peer takes away the trust and the rules that adding it gave. It may be trusted and admitted for another
// reason too, as an agent of our own trust domain is. It then needs a block, or it would go on calling.
import { trustDomainOf } from "../identity/spiffe.ts";
import { setRule } from "../peers/grants.ts";
import { peersTrust } from "../peers/peers.ts";
import { agentIds } from "../store/policy-agents.ts";
import type { Peer, Policy } from "../store/policy-schema.ts";
import { readAgent } from "./agent-options.ts";
import { tell } from "./command.ts";
import { authorizerOf, type Site } from "./context.ts";

/** Whether some agent of the site would take its calls. Settings that cannot be read are taken to admit it. */
function isAdmitted(site: Site, policy: Policy, { spiffe_id: id, tenant_id }: Peer): boolean {
  const [domain, { trust }] = [trustDomainOf(id), site];
  trust.setPeers(peersTrust(policy.peers));
  const isOurs = domain === trustDomainOf(site.config.agent.spiffe_id);
  if (
    !isOurs &&
    trust.authorities(domain).length === 0 &&
    !trust.configuredNames().has(domain) &&
    !trust.isUnreadable(domain)
  )
    return false;
  // A suspension will end, so it must not hide the answer.
  const resumed = { ...structuredClone(policy), suspended: undefined, suspended_agents: [] };
  return agentIds(policy).some((agent) => {
    const { config } = readAgent(site.config, agent);
    if (!config) return true;
    const authorizer = authorizerOf({ ...site, config, policy: resumed });
    return authorizer.verdict("inbound", { ...authorizer.workloadParty(id), aliases: [`tenant:${tenant_id}`] }).allowed;
  });
}

/**
 * Blocks the calls of a peer that was just taken out of `policy`, if it could still call. `site` is undefined if the
 * configuration cannot be read. Returns the SPIFFE ID that it blocked.
 */
export function blockIfStillAdmitted(
  site: Site | undefined,
  policy: Policy,
  peer: Peer | undefined,
): string | undefined {
  const id = peer?.spiffe_id;
  if (!peer || policy.peers.some((one) => one.peer.spiffe_id === id)) return undefined;
  if (site && !isAdmitted(site, policy, peer)) return undefined;
  const block = (): Policy["rules"][number] | undefined =>
    policy.rules.find((rule) => rule.peer === id && rule.action === "block" && rule.direction === "inbound");
  const earlier = block();
  setRule(policy, peer.spiffe_id, "block", ["inbound"]);
  if (!earlier || earlier.from_removal) Object.assign(block() ?? {}, { from_removal: true });
  return id;
}

export function tellBlocked(id: string | undefined): void {
  if (!id) return;
  tell(
    `Inbound calls from ${id} are now blocked, because its trust domain may still be trusted here. To lift that, add it again with --direction inbound, or run \`aac-sidecar peer allow ${id} --direction inbound\`.`,
  );
}
