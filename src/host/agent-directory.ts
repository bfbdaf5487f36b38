import { A2A_PATH, CARD_PATH } from "../a2a/card.ts";
import { jsonResponse } from "../http/responses.ts";
import { nextLoopIteration } from "../lib/event-loop.ts";
import type { Reach } from "./reach.ts";
import type { AgentRegistry } from "./registry.ts";

interface ListedAgent {
  name: string;
  description: string | undefined;
  url: string;
  card_url: string;
}

/** `GET /agents`: the discoverable agents and, with a credential, also those that the caller may reach. */
export async function listAgents(agents: AgentRegistry, reach: Reach, request: Request): Promise<Response> {
  const hasCredential = request.headers.has("authorization") || request.headers.has("x-api-key");
  const principal = hasCredential ? await reach.identify(request) : undefined;
  const listed: ListedAgent[] = [];
  for (const entry of agents.list()) {
    // Just after a start, this reads the agent's files, so other calls get their turn first.
    if (!entry.loadedConfig && !entry.problem) await nextLoopIteration();
    const a2a = entry.config?.a2a;
    const isAdmitted = principal !== undefined && reach.admits(entry, principal);
    if (!a2a || !(isAdmitted || reach.isDiscoverable(entry))) continue;
    listed.push({
      name: entry.name,
      description: isAdmitted || a2a.card_access === "public" ? a2a.agent_card.description : undefined,
      url: a2a.public_base_url + A2A_PATH,
      card_url: a2a.public_base_url + CARD_PATH,
    });
  }
  return jsonResponse(JSON.stringify({ agents: listed }), 200, { "cache-control": "no-store" });
}
