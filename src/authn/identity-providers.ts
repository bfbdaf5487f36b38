import {
  decodeJwt,
  errors,
  type JWTPayload,
  type JWTVerifyGetKey,
  type JWTVerifyResult,
  jwtVerify,
  type ResolvedKey,
} from "jose";
import type { Human } from "../authority/issuer.ts";
import { sha256 } from "../identity/keys.ts";
import { providerCaller } from "../identity/provider-names.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { RecentMap } from "../lib/recent-map.ts";
import { SCOPES, type Scope } from "../store/policy-schema.ts";

/** RFC 8725 §3.1: only these algorithms, all of which have public keys. */
const ALGORITHMS = "RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA Ed25519".split(" ");
/** How far the provider's clock may be ahead of ours. An expiry gets no such allowance. */
const MAX_AHEAD_SECONDS = 30;
/** OpenID Connect Core 1.0 §2. */
const MAX_SUBJECT_LENGTH = 255;
const MAX_REMEMBERED_TOKENS = 1024;
const MAX_REMEMBERED_CHARS = 4096;
/** A key set chooses its key by the protected header alone. */
const NO_TOKEN = { payload: "", signature: "" };

/** An entry of `identity_providers`. */
export interface IdentityProvider {
  name: string;
  issuer: string;
  audience: string;
  /** The `typ` that its access tokens have. `JWT` also covers tokens without one. */
  tokenType: "at+jwt" | "JWT";
  keys: JWTVerifyGetKey;
}

/** What a verified access token says. The token itself is not kept. */
export interface AccessToken {
  provider: IdentityProvider;
  sub: string;
  /** `idp:NAME/SUB`. */
  caller: string;
  scopes: Scope[];
  /** In Unix milliseconds. */
  expiresAt: number;
  /** Absent if the token was issued to a program, as with client credentials. */
  person: Human | undefined;
}

type SignedToken = JWTVerifyResult & ResolvedKey & { provider: IdentityProvider };

type InvalidCode = "ERR_ACCESS_TOKEN_INVALID" | "ERR_HUMAN_TOKEN_INVALID";

/** Why a token is refused. The message never quotes the token. */
class TokenError extends Error {}

export function isJwt(text: string): boolean {
  return /^[\w-]+\.[\w-]+\.[\w-]*$/.test(text);
}

function scopesOf({ scope, scp }: JWTPayload): Scope[] {
  const claim = scope ?? scp;
  const granted: unknown[] = typeof claim === "string" ? claim.split(" ") : Array.isArray(claim) ? claim : [];
  return SCOPES.filter((name) => granted.includes(`a2a.${name}`));
}

/**
 * Whether a person signed in for this token. RFC 9068 §2.2 makes the client its subject when nobody did. Other formats
 * promise no such thing, so their tokens must say when the person signed in.
 */
function isForPerson(claims: JWTPayload, { tokenType }: IdentityProvider): boolean {
  const clients = [claims.client_id, claims.azp, claims.cid].filter((id) => typeof id === "string");
  if (clients.some((id) => claims.sub === id || claims.sub === `${id}@clients`)) return false;
  // Keycloak gives each client a user of its own, with a name of this form.
  if (String(claims.preferred_username).startsWith("service-account-")) return false;
  return typeof claims.auth_time === "number" || (tokenType === "at+jwt" && typeof claims.client_id === "string");
}

function reasonFor(error: unknown): string {
  if (error instanceof TokenError) return error.message;
  if (error instanceof errors.JWTExpired) return "it has expired";
  if (error instanceof errors.JWTClaimValidationFailed)
    return `its ${error.claim} is ${error.reason === "missing" ? "missing" : "not accepted"}`;
  if (error instanceof errors.JOSEAlgNotAllowed) return "its alg is not accepted";
  if (error instanceof errors.JWKSNoMatchingKey || error instanceof errors.JWKSMultipleMatchingKeys)
    return "its kid does not name one of the provider's keys";
  return error instanceof errors.JWSSignatureVerificationFailed ? "its signature is wrong" : "it is not a signed JWT";
}

/** Verifies JWT access tokens from the listed providers, as RFC 9068 §4 and RFC 8725 §3 ask. */
export class IdentityProviders {
  /** By the hash of the token. A caller sends one token for many minutes, and its signature costs more than its call. */
  readonly #verified = new RecentMap<SignedToken>(MAX_REMEMBERED_TOKENS);

  constructor(
    readonly list: readonly IdentityProvider[],
    private readonly clock: Clock,
  ) {}

  /** Throws a `Refusal` with `invalidCode`, or `ERR_IDENTITY_PROVIDER_UNAVAILABLE`. */
  async verify(text: string, invalidCode: InvalidCode): Promise<AccessToken> {
    try {
      return await this.#verify(text);
    } catch (error) {
      throw error instanceof Refusal ? error : new Refusal(invalidCode, reasonFor(error));
    }
  }

  /** The person whose token the agent passed when it started a chain. */
  async person(text: string): Promise<Human> {
    const { person } = await this.verify(text, "ERR_HUMAN_TOKEN_INVALID");
    if (!person) throw new Refusal("ERR_HUMAN_TOKEN_INVALID", "it does not show that a person signed in");
    return person;
  }

  /** A token is remembered only with the key that verified it, so it is verified again once that key is replaced. */
  async #signed(text: string): Promise<SignedToken> {
    const digest = sha256(text, "base64url");
    const known = this.#verified.get(digest);
    if (known && known.key === (await known.provider.keys(known.protectedHeader, NO_TOKEN))) return known;
    const { iss } = decodeJwt(text);
    const provider = this.list.find(({ issuer }) => issuer === iss);
    if (!provider) throw new TokenError("its iss is not in identity_providers");
    const verified = await jwtVerify(text, provider.keys, {
      algorithms: ALGORITHMS,
      issuer: provider.issuer,
      audience: provider.audience,
      requiredClaims: ["exp", "iat", "sub"],
      clockTolerance: MAX_AHEAD_SECONDS,
      currentDate: new Date(this.clock.now()),
    });
    const signed = { ...verified, provider };
    if (text.length <= MAX_REMEMBERED_CHARS) this.#verified.set(digest, signed);
    return signed;
  }

  async #verify(text: string): Promise<AccessToken> {
    const { payload: claims, protectedHeader, provider } = await this.#signed(text);
    // RFC 8725 §3.11: the type keeps an ID token or a logout token from passing as an access token.
    const type = String(protectedHeader.typ ?? "JWT")
      .toLowerCase()
      .replace(/^application\//, "");
    if (type !== provider.tokenType.toLowerCase()) throw new TokenError(`its typ is not ${provider.tokenType}`);
    const { sub, exp = 0, iat = 0, nbf = 0, auth_time: signedInAt } = claims;
    const now = this.clock.now();
    if (exp * 1000 <= now) throw new TokenError("it has expired");
    if (iat > now / 1000 + MAX_AHEAD_SECONDS) throw new TokenError("its iat is in the future");
    if (nbf > now / 1000 + MAX_AHEAD_SECONDS) throw new TokenError("its nbf is not accepted");
    if (typeof sub !== "string" || !sub || sub.length > MAX_SUBJECT_LENGTH || !sub.isWellFormed())
      throw new TokenError(`its sub is not text of 1 to ${MAX_SUBJECT_LENGTH} characters`);
    // RFC 9449 §7.2: a token that is bound to a key is not a Bearer token.
    if ("cnf" in claims) throw new TokenError("it is bound to a key (cnf)");
    const authTime = Math.max(0, Math.floor(typeof signedInAt === "number" ? signedInAt : iat));
    return {
      provider,
      sub,
      caller: providerCaller(provider.name, sub),
      scopes: scopesOf(claims),
      expiresAt: exp * 1000,
      person: isForPerson(claims, provider)
        ? { iss: provider.issuer, sub, auth_time_unix_seconds: authTime, verified: true }
        : undefined,
    };
  }
}
