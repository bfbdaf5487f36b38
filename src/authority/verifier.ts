import type { Certificate } from "../identity/certificate.ts";
import { JwsVerifier } from "../identity/jws.ts";
import type { Key } from "../identity/keys.ts";
import { isTenantId, matchesPattern, type SpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Grant } from "./grant.ts";
import { checkTimes, type Limits, limitsOf } from "./limits.ts";
import { PROOF_TYPE, type ProofTarget, verifyProof } from "./proof.ts";
import type { ReplayGuard } from "./replay.ts";
import { checkCustody, type Provenance, SEAL_TYPE, Seals } from "./seals.ts";
import { decodeToken, type Token, tokenId } from "./token.ts";
import { type TrustedRelay, vouchesFor } from "./trusted-relays.ts";

/** How many proofs of one refused organization are recorded, so that it cannot fill the replay store. */
const REFUSED_PROOFS_PER_MINUTE = 600;

export interface Presented extends ProofTarget {
  proof: string;
  seals: string;
}

export interface VerifiedGrant extends Grant {
  presenter: SpiffeId;
  /** The CA that vouched for the presenter. Absent where we started the chain ourselves. */
  anchor?: Certificate;
  /** The key that signed the presenter's proof. Absent where we started the chain ourselves. */
  presenterKey?: Key;
  /** The key that signed the root. Absent where we started the chain ourselves. */
  rootKey?: Key;
  provenance: Provenance;
  /** The issuer by which the originator says that it verified the person behind the chain. */
  humanIssuer?: string;
  /** What the proof says of the request's body, which has not been read yet. */
  bodyHash?: unknown;
}

/** The chain is valid, but its presenter may not call. The grant is attached only for the audit event. */
export class PresenterRefused extends Refusal {
  constructor(
    readonly grant: VerifiedGrant,
    /** Whether its organization has been refused so often lately that the call is not worth a record of its own. */
    readonly isPastRate: boolean,
  ) {
    super("ERR_ACCESS_DENIED", "worker");
  }
}

export interface VerifierOptions {
  self: SpiffeId;
  trust: Trust;
  replay: ReplayGuard;
  trustedRelays: readonly TrustedRelay[];
  /** Whether to look for a verified person, which the vendor's contract does not have. */
  readsHuman?: boolean;
  /** Whether the access rules refuse this presenter. It then gets `PresenterRefused`, and few replay entries. */
  isRefused?(presenter: SpiffeId): boolean;
  clock: Clock;
}

/** Gives the trusted key that signed the root. */
async function checkRoot({ root, caveats }: Token, trust: Trust): Promise<Key> {
  const key = trust.rootKey(root.tenantId, root.keyId);
  if (!key)
    throw new Refusal(
      "ERR_UNKNOWN_TENANT_KEY",
      caveats.length > 2 && isTenantId(root.tenantId) ? `the originator is tenant ${root.tenantId}` : null,
    );
  const fits = key.algorithm === root.algorithm && key.isCanonical(root.signature);
  if (!fits || !(await key.verifyRepeated(root.block, root.signature))) throw new Refusal("ERR_ROOT_SIGNATURE_INVALID");
  return key;
}

/** Checks a token's root signature, MAC and caveats: everything that can be checked without a proof. */
export async function verifyChain(
  text: string,
  trust: Trust,
  nowMs: number,
): Promise<{ token: Token; limits: Limits; rootKey: Key }> {
  const { token, macMatches } = decodeToken(text);
  const { root, caveats } = token;
  if (caveats.length < 2) throw new Refusal(caveats.length === 0 ? "ERR_T0_ON_WIRE" : "ERR_T1_ON_WIRE");

  if (!trust.rootKey(root.tenantId, root.keyId)) await trust.refreshFor(root.tenantId);
  const rootKey = await checkRoot(token, trust);

  if (!macMatches) throw new Refusal("ERR_HMAC_CHAIN_MISMATCH");
  const limits = limitsOf(token);
  checkTimes(token, limits, nowMs);
  return { token, limits, rootKey };
}

/** Decides who is calling and on whose authority. Whether they may call is decided elsewhere. */
export class Verifier {
  readonly #proofs: JwsVerifier;
  readonly #seals: JwsVerifier;
  #refused = { minute: 0, byOrganization: new Map<string, number>() };

  constructor(private readonly options: VerifierOptions) {
    this.#proofs = new JwsVerifier(options.trust, PROOF_TYPE);
    this.#seals = new JwsVerifier(options.trust, SEAL_TYPE, "verifyRepeated");
  }

  async verify(presented: Presented): Promise<VerifiedGrant> {
    const { self, trust, replay, trustedRelays, clock } = this.options;
    const { tokenText: text, seals } = presented;
    const { token, limits, rootKey } = await verifyChain(text, trust, clock.now());
    const proof = await verifyProof(this.#proofs, presented.proof, presented, clock.now());
    const isRefused = this.options.isRefused?.(proof.presenter);
    const isPastRate = isRefused === true && !this.#hasRoomForRefused(proof.presenter);
    if (!isRefused) await replay.claim(proof);
    // Claim a refused proof too, or it could be replayed once the rule is lifted. A store failure changes nothing.
    else if (!isPastRate) await replay.claim(proof).catch(() => {});

    const { presenter, anchor } = proof;
    if (!matchesPattern(token.caveats.at(-2)?.audience ?? "", presenter)) {
      throw new Refusal("ERR_PRESENTER_NOT_PREVIOUS_HOLDER", `the authority was not delegated to ${presenter}`);
    }
    if (token.caveats.at(-1)?.audience !== self) throw new Refusal("ERR_RECIPIENT_NOT_AUTHORIZED");
    const sealed = new Seals(this.#seals, token, seals);
    const { provenance, holders } = await checkCustody(
      token,
      sealed,
      { id: presenter, isTrustedRelay: vouchesFor(trustedRelays, presenter, token.root.tenantId) },
      clock.now(),
    );
    const grant = {
      token,
      text,
      limits,
      seals,
      holders,
      rootTokenId: tokenId(token, 0),
      tokenId: tokenId(token),
      presenter,
      anchor,
      presenterKey: proof.key,
      rootKey,
      provenance,
      humanIssuer: this.options.readsHuman ? await sealed.humanIssuer(clock.now()) : undefined,
      bodyHash: proof.bodyHash,
    };
    if (isRefused) throw new PresenterRefused(grant, isPastRate);
    return grant;
  }

  /**
   * Runs before we delegate authority that we received. Its root key must still be trusted, and the presenter's seal,
   * if there is one, must be valid. That seal was not checked on arrival, where the proof took its place.
   */
  async checkBeforeContinuing({ token, seals }: Grant): Promise<void> {
    const { trust, clock } = this.options;
    await checkRoot(token, trust);
    await new Seals(this.#seals, token, seals).sealer(token.caveats.length, clock.now());
  }

  #hasRoomForRefused(presenter: SpiffeId): boolean {
    const minute = Math.floor(this.options.clock.elapsed() / 60_000);
    if (minute !== this.#refused.minute) this.#refused = { minute, byOrganization: new Map() };
    const [{ byOrganization }, organization] = [this.#refused, trustDomainOf(presenter)];
    const count = (byOrganization.get(organization) ?? 0) + 1;
    byOrganization.set(organization, count);
    return count <= REFUSED_PROOFS_PER_MINUTE;
  }
}
