import type { Terms } from "../authority/issuer.ts";
import type { Verifier } from "../authority/verifier.ts";
import { type KeyPrincipal, type Principal, type WorkloadPrincipal, workloadPrincipal } from "../authz/principal.ts";
import { authorizationToken } from "../http/authorization.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { ApiKey } from "../store/policy-schema.ts";
import { findKey, keyPrincipal } from "./api-keys.ts";
import { isOwnUrl, type OwnAddress } from "./own-address.ts";

export interface AuthenticatorOptions {
  verifier: Verifier;
  address: OwnAddress;
  keysById: ReadonlyMap<string, ApiKey>;
  classes: ReadonlyMap<string, Terms>;
  trustDomain: string;
  clock: Clock;
}

/** Says who is calling, from the headers alone. */
export class Authenticator {
  constructor(private readonly options: AuthenticatorOptions) {}

  async workload({ headers, url }: Request): Promise<WorkloadPrincipal> {
    const tokenText = authorizationToken(headers, "AAC-Macaroon");
    if (!tokenText) throw new Refusal("ERR_MISSING_AAC_MACAROON");
    if (headers.has("x-api-key")) throw twoCredentials();
    const proof = headers.get("dpop");
    // RFC 9449 §4.3 allows one DPoP header, and repeated ones arrive joined by commas.
    if (!proof || proof.includes(",")) throw new Refusal("ERR_MISSING_DPOP_PROOF");
    // Like `Host`, this counts only for a sidecar that knows no address of its own.
    const sentTo = headers.get("x-forwarded-proto") === "https" ? url.replace(/^http:/, "https:") : url;
    const isOurUrl = (htu: string): boolean => isOwnUrl(htu, sentTo, this.options.address);
    return workloadPrincipal(
      await this.options.verifier.verify({ tokenText, proof, seals: headers.get("aac-seals") ?? "", isOurUrl }),
    );
  }

  async workloadOrKey(request: Request): Promise<Principal> {
    const [authorization, apiKey] = [request.headers.get("authorization"), request.headers.get("x-api-key")];
    const isBearer = authorization?.slice(0, 6).toLowerCase() === "bearer";
    if (!isBearer && apiKey === null) return this.workload(request);
    const repeated = (apiKey ?? authorization)?.includes(",");
    if ((authorization !== null && apiKey !== null) || repeated || request.headers.has("dpop")) throw twoCredentials();
    return this.#key(apiKey ?? authorizationToken(request.headers, "Bearer") ?? "");
  }

  #key(secret: string): KeyPrincipal {
    const { keysById, classes, trustDomain, clock } = this.options;
    const key = findKey(keysById, secret, clock.now());
    if (!key) throw new Refusal("ERR_API_KEY_INVALID");
    const terms = key.class_of_action === undefined ? undefined : classes.get(key.class_of_action);
    if (key.class_of_action !== undefined && !terms) {
      throw new Refusal("ERR_CONFIG_ERROR", "the key's class is no longer in classes_of_action");
    }
    return keyPrincipal(key, terms?.predicates, trustDomain);
  }
}

function twoCredentials(): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", "the request carries two credentials; send one");
}
