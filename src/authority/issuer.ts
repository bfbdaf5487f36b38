import { randomUUID } from "node:crypto";
import { type Credential, JwsSigner } from "../identity/jws.ts";
import { type Key, sha256 } from "../identity/keys.ts";
import { type Clock, unixSeconds } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Grant } from "./grant.ts";
import { conflict, expiryOf, isAllByOriginator, MAX_CHAIN_SECONDS, NO_LIMITS, narrow } from "./limits.ts";
import { derivedSecret, type HumanClaim, humanHash, ORIGINATOR_HOP, personTag } from "./person.ts";
import { encodePredicates, type Predicates } from "./predicates.ts";
import { PROOF_TYPE, signProof } from "./proof.ts";
import { SEAL_TYPE, signSeal } from "./seals.ts";
import { appendCaveat, encodeToken, MAX_CAVEATS, signRoot, type Token, tokenId } from "./token.ts";

/** The token and its seals travel in headers. A receiver accepts 64 KiB of headers, which must also fit the proof. */
const MAX_CREDENTIAL_CHARS = 56 * 1024;

/** What one caveat grants: a class of action to ourselves, or a destination's terms to a peer. */
export interface Terms {
  audience: string;
  predicates: Predicates;
  validForMs: number;
}

/** The person on whose behalf a chain starts, as the agent states it. */
export interface Human {
  iss: string;
  sub: string;
  auth_time_unix_seconds: number;
  /** Set if the sidecar verified the person's token. Otherwise the person is only the agent's claim. */
  verified?: true;
}

export interface IssuerOptions {
  tenantId: string;
  keyId: string;
  /** Absent on a sidecar that only receives and continues. */
  rootKey: Key | undefined;
  identity: Credential;
  /** Whether proofs carry the hash of the body, which the vendor's contract does not have. */
  bindsBody?: boolean;
  clock: Clock;
}

type Parent = Pick<Grant, "token" | "limits" | "seals" | "holders" | "rootTokenId">;

function refused(reason: string): Refusal {
  return new Refusal("ERR_CHAIN_INVALID", `candidate delegation refused: ${reason}`);
}

/** Mints, narrows and presents authority as this workload. A caveat that a receiver would refuse is never signed. */
export class Issuer {
  readonly #proofs: JwsSigner;
  readonly #seals: JwsSigner;
  readonly #selfHash: string;

  #pseudonymKey: Buffer | undefined;

  constructor(private readonly options: IssuerOptions) {
    this.#proofs = new JwsSigner(options.identity, PROOF_TYPE);
    this.#seals = new JwsSigner(options.identity, SEAL_TYPE);
    this.#selfHash = sha256(options.identity.id);
  }

  /** A new root with its class caveat. */
  mint(terms: Terms, human: Human): Grant {
    const { tenantId, keyId, rootKey, clock } = this.options;
    if (!rootKey) throw new Refusal("ERR_CONFIG_ERROR", "starting a chain needs tenant.signing_key_file");
    // The random salt makes every root id unique, and stops peers from confirming a guess of who the person is.
    const opening = { salt: randomUUID(), ...human };
    const token = signRoot(
      { tenantId, keyId, humanHash: humanHash(opening), workloadHash: this.#selfHash, issuedAt: unixSeconds(clock) },
      rootKey,
    );
    const root = { token, limits: NO_LIMITS, seals: "", holders: [], rootTokenId: tokenId(token) };
    return { ...this.#append(root, terms, NO_LIMITS.predicates), opening };
  }

  /** Whether a seal's `human` claim stands for this person. Undefined unless our own root key started that chain. */
  isPersonBehind(token: Token, { tag }: HumanClaim, person: Pick<Human, "iss" | "sub">): boolean | undefined {
    const { tenantId, keyId, rootKey } = this.options;
    if (!rootKey || token.root.tenantId !== tenantId || token.root.keyId !== keyId) return undefined;
    return tag === personTag(rootKey, tokenId(token, 0), person);
  }

  /**
   * Adds a sealed caveat with `terms` to `parent`. The agent's `additional` predicates may add a name or narrow a number.
   * Throws `ERR_CHAIN_INVALID` if anything would widen or change.
   */
  delegate(parent: Grant, terms: Terms, additional: Predicates): Grant {
    const grant = this.#append(parent, terms, additional);
    const [{ opening }, { rootKey }, hop] = [parent, this.options, grant.token.caveats.length];
    const human =
      opening?.verified && rootKey && hop === ORIGINATOR_HOP
        ? { iss: opening.iss, tag: personTag(rootKey, grant.rootTokenId, opening) }
        : undefined;
    const seal = signSeal(this.#seals, grant.text, hop, human);
    if (hop === ORIGINATOR_HOP) grant.opening = opening;
    grant.seals = parent.seals ? `${parent.seals},${seal}` : seal;
    if (grant.token.caveats.length > MAX_CAVEATS || grant.text.length + grant.seals.length > MAX_CREDENTIAL_CHARS) {
      throw refused("the chain would pass 128 caveats or 64 KiB of headers");
    }
    return grant;
  }

  /** A name for `value` that every replica agrees on, and that no peer can check against a guess. */
  pseudonym(value: unknown): string {
    const { rootKey, identity } = this.options;
    this.#pseudonymKey ??= derivedSecret(rootKey ?? identity.key, "aac-sent-for");
    return new Bun.CryptoHasher("sha256", this.#pseudonymKey).update(JSON.stringify(value)).digest("base64url");
  }

  /** The credential headers for one request. Every call signs a new proof. */
  present({ text, seals }: Pick<Grant, "text" | "seals">, url: string, body?: Uint8Array): Record<string, string> {
    const dpop = signProof(
      this.#proofs,
      text,
      url,
      unixSeconds(this.options.clock),
      this.options.bindsBody ? body : undefined,
    );
    return { authorization: `AAC-Macaroon ${text}`, dpop, "aac-seals": seals };
  }

  #append(parent: Parent, terms: Terms, additional: Predicates): Grant {
    const now = unixSeconds(this.options.clock);
    const expiry = Math.min(
      now + Math.floor(terms.validForMs / 1000),
      Number(terms.predicates.get("valid_until") ?? Number.POSITIVE_INFINITY),
      expiryOf(parent.limits),
      parent.token.root.issuedAt + MAX_CHAIN_SECONDS,
    );
    const predicates = new Map(terms.predicates).set("valid_until", String(expiry));
    for (const [name, value] of additional) {
      const problem = conflict(name, predicates.get(name) ?? parent.limits.predicates.get(name), value);
      if (problem) throw refused(`the agent's predicates try to ${problem}`);
      predicates.set(name, value);
    }
    if (Number(predicates.get("valid_until")) <= now) throw refused("it would already have expired");

    const fields = { predicates: encodePredicates(predicates), creatorHash: this.#selfHash, audience: terms.audience };
    const token = appendCaveat(parent.token, fields);
    const hop = token.caveats.length;
    try {
      const limits = narrow(parent.limits, predicates, hop, isAllByOriginator(token, hop));
      const holders = [...parent.holders, this.options.identity.id];
      const { seals, rootTokenId } = parent;
      return { token, text: encodeToken(token), limits, seals, holders, rootTokenId, tokenId: tokenId(token) };
    } catch (error) {
      throw error instanceof Refusal ? refused(error.detail ?? "") : error;
    }
  }
}

export interface ActionClass extends Terms {
  /** The predicates that were written as integers, and are reported as such. */
  integers: ReadonlySet<string>;
  budget?: PeriodBudget;
}

/** The most that may be given out under a class in each period. */
export interface PeriodBudget {
  limit: bigint;
  periodMs: number;
}
