// An OpenID provider for trying things out on one machine. Anyone can sign in under any name, with any password.
import { createHash, generateKeyPairSync, randomBytes, randomUUID } from "node:crypto";
import Provider from "oidc-provider";

const SCOPES = "a2a.send a2a.read a2a.approve";
const REDIRECT = "http://127.0.0.1/signed-in";

export function newSigningKey() {
  return {
    ...generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" }),
    kid: randomUUID(),
  };
}

/**
 * A provider whose access tokens are JWTs for the audience `agents`. It signs with the first of `keys`. People sign in
 * through the client `portal`, and the client `nightly` has credentials of its own.
 * @param {string} issuer
 */
export function newProvider(issuer, keys = [newSigningKey()]) {
  return new Provider(issuer, {
    clients: [
      {
        client_id: "portal",
        token_endpoint_auth_method: "none",
        application_type: "native",
        redirect_uris: [REDIRECT],
      },
      { client_id: "nightly", client_secret: "example", grant_types: ["client_credentials"], response_types: [] },
    ],
    jwks: { keys },
    cookies: { keys: [randomUUID()] },
    findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
    ttl: { AccessToken: 3600, ClientCredentials: 3600, IdToken: 3600, Grant: 3600, Interaction: 600, Session: 600 },
    features: {
      clientCredentials: { enabled: true },
      resourceIndicators: {
        defaultResource: () => "urn:example:agents",
        useGrantedResource: () => true,
        getResourceServerInfo: () => ({ audience: "agents", scope: SCOPES, accessTokenFormat: "jwt" }),
      },
    },
  });
}

/**
 * Signs a person in as a browser would, by the authorization code flow with PKCE.
 * @param {string} issuer
 * @param {string} login
 * @returns {Promise<{ access_token: string, id_token: string }>}
 */
export async function signIn(issuer, login, scope = SCOPES) {
  const [verifier, cookies] = [randomBytes(32).toString("base64url"), new Map()];
  /** Gives the address to which the provider sends the browser next. @type {(url: string, form?: Record<string, string>) => Promise<string>} */
  const visit = async (url, form) => {
    const headers = { cookie: [...cookies.values()].join("; ") };
    const post = form && { method: "POST", body: new URLSearchParams(form) };
    const response = await fetch(url, { ...post, headers, redirect: "manual" });
    for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
    return new URL(response.headers.get("location") ?? "", issuer).href;
  };
  const client = { client_id: "portal", redirect_uri: REDIRECT };
  const code_challenge = createHash("sha256").update(verifier).digest("base64url");
  const query = {
    ...client,
    response_type: "code",
    scope: `openid ${scope}`,
    code_challenge,
    code_challenge_method: "S256",
  };
  let url = await visit(`${issuer}/auth?${new URLSearchParams(query)}`);
  for (const prompt of ["login", "consent"]) url = await visit(await visit(url, { prompt, login, password: "any" }));
  const code = new URL(url).searchParams.get("code") ?? "";
  const body = new URLSearchParams({ ...client, grant_type: "authorization_code", code, code_verifier: verifier });
  const response = await fetch(`${issuer}/token`, { method: "POST", body });
  if (!response.ok) throw new Error(`The provider gave no token: ${await response.text()}`);
  return /** @type {{ access_token: string, id_token: string }} */ (await response.json());
}
