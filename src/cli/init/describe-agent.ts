import { capabilitiesOf } from "../../a2a/capabilities.ts";
import { CARD_PATH, OLDER_CARD_PATH } from "../../a2a/card.ts";
import { CardError, type ExternalCard, readExternalCard } from "../../a2a/external-card.ts";
import type { Protocol } from "../../a2a/protocol.ts";
import { fetchDocument } from "../../egress/external-cards.ts";
import { HttpClient } from "../../http/client.ts";
import { messageOf } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { tell } from "../command.ts";
import { cardSettings } from "./card-settings.ts";
import type { Plan } from "./plan.ts";

/** What `init` learns of the agent: the `agent_card` settings, and the protocol that its handler speaks. */
export interface DescribedAgent {
  card: JsonObject;
  protocol?: Protocol;
}

/** An agent serves its card under its endpoint or at the root. Mastra serves `BASE/a2a/ID`'s in `BASE/.well-known/ID/`. */
function cardUrlsOf(handler: string): string[] {
  const { origin, pathname } = new URL(handler);
  const [, base, id] = /^(.*)\/a2a\/([^/]+)$/.exec(pathname) ?? [];
  const paths = [pathname.replace(/\/?$/, CARD_PATH), CARD_PATH, OLDER_CARD_PATH];
  if (id) paths.push(`${base}/.well-known/${id}/agent-card.json`);
  return [...new Set(paths)].map((path) => origin + path);
}

async function fetchOwnCard(handler: string): Promise<ExternalCard> {
  const http = new HttpClient();
  let failure: unknown;
  for (const url of cardUrlsOf(handler)) {
    try {
      return readExternalCard(await fetchDocument(http, url, {}));
    } catch (error) {
      // A card that was found and could not be used explains more than a path that has none.
      if (!failure || (error instanceof CardError && typeof error.cause !== "number")) failure = error;
    }
  }
  throw failure;
}

/** The best interface at the handler's path. The card may name another host, so only paths are compared. */
function protocolAt(handler: string, { interfaces }: ExternalCard): Protocol | undefined {
  const pathOf = (url: string): string | undefined => URL.parse(url, handler)?.pathname.replace(/\/$/, "");
  const listed = interfaces.find(({ url }) => pathOf(url) === pathOf(handler));
  return (listed ?? interfaces.find(({ protocol }) => protocol !== "1.0-rest") ?? interfaces[0])?.protocol;
}

/** From the agent's own card if the agent is running. Otherwise only its name is known. */
export async function describeAgent({
  name,
  handler,
  hasOwnAgent,
  profile,
}: Pick<Plan, "name" | "handler" | "hasOwnAgent" | "profile">): Promise<DescribedAgent> {
  if (!handler || !hasOwnAgent) return { card: { name } };
  try {
    const own = await fetchOwnCard(handler);
    return { card: { name, ...cardSettings(own, capabilitiesOf(profile)) }, protocol: protocolAt(handler, own) };
  } catch (error) {
    if (!(error instanceof CardError)) throw error;
    if (profile === "full")
      tell(
        `The agent's own card was not read (${messageOf(error)}), so describe the agent under a2a.agent_card, and check a2a.agent_protocol.`,
      );
    return { card: { name } };
  }
}
