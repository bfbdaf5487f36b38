import type { ActionClass } from "../authority/issuer.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { Verifier } from "../authority/verifier.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { callerPredicates } from "../authz/budgets.ts";
import {
  issuerId,
  type KeyPrincipal,
  type Principal,
  type TokenPrincipal,
  type WorkloadPrincipal,
  workloadPrincipal,
} from "../authz/principal.ts";
import { authorizationToken, bearerChallenge } from "../http/authorization.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { isFor } from "../store/policy-agents.ts";
import { findKey, keyPrincipal } from "./api-keys.ts";
import { type IdentityProviders, isJwt } from "./identity-providers.ts";
import { isOwnUrl, type OwnAddress } from "./own-address.ts";

const ANY_CREDENTIAL = `AAC-Macaroon, ${bearerChallenge()}`;

export interface AuthenticatorOptions {
  verifier: Verifier;
  address: OwnAddress;
  /** Holds the API keys, and the rules that give a token's caller its class. */
  authorizer: Authorizer;
  providers: IdentityProviders;
  classes: ReadonlyMap<string, ActionClass>;
  trustDomain: string;
  clock: Clock;
}

/** Says who is calling, from the headers alone. */
export class Authenticator {
  /** Whether any API key is in force. */
  readonly offersKeys: boolean;
  readonly #offersBearer: boolean;

  constructor(private readonly options: AuthenticatorOptions) {
    const { keysById, callerProviders } = options.authorizer;
    this.offersKeys = keysById.values().some((key) => !key.revoked_at && isFor(key, options.authorizer.agent));
    this.#offersBearer = this.offersKeys || callerProviders.length > 0;
  }

  /** `challenge` replaces the usual one when the request has no credential. */
  async workload({ method, headers, url }: Request, challenge?: string): Promise<WorkloadPrincipal> {
    const tokenText = authorizationToken(headers, "AAC-Macaroon");
    if (!tokenText) throw new Refusal("ERR_MISSING_AAC_MACAROON", null, { challenge });
    if (headers.has("x-api-key")) throw twoCredentials();
    const proof = headers.get("dpop");
    // RFC 9449 §4.3 allows one DPoP header, and repeated ones arrive joined by commas.
    if (!proof || proof.includes(",")) throw new Refusal("ERR_MISSING_DPOP_PROOF");
    // Like `Host`, this counts only for a sidecar that knows no address of its own.
    const sentTo = headers.get("x-forwarded-proto") === "https" ? url.replace(/^http:/, "https:") : url;
    const isOurUrl = (htu: string): boolean => isOwnUrl(htu, sentTo, this.options.address);
    return workloadPrincipal(
      await this.options.verifier.verify({ tokenText, proof, seals: headers.get("aac-seals") ?? "", method, isOurUrl }),
    );
  }

  /** Accepts a chain, an API key or an identity provider's access token. */
  async workloadOrKey(request: Request): Promise<Principal> {
    const [authorization, apiKey] = [request.headers.get("authorization"), request.headers.get("x-api-key")];
    const isBearer = authorization?.slice(0, 6).toLowerCase() === "bearer";
    if (!isBearer && apiKey === null) return this.workload(request, this.#offersBearer ? ANY_CREDENTIAL : undefined);
    const repeated = (apiKey ?? authorization)?.includes(",");
    if ((authorization !== null && apiKey !== null) || repeated || request.headers.has("dpop")) throw twoCredentials();
    const secret = apiKey ?? authorizationToken(request.headers, "Bearer") ?? "";
    const isToken = apiKey === null && this.options.providers.list.length > 0 && isJwt(secret);
    return isToken ? this.#token(secret) : this.#key(secret);
  }

  #key(secret: string): KeyPrincipal {
    const { authorizer, trustDomain, clock } = this.options;
    const found = findKey(authorizer.keysById, secret, clock.now());
    if (!found)
      throw new Refusal("ERR_API_KEY_INVALID", null, { challenge: this.#offersBearer ? undefined : "AAC-Macaroon" });
    // A key for other agents may name a class that only they have. The authorizer refuses that key.
    const className = isFor(found.key, authorizer.agent) ? found.key.class_of_action : undefined;
    return keyPrincipal(found, this.#predicatesOf(className, "key"), trustDomain);
  }

  async #token(text: string): Promise<TokenPrincipal> {
    const { providers, authorizer } = this.options;
    const { provider, sub, caller, scopes, expiresAt, person } = await providers.verify(
      text,
      "ERR_ACCESS_TOKEN_INVALID",
    );
    const [owner, classOfAction] = [`${caller} ${issuerId(provider.issuer)}`, authorizer.classOf(caller)];
    return {
      kind: "token",
      subject: { iss: provider.issuer, sub },
      name: caller,
      owner,
      organization: `idp:${provider.name}`,
      account: owner,
      scopes,
      expiresAt,
      expiredCode: "ERR_ACCESS_TOKEN_INVALID",
      classOfAction,
      predicates: this.#predicatesOf(classOfAction, "rule"),
      person,
    };
  }

  #predicatesOf(className: string | undefined, namedBy: "key" | "rule"): Predicates | undefined {
    if (className === undefined) return undefined;
    const terms = this.options.classes.get(className);
    if (!terms) throw new Refusal("ERR_CONFIG_ERROR", `the ${namedBy}'s class is no longer in classes_of_action`);
    return callerPredicates(terms);
  }
}

function twoCredentials(): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", "the request carries two credentials; send one");
}
