import { createLocalJWKSet, type FlattenedVerifyGetKey, type JSONWebKeySet } from "jose";
import { JWKS_PATH } from "../a2a/card.ts";
import { verifyCard } from "../a2a/card-signature.ts";
import { CardError, type ExternalCard, readExternalCard } from "../a2a/external-card.ts";
import type { Protocol } from "../a2a/protocol.ts";
import { type ConnectOptions, type HttpClient, networkErrorName } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { admitJson, isObject, type JsonObject, readBytes } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { ExternalDestination } from "../peers/destination.ts";

const DOCUMENT_LIMITS = { maxBytes: 1024 * 1024, maxDepth: 32, maxNodes: 50_000 };
const FETCH_TIMEOUT_MS = 10_000;
const CARD_LIFETIME_MS = 300_000;
const FAILURE_LIFETIME_MS = 1000;

/** How to call an outside agent, from a card that passed every check. */
export interface ExternalAgent {
  card: ExternalCard;
  url: string;
  protocol: Protocol;
  tenant: string | undefined;
  credentials: Record<string, string>;
}

/** Fetches a public JSON object. Throws `CardError`, whose `cause` is the HTTP status if that was the trouble. */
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
    throw new CardError(`it could not be fetched: ${networkErrorName(error)}`);
  } finally {
    lifetime.end(new CardError("done"));
  }
}

async function checkSignature(http: HttpClient, destination: ExternalDestination, card: JsonObject): Promise<void> {
  const { cardKey, cardUrl, connect } = destination;
  const isUnsigned = card.signatures == null || (Array.isArray(card.signatures) && card.signatures.length === 0);
  if (isUnsigned && !cardKey) return;
  const { origin } = new URL(cardUrl);
  const keySets = new Map<string, Promise<JsonObject>>();
  const keyFor: FlattenedVerifyGetKey = async (header, jws) => {
    if (cardKey) return cardKey;
    const jku = new URL(header?.jku ?? JWKS_PATH, origin);
    if (jku.origin !== origin) throw new CardError("its keys are on another origin");
    if (!keySets.has(jku.href)) keySets.set(jku.href, fetchDocument(http, jku.href, connect));
    return createLocalJWKSet((await keySets.get(jku.href)) as unknown as JSONWebKeySet)(header, jws);
  };
  if (!(await verifyCard(card, keyFor).catch(() => false))) {
    throw new CardError(
      `its signature does not verify against ${cardKey ? "card_key_file" : "keys on its own origin"}`,
    );
  }
}

/** Some platforms keep their cards behind the same key as their calls, which goes to this same origin in any case. */
async function fetchCard(http: HttpClient, { cardUrl, connect, apiKey }: ExternalDestination): Promise<JsonObject> {
  try {
    return await fetchDocument(http, cardUrl, connect);
  } catch (error) {
    if (!apiKey || !(error instanceof CardError) || error.cause !== 401) throw error;
    return fetchDocument(http, cardUrl, connect, { authorization: `Bearer ${apiKey}` });
  }
}

/** Reads and checks an outside agent's card. Throws `CardError`. */
export async function discover(http: HttpClient, destination: ExternalDestination): Promise<ExternalAgent> {
  const { cardUrl, apiKey } = destination;
  const document = await fetchCard(http, destination);
  await checkSignature(http, destination, document);
  const card = readExternalCard(document);
  const { origin } = new URL(cardUrl);
  const chosen = card.interfaces.find(({ url }) => URL.parse(url)?.href.startsWith(`${origin}/`));
  if (!chosen) throw new CardError("none of its interfaces is on the card's own origin");
  if (card.needsCredential && !card.keyHeader)
    throw new CardError("it offers neither a Bearer nor a header API key scheme");
  if (card.needsCredential && !apiKey) throw new CardError("it needs an API key; give the destination an api_key_file");
  const credentials = card.keyHeader && apiKey ? { [card.keyHeader.name]: card.keyHeader.prefix + apiKey } : {};
  return { card, url: new URL(chosen.url).href, protocol: chosen.protocol, tenant: chosen.tenant, credentials };
}

/** Remembers each outside agent's card for a few minutes. */
export class ExternalAgents {
  readonly #found = new WeakMap<ExternalDestination, { agent: Promise<ExternalAgent>; until: number }>();

  constructor(
    private readonly http: HttpClient,
    private readonly clock: Clock,
  ) {}

  find(destination: ExternalDestination): Promise<ExternalAgent> {
    const known = this.#found.get(destination);
    if (known && this.clock.elapsed() < known.until) return known.agent;
    const entry = { agent: discover(this.http, destination), until: this.clock.elapsed() + CARD_LIFETIME_MS };
    entry.agent.catch(() => {
      entry.until = this.clock.elapsed() + FAILURE_LIFETIME_MS;
    });
    this.#found.set(destination, entry);
    return entry.agent;
  }
}
