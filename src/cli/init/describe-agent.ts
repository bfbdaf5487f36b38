import { CARD_PATH } from "../../a2a/card.ts";
import { CardError, type ExternalCard, readExternalCard } from "../../a2a/external-card.ts";
import { cardSchema } from "../../config/card-schema.ts";
import { fetchDocument } from "../../egress/external-agents.ts";
import { HttpClient } from "../../http/client.ts";
import { messageOf } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { tell } from "../command.ts";
import type { Plan } from "./plan.ts";

/** An agent serves its card under its endpoint or at the root. */
async function fetchOwnCard(handler: string): Promise<ExternalCard> {
  const http = new HttpClient();
  const fetchAt = (url: string): Promise<JsonObject> => fetchDocument(http, url, {});
  const under = new URL(handler).href.replace(/\/?(\?.*)?$/, CARD_PATH);
  return readExternalCard(await fetchAt(under).catch(() => fetchAt(new URL(CARD_PATH, handler).href)));
}

/** The members of a card that our own settings accept. */
function asSettings({ agent: { name, description, version, skills } }: ExternalCard): JsonObject {
  const listed = skills?.slice(0, 32).map((skill) => ({
    id: skill.id,
    name: skill.name,
    description: skill.description || skill.name,
    tags: skill.tags.length > 0 ? skill.tags : ["a2a"],
    examples: skill.examples?.length ? skill.examples.slice(0, 16) : undefined,
  }));
  const members = Object.entries({ name, description, version, skills: listed }).filter(([, value]) => value);
  const accepted = members.filter(([key, value]) => cardSchema.safeParse({ [key]: value }).success);
  for (const [key] of members.filter((member) => !accepted.includes(member))) {
    tell(`The ${key} on the agent's card did not fit the limits of a2a.agent_card, so write that there yourself.`);
  }
  return Object.fromEntries(accepted);
}

/** The `agent_card` settings: from the agent's own card if it is running, and otherwise just its name. */
export async function describeAgent({ name, handler, hasOwnAgent, profile }: Plan): Promise<JsonObject> {
  if (!handler || !hasOwnAgent) return { name };
  try {
    return { name, ...asSettings(await fetchOwnCard(handler)) };
  } catch (error) {
    if (!(error instanceof CardError)) throw error;
    if (profile === "full")
      tell(`The agent's own card was not read (${messageOf(error)}), so describe the agent under a2a.agent_card.`);
    return { name };
  }
}
