import { createServer } from "node:http";
import { decodeJwt, type JWTHeaderParameters, SignJWT } from "jose";
import { newProvider, newSigningKey, signIn } from "../../docs/guides/provider.mjs";
import { onCleanUp } from "./binary.ts";
import type { Json } from "./messages.ts";
import { freePort } from "./ports.ts";

/** A running `oidc-provider`. */
export class OpenIdProvider {
  readonly issuer: string;
  /** The path of every request that it has had. */
  readonly requests: string[] = [];
  #keys = [newSigningKey()];
  #handle: ReturnType<ReturnType<typeof newProvider>["callback"]>;

  private constructor(port: number) {
    this.issuer = `http://127.0.0.1:${port}`;
    this.#handle = newProvider(this.issuer, this.#keys).callback();
  }

  static async start(): Promise<OpenIdProvider> {
    const port = freePort();
    const provider = new OpenIdProvider(port);
    const server = createServer((request, response) => {
      provider.requests.push(request.url ?? "");
      void provider.#handle(request, response);
    });
    await new Promise<void>((resolve) => server.listen(port, "127.0.0.1", resolve));
    onCleanUp(() => void server.close());
    return provider;
  }

  /** Its entry for `identity_providers`. */
  settings(name = "acme"): Json {
    return { name, issuer: this.issuer, audience: "agents" };
  }

  /** Makes it sign with a new key, and keep publishing the old ones. */
  rotate(): void {
    this.#keys = [newSigningKey(), ...this.#keys];
    this.#handle = newProvider(this.issuer, this.#keys).callback();
  }

  /** The access token of a person who signs in. */
  async person(login: string, scope?: string): Promise<string> {
    return (await signIn(this.issuer, login, scope)).access_token;
  }

  /** An access token by client credentials. */
  async program(scope = "a2a.send a2a.read"): Promise<string> {
    const response = await fetch(`${this.issuer}/token`, {
      method: "POST",
      headers: { authorization: `Basic ${btoa("nightly:example")}` },
      body: new URLSearchParams({ grant_type: "client_credentials", scope }),
    });
    return ((await response.json()) as Json).access_token;
  }

  /** `token` with other claims or header members, signed with the provider's own key. */
  altered(token: string, claims: Json, header: Partial<JWTHeaderParameters> = {}): Promise<string> {
    const key = this.#keys[0] as Json;
    return new SignJWT({ ...decodeJwt(token), ...claims })
      .setProtectedHeader({ alg: "RS256", typ: "at+jwt", kid: key.kid, ...header })
      .sign({ ...key });
  }
}
