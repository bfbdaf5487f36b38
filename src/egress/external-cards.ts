import { createLocalJWKSet, type FlattenedVerifyGetKey, type JSONWebKeySet } from "jose";
import { JWKS_PATH } from "../a2a/card.ts";
import { verifyCard } from "../a2a/card-signature.ts";
import { CardError, type ExternalCard, readExternalCard } from "../a2a/external-card.ts";
import { AGENTS_PATH } from "../http/agent-path.ts";
import { type ConnectOptions, type HttpClient, networkErrorName } from "../http/client.ts";
import { admitJson, isObject, type JsonObject, readBytes } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { ExternalDestination } from "../peers/destination.ts";

const DOCUMENT_LIMITS = { maxBytes: 1024 * 1024, maxDepth: 32, maxNodes: 50_000 };
const FETCH_TIMEOUT_MS = 10_000;

/** Fetches a public JSON object. Throws `CardError`, whose `cause` is the HTTP status or the network error if that was the trouble. */
export async function fetchDocument(
  http: HttpClient,
  url: string,
  connect: ConnectOptions,
  headers: Record<string, string> = {},
): Promise<JsonObject> {
  const lifetime = new Lifetime().endAfter(FETCH_TIMEOUT_MS, () => new CardError("it did not answer in time"));
  try {
    const response = await http.request(url, connect, { headers: { "a2a-version": "1.0", ...headers } }, lifetime);
    const { status } = response;
    const advice = status >= 300 && status < 400 ? "; name the final URL" : "";
    if (status !== 200) throw new CardError(`it answered HTTP ${status}${advice}`, { cause: status });
    // These bytes go to no other parser, so a byte order mark may be dropped.
    const text = new TextDecoder().decode(await readBytes(response, DOCUMENT_LIMITS.maxBytes));
    const { value } = admitJson(Buffer.from(text), DOCUMENT_LIMITS);
    if (!isObject(value)) throw new JsonFault("syntax");
    return value;
  } catch (error) {
    if (error instanceof CardError) throw error;
    if (error instanceof JsonFault) throw new CardError("it is not a JSON object of at most 1 MiB");
    throw new CardError(`it could not be fetched: ${networkErrorName(error)}`, { cause: error });
  } finally {
    lifetime.end(new CardError("done"));
  }
}

/** The folder of a URL, or the folder that holds its `.well-known`. */
function baseOf({ pathname }: URL): string {
  return pathname.replace(/(\.well-known\/.*|[^/]*)$/, "");
}

/** Agents may share an origin. Keys count only if they are the card's own or those of a site above it, not a neighbour's. */
function mayVouch(keys: URL, card: URL): boolean {
  const isWellKnown = keys.pathname.includes("/.well-known/");
  const isBelow = !isWellKnown && keys.pathname.startsWith(baseOf(card));
  // Above `/agents/NAME`, the well-known keys are those of the site's first agent, which is a neighbour too.
  const isFirstAgents = isWellKnown && `/${baseOf(card).slice(baseOf(keys).length)}`.includes(`${AGENTS_PATH}/`);
  return keys.origin === card.origin && (isBelow || (baseOf(card).startsWith(baseOf(keys)) && !isFirstAgents));
}

/** Checks a card's signature if it has or needs one. Only the members that were signed are then read. */
export async function checkedCard(
  http: HttpClient,
  { cardKey, cardUrl, connect }: ExternalDestination,
  served: JsonObject,
): Promise<ExternalCard> {
  const isUnsigned = served.signatures == null || (Array.isArray(served.signatures) && served.signatures.length === 0);
  if (isUnsigned && !cardKey) return readExternalCard(served);
  const keySets = new Map<string, Promise<JsonObject>>();
  const keyFor: FlattenedVerifyGetKey = async (header, jws) => {
    if (cardKey) return cardKey;
    const jku = new URL(header?.jku ?? JWKS_PATH, cardUrl);
    if (!mayVouch(jku, new URL(cardUrl))) throw new CardError("its keys are another site's");
    if (!keySets.has(jku.href)) keySets.set(jku.href, fetchDocument(http, jku.href, connect));
    return createLocalJWKSet((await keySets.get(jku.href)) as unknown as JSONWebKeySet)(header, jws);
  };
  const signed = await verifyCard(served, keyFor);
  if (signed) return readExternalCard(signed);
  throw new CardError(`its signature does not verify against ${cardKey ? "card_key_file" : "keys on its own origin"}`);
}
