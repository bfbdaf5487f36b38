import { agentMessage, type Json, resultFor } from "./messages.ts";
import { type AgentCall, connect, Site } from "./site.ts";

/** A buyer, a relay and a shop that can form a chain, with `init`'s defaults unless `change` edits them before the start. */
export async function threeCompanies(
  change: (sites: { buyer: Site; relay: Site; shop: Site }) => unknown = () => {},
  ...relayFlags: string[]
) {
  const [buyer, relay, shop] = await Promise.all([
    Site.init("buyer"),
    Site.init("relay", ...relayFlags),
    Site.init("shop"),
  ]);
  await Promise.all([connect(buyer, relay), connect(relay, shop)]);
  await shop.add(buyer);
  await change({ buyer, relay, shop });
  await Promise.all([buyer.start(), relay.start(), shop.start()]);
  return { buyer, relay, shop };
}

/** An agent's answer with a message, which reports `cost` if one is given. */
export function charging({ json }: AgentCall, cost?: unknown): Json {
  return resultFor(json, {
    message: agentMessage("ok", cost === undefined ? {} : { metadata: { "aac/spent": cost } }),
  });
}

export function limitOf(call: AgentCall | undefined): string | undefined {
  return call?.context.predicates.amount_max;
}
