import { createLocalJWKSet, errors, type JSONWebKeySet, type JWTVerifyGetKey } from "jose";
import type { ConnectOptions } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";

/** Keys are fetched again when they are this old, so that a key which the provider withdrew stops working. */
const FRESH_MS = 300_000;
/** While the provider cannot be reached, its last keys are used until they are this old. */
const USABLE_MS = 3_600_000;
/** How long to wait before a failed fetch is repeated, or an unknown `kid` causes another one. */
const PAUSE_MS = 10_000;

/** Fetches a public JSON object, or throws an error whose message says why it could not. */
export type FetchDocument = (url: string, connect: ConnectOptions) => Promise<JsonObject>;

/** OpenID Connect Discovery 1.0 §4. */
export function discoveryUrl(issuer: string): string {
  return `${issuer.replace(/\/$/, "")}/.well-known/openid-configuration`;
}

/** Finds an issuer's signing keys by OpenID Connect discovery. */
export async function discoverKeys(
  fetchDocument: FetchDocument,
  issuer: string,
  connect: ConnectOptions,
): Promise<JWTVerifyGetKey> {
  const metadata = await fetchDocument(discoveryUrl(issuer), connect);
  // OpenID Connect Discovery 1.0 §4.3.
  if (metadata.issuer !== issuer) throw new Error("its discovery document names another issuer");
  const url = typeof metadata.jwks_uri === "string" ? URL.parse(metadata.jwks_uri) : null;
  if (!url || (url.protocol !== "https:" && url.origin !== new URL(issuer).origin))
    throw new Error("its discovery document has no https jwks_uri");
  return createLocalJWKSet((await fetchDocument(url.href, connect)) as unknown as JSONWebKeySet);
}

/**
 * One provider's published keys. jose's own remote key set pauses only after a fetch that succeeds, so with it any
 * caller could make us repeat a failing fetch without limit.
 */
class RemoteKeySet {
  #known: { find: JWTVerifyGetKey; fetchedAt: number } | undefined;
  #fetching: Promise<void> | undefined;
  #failure: { cause: string; until: number } | undefined;
  #ignoreUnknownUntil = 0;

  constructor(
    private readonly discover: () => Promise<JWTVerifyGetKey>,
    private readonly clock: Clock,
  ) {}

  readonly find: JWTVerifyGetKey = async (header, token) => {
    const wasStale = this.#age() >= FRESH_MS;
    if (wasStale) await this.#refresh();
    try {
      return await this.#usable()(header, token);
    } catch (error) {
      if (wasStale || !(error instanceof errors.JWKSNoMatchingKey)) throw error;
    }
    if (this.clock.elapsed() >= this.#ignoreUnknownUntil) {
      this.#ignoreUnknownUntil = this.clock.elapsed() + PAUSE_MS;
      void this.#refresh();
    }
    await this.#fetching;
    return this.#usable()(header, token);
  };

  #age(): number {
    return this.#known ? this.clock.elapsed() - this.#known.fetchedAt : Number.POSITIVE_INFINITY;
  }

  #usable(): JWTVerifyGetKey {
    if (this.#known && this.#age() < USABLE_MS) return this.#known.find;
    throw new Refusal("ERR_IDENTITY_PROVIDER_UNAVAILABLE", null, {
      cause: this.#failure?.cause,
      retryAfterSeconds: PAUSE_MS / 1000,
    });
  }

  /** Calls that arrive during a fetch share it. It never rejects. */
  async #refresh(): Promise<void> {
    if (this.#failure && this.clock.elapsed() < this.#failure.until) return;
    this.#fetching ??= this.discover()
      .then(
        (find) => {
          this.#known = { find, fetchedAt: this.clock.elapsed() };
        },
        (error: unknown) => {
          this.#failure = { cause: messageOf(error), until: this.clock.elapsed() + PAUSE_MS };
        },
      )
      .finally(() => {
        this.#fetching = undefined;
      });
    await this.#fetching;
  }
}

/** The keys of identity providers. They outlast a reload, and all agents of the process share them. */
export class ProviderKeys {
  readonly #sets = new Map<string, RemoteKeySet>();

  constructor(
    private readonly fetchDocument: FetchDocument,
    private readonly clock: Clock,
  ) {}

  /** Nothing is fetched until the result is asked for a key. */
  of(issuer: string, connect: ConnectOptions): JWTVerifyGetKey {
    const id = JSON.stringify([issuer, connect.proxy, connect.ca]);
    const discover = (): Promise<JWTVerifyGetKey> =>
      discoverKeys(this.fetchDocument, issuer, connect).catch((error: unknown) => {
        throw new Error(`the keys of ${issuer} are not available: ${messageOf(error)}`);
      });
    const set = this.#sets.get(id) ?? new RemoteKeySet(discover, this.clock);
    this.#sets.set(id, set);
    return set.find;
  }
}
