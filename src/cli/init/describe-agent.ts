import { capabilitiesOf } from "../../a2a/capabilities.ts";
import { CARD_PATH } from "../../a2a/card.ts";
import { CardError, type ExternalCard, readExternalCard } from "../../a2a/external-card.ts";
import { fetchDocument } from "../../egress/external-agents.ts";
import { HttpClient } from "../../http/client.ts";
import { messageOf } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { tell } from "../command.ts";
import { cardSettings } from "./card-settings.ts";
import type { Plan } from "./plan.ts";

/** An agent serves its card under its endpoint or at the root. */
async function fetchOwnCard(handler: string): Promise<ExternalCard> {
  const http = new HttpClient();
  const fetchAt = (url: string): Promise<JsonObject> => fetchDocument(http, url, {});
  const under = new URL(handler).href.replace(/\/?(\?.*)?$/, CARD_PATH);
  return readExternalCard(await fetchAt(under).catch(() => fetchAt(new URL(CARD_PATH, handler).href)));
}

/** The `agent_card` settings: from the agent's own card if it is running, and otherwise just its name. */
export async function describeAgent({ name, handler, hasOwnAgent, profile }: Plan): Promise<JsonObject> {
  if (!handler || !hasOwnAgent) return { name };
  try {
    return { name, ...cardSettings(await fetchOwnCard(handler), capabilitiesOf(profile)) };
  } catch (error) {
    if (!(error instanceof CardError)) throw error;
    if (profile === "full")
      tell(`The agent's own card was not read (${messageOf(error)}), so describe the agent under a2a.agent_card.`);
    return { name };
  }
}
