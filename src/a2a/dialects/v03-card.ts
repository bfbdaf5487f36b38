/**
 * What a client of A2A 0.3 needs on an Agent Card. These members are added after the card is signed, because a 1.0
 * client drops the members that it does not know before it verifies the signature.
 */
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { OLDER_CARD_PATH } from "../card.ts";

/** The version that a card's reader speaks. Python's 1.0 clients name none, and neither do most 0.3 clients. */
export type CardReader = "1.0" | "0.3" | "unknown";

export function cardReaderOf({ headers, url }: Request): CardReader {
  const version = headers.get("a2a-version") ?? "";
  if (version.startsWith("1.")) return "1.0";
  return version.startsWith("0.") || new URL(url).pathname.endsWith(OLDER_CARD_PATH) ? "0.3" : "unknown";
}

const SCHEME_TYPES: Record<string, string> = {
  apiKeySecurityScheme: "apiKey",
  httpAuthSecurityScheme: "http",
  openIdConnectSecurityScheme: "openIdConnect",
};

function objectsIn(list: unknown): JsonObject[] {
  return Array.isArray(list) ? list.filter(isObject) : [];
}

function mapMembers(object: unknown, change: (member: JsonObject) => unknown): JsonObject {
  return Object.fromEntries(Object.entries(object ?? {}).map(([name, member]) => [name, change(member)]));
}

/** A scheme in both forms at once: wrapped as in 1.0, and flat with a `type` as in 0.3. */
function withFlatScheme(wrapped: JsonObject): JsonObject {
  const [kind = "", scheme] = Object.entries(wrapped)[0] ?? [];
  const { location, ...rest } = scheme as JsonObject;
  return { ...wrapped, type: SCHEME_TYPES[kind], in: location, ...rest };
}

/** One of our own cards, as `reader` can read it. A card without a 0.3 interface stays as it is. */
export function cardFor(reader: CardReader, card: JsonObject): JsonObject {
  const older = objectsIn(card.supportedInterfaces).find(({ protocolVersion }) => protocolVersion === "0.3");
  if (!older || reader === "1.0") return card;
  const merged = { ...card, protocolVersion: "0.3.0", url: older.url, preferredTransport: "JSONRPC" };
  // A strict 1.0 reader allows unknown members on the card itself, but not inside a scheme.
  if (reader === "unknown") return merged;
  return {
    ...merged,
    securitySchemes: mapMembers(card.securitySchemes, withFlatScheme),
    security: objectsIn(card.securityRequirements).map(({ schemes }) =>
      mapMembers(schemes, (scopes) => scopes.list ?? scopes),
    ),
  };
}
