import * as z from "zod";
import { CardError } from "../a2a/external-card.ts";
import { type ConnectOptions, type HttpClient, networkErrorName } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { isObject, readBytes } from "../lib/json/admit.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { OAuthClientSettings } from "../peers/destination.ts";

const TIMEOUT_MS = 10_000;
const MAX_RESPONSE_BYTES = 65_536;
const FAILURE_LIFETIME_MS = 1000;
/** A token is replaced this long before it expires, or after half its life if that is later. */
const MARGIN_MS = 60_000;
const DEFAULT_LIFETIME_SECONDS = 300;

/** RFC 6749 §5.1. Some servers write `expires_in` as text, or leave `token_type` out. */
const tokenResponse = z.object({
  access_token: z.string().regex(/^[!-~]+$/),
  token_type: z
    .string()
    .regex(/^bearer$/i)
    .nullish(),
  expires_in: z.coerce.number().positive().catch(DEFAULT_LIFETIME_SECONDS),
});

/** The codes of RFC 6749 §5.2. The server's other words are not repeated, as they could quote the secret. */
const ERROR_ADVICE = new Map([
  ["invalid_client", "check the client id and secret"],
  ["unauthorized_client", "the client may not use the client credentials grant"],
  ["unsupported_grant_type", "the server does not offer the client credentials grant"],
  ["invalid_scope", "check the scope"],
  ["invalid_request", "check whether it needs a scope"],
]);

/** No access token could be had. The message holds no secret. */
export class TokenError extends CardError {}

interface Cached {
  token: Promise<string>;
  /** Set once `token` has resolved. */
  value?: string;
  until: number;
}

function formEncoded(text: string): string {
  return new URLSearchParams({ v: text }).toString().slice(2);
}

/** Gets one external agent's access tokens by the client credentials grant (RFC 6749 §4.4), and reuses each. */
export class OAuthClient {
  #cached: Cached | undefined;
  /** Every server must accept Basic (RFC 6749 §2.3.1), but many register a client for the form alone. */
  #methods: ("basic" | "post")[] = ["basic", "post"];

  constructor(
    private readonly settings: OAuthClientSettings,
    private readonly connect: ConnectOptions,
    private readonly http: HttpClient,
    private readonly clock: Clock,
  ) {}

  /** Calls that arrive together share one request. Rejects with `TokenError`. */
  token(): Promise<string> {
    if (this.#cached && this.clock.elapsed() < this.#cached.until) return this.#cached.token;
    const askedAt = this.clock.elapsed();
    const cached: Cached = {
      until: Number.POSITIVE_INFINITY,
      token: this.#request().then(
        ({ access_token: value, expires_in: seconds }) => {
          const lifetimeMs = seconds * 1000;
          Object.assign(cached, { value, until: askedAt + Math.max(lifetimeMs - MARGIN_MS, lifetimeMs / 2) });
          return value;
        },
        (error: unknown) => {
          cached.until = this.clock.elapsed() + FAILURE_LIFETIME_MS;
          throw error;
        },
      ),
    };
    this.#cached = cached;
    return cached.token;
  }

  /** Drops a token that the agent refused, unless it has been replaced already. */
  forget(token: string): void {
    if (this.#cached?.value === token) this.#cached = undefined;
  }

  async #request(): Promise<z.output<typeof tokenResponse>> {
    const problems: string[] = [];
    let lastStatus: number | undefined;
    for (const method of this.#methods) {
      const { status, body } = await this.#post(method);
      if (status === 200) {
        const { data } = tokenResponse.safeParse(body);
        if (!data) throw new TokenError("the token URL did not answer with a Bearer access token");
        this.#methods = [method, ...this.#methods.filter((other) => other !== method)];
        return data;
      }
      const code = isObject(body) ? String(body.error) : "";
      const advice = ERROR_ADVICE.get(code);
      problems.push(`the token URL answered HTTP ${status}${advice ? ` ${code}; ${advice}` : ""}`);
      lastStatus = status;
      if (![400, 401, 403].includes(status)) break;
    }
    throw new TokenError([...new Set(problems)].join(", and then "), { cause: lastStatus });
  }

  async #post(method: "basic" | "post"): Promise<{ status: number; body: unknown }> {
    const { clientId, clientSecret, tokenUrl, scope } = this.settings;
    const form = new URLSearchParams({ grant_type: "client_credentials", ...(scope && { scope }) });
    const headers: Record<string, string> = {
      "content-type": "application/x-www-form-urlencoded",
      accept: "application/json",
    };
    if (method === "basic")
      headers.authorization = `Basic ${btoa(`${formEncoded(clientId)}:${formEncoded(clientSecret)}`)}`;
    else {
      form.set("client_id", clientId);
      form.set("client_secret", clientSecret);
    }
    const lifetime = new Lifetime(this.clock).endAfter(
      TIMEOUT_MS,
      () => new TokenError("the token URL did not answer in time"),
    );
    try {
      const response = await this.http.request(
        tokenUrl,
        this.connect,
        { headers, body: Buffer.from(String(form)) },
        lifetime,
      );
      const bytes = await readBytes(response, MAX_RESPONSE_BYTES);
      return { status: response.status, body: await new Response(bytes).json().catch(() => undefined) };
    } catch (error) {
      throw (
        lifetime.reason ??
        new TokenError(`the token URL could not be read: ${networkErrorName(error)}`, { cause: error })
      );
    } finally {
      lifetime.end(new TokenError("done"));
    }
  }
}
