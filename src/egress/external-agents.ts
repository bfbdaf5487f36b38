import { A2A_PATH, type AgentDescription, CARD_PATH } from "../a2a/card.ts";
import { BEARER_HEADER, type KeyHeader } from "../a2a/card-security.ts";
import { CardError, type CardInterface, type ExternalCard, readExternalCard } from "../a2a/external-card.ts";
import type { HttpClient } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import type { AacDestination, ExternalDestination } from "../peers/destination.ts";
import { checkedCard, fetchDocument } from "./external-cards.ts";
import { OAuthClient } from "./oauth-client.ts";

const CARD_LIFETIME_MS = 300_000;
const FAILURE_LIFETIME_MS = 1000;
const USUAL_KEY_HEADERS: readonly KeyHeader[] = [BEARER_HEADER, { name: "x-api-key", prefix: "" }];

/** A card whose signature was checked. `opener` is the header with which it was read, if it needed one. */
export interface ReadCard {
  card: ExternalCard;
  opener?: KeyHeader;
}

/** An external agent whose card passed every check, and the interface that we call. */
export interface Discovered extends CardInterface {
  card: ExternalCard;
  /** Where our key or token goes, if we have one. */
  keyHeader: KeyHeader | undefined;
}

/** How to call an external agent now. */
export interface ExternalAgent extends Discovered {
  credentials: Record<string, string>;
}

function isDenied(error: unknown): boolean {
  return error instanceof CardError && (error.cause === 401 || error.cause === 403);
}

/** The operator's `interfaceUrl` stands in for the card's. Otherwise a card cannot send us, or our key, to another origin. */
function chooseInterface({ interfaces }: ExternalCard, { cardUrl, interfaceUrl }: ExternalDestination): CardInterface {
  const { origin } = new URL(cardUrl);
  const isAt = (path: string) => (one: CardInterface) => URL.parse(one.url)?.pathname === path;
  if (interfaceUrl) {
    const replaced = interfaces.find(isAt(new URL(interfaceUrl).pathname)) ?? (interfaces[0] as CardInterface);
    return { ...replaced, url: interfaceUrl };
  }
  const chosen = interfaces.find(({ url }) => URL.parse(url)?.href.startsWith(`${origin}/`));
  if (chosen) return { ...chosen, url: new URL(chosen.url).href };
  const named = URL.parse(interfaces[0]?.url ?? "")?.origin.slice(0, 200) ?? "no valid URL";
  throw new CardError(
    `it names ${named}, which is not the card's own origin, ${origin}; give the agent's address with --url (interface_url in a configuration)`,
  );
}

function chooseKeyHeader({ card, opener }: ReadCard, destination: ExternalDestination): KeyHeader | undefined {
  const { apiKey, apiKeyHeader, oauth } = destination;
  if (oauth) return BEARER_HEADER;
  // Generated cards often declare no scheme, although their server needs a key.
  const header = apiKeyHeader ?? card.keyHeader ?? opener ?? (card.declaresSchemes ? undefined : BEARER_HEADER);
  if (!apiKey && !card.needsCredential) return undefined;
  if (!header) {
    throw new CardError(
      "it offers neither a Bearer nor a header API key scheme, so no key can be sent; if it takes one in a header, name that with --api-key-header (api_key_header in a configuration)",
    );
  }
  if (apiKey) return header;
  throw new CardError(
    card.clientCredentials
      ? "it needs an OAuth client; give --client-id and --client-secret-file (oauth in a configuration)"
      : "it needs an API key; give the destination an api_key_file",
  );
}

function discovered(destination: ExternalDestination, read: ReadCard): Discovered {
  const { card } = read;
  return { ...chooseInterface(card, destination), card, keyHeader: chooseKeyHeader(read, destination) };
}

/** Finds out how to call external agents. It remembers each card for a few minutes, and each token while it lasts. */
export class ExternalAgents {
  readonly #cards = new WeakMap<object, { value: Promise<unknown>; until: number }>();
  readonly #oauthClients = new WeakMap<ExternalDestination, OAuthClient>();

  constructor(
    private readonly http: HttpClient,
    private readonly clock: Clock,
  ) {}

  /** Reads and checks the agent's card. Rejects with `CardError`. */
  discover(destination: ExternalDestination): Promise<Discovered> {
    return this.#remember(destination, async () => discovered(destination, await this.readCard(destination)));
  }

  /** As `discover`, and with the credentials for a call. `read` is the card, if it has just been read. */
  async find(destination: ExternalDestination, read?: ReadCard): Promise<ExternalAgent> {
    const agent = read ? discovered(destination, read) : await this.discover(destination);
    return { ...agent, credentials: await this.#credentials(destination, agent.keyHeader) };
  }

  /** Call this when the agent answers `credentials` with 401. Returns whether the next call will have others. */
  forgetCredentials(destination: ExternalDestination, credentials: Record<string, string>): boolean {
    const client = this.#oauthClients.get(destination);
    client?.forget(credentials[BEARER_HEADER.name]?.slice(BEARER_HEADER.prefix.length) ?? "");
    return client !== undefined;
  }

  /** Some platforms keep their cards behind the same key or token as their calls. */
  async readCard(destination: ExternalDestination): Promise<ReadCard> {
    const { cardUrl, connect, apiKey, apiKeyHeader, oauth } = destination;
    const known = oauth ? BEARER_HEADER : apiKeyHeader;
    const untried = known ? [known] : apiKey ? [...USUAL_KEY_HEADERS] : [];
    for (let opener: KeyHeader | undefined; ; opener = untried.shift()) {
      const credentials = await this.#credentials(destination, opener);
      const served = await fetchDocument(this.http, cardUrl, connect, credentials).catch((error: unknown) => {
        if (opener && isDenied(error)) this.forgetCredentials(destination, credentials);
        if (!isDenied(error) || untried.length === 0) throw error;
      });
      if (served) return { card: await checkedCard(this.http, destination, served), opener };
    }
  }

  /** What another sidecar's card says and its peer file does not: the agent's media types and extensions. */
  describePeer(destination: AacDestination): Promise<AgentDescription> {
    return this.#remember(destination, async () => {
      const cardUrl = destination.url.slice(0, -A2A_PATH.length) + CARD_PATH;
      const { agent } = readExternalCard(await fetchDocument(this.http, cardUrl, destination.connect));
      const { defaultInputModes, defaultOutputModes, extensions } = agent;
      return { defaultInputModes, defaultOutputModes, extensions };
    });
  }

  async #credentials(destination: ExternalDestination, header: KeyHeader | undefined): Promise<Record<string, string>> {
    const { apiKey, oauth, connect } = destination;
    if (!header) return {};
    if (oauth && !this.#oauthClients.has(destination))
      this.#oauthClients.set(destination, new OAuthClient(oauth, connect, this.http, this.clock));
    return { [header.name]: header.prefix + ((await this.#oauthClients.get(destination)?.token()) ?? apiKey) };
  }

  #remember<T>(destination: object, read: () => Promise<T>): Promise<T> {
    const known = this.#cards.get(destination);
    if (known && this.clock.elapsed() < known.until) return known.value as Promise<T>;
    const entry = { value: read(), until: this.clock.elapsed() + CARD_LIFETIME_MS };
    entry.value.catch(() => {
      entry.until = this.clock.elapsed() + FAILURE_LIFETIME_MS;
    });
    this.#cards.set(destination, entry);
    return entry.value;
  }
}
