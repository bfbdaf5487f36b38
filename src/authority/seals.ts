import {
  type CompactJws,
  decodeSegment,
  JwsError,
  type JwsSigner,
  type JwsVerifier,
  splitJws,
} from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import { isWildcard, matchesPattern, type SpiffeId } from "../identity/spiffe.ts";
import { SvidError } from "../identity/svid.ts";
import { Refusal } from "../lib/errors.ts";
import { isAllByOriginator } from "./limits.ts";
import { type HumanClaim, humanClaimIn, ORIGINATOR_HOP } from "./person.ts";
import { encodeToken, type Token } from "./token.ts";

export const SEAL_TYPE = "aac-seal+jwt";

/** How the receiver knows that no holder rewrote an earlier caveat. */
export type Provenance = "direct" | "sealed" | "vouched";

export interface Custody {
  provenance: Provenance;
  /** Who added each caveat: an exact SPIFFE ID where that is known, or else the pattern that the creator matched. */
  holders: readonly string[];
}

function invalid(detail: string): Refusal {
  return new Refusal("ERR_CHAIN_INVALID", detail);
}

export function signSeal(signer: JwsSigner, tokenText: string, hop: number, human?: HumanClaim): string {
  return signer.sign({ ath: sha256(tokenText, "base64url"), hop, human });
}

/** The seals that came with a token, by the hop that each claims. None is verified until it is asked for. */
export class Seals {
  #byHop: Map<unknown, CompactJws> | undefined;

  constructor(
    private readonly verifier: JwsVerifier,
    private readonly token: Token,
    private readonly header: string,
  ) {}

  /** The creator of the caveat at `hop` if it sealed it, or undefined if there is no seal. A bad seal throws. */
  async sealer(hop: number, nowMs: number): Promise<SpiffeId | undefined> {
    try {
      this.#byHop ??= this.#index();
      const jws = this.#byHop.get(hop);
      if (!jws) return undefined;
      const during = { from: Math.min(this.token.root.issuedAt * 1000, nowMs), until: nowMs };
      const { signer, claims } = await this.verifier.verify(jws, during);
      if (claims.ath !== sha256(encodeToken(this.token, hop), "base64url"))
        throw new JwsError("it is for another token");
      if (sha256(signer.id) !== this.token.caveats[hop - 1]?.creatorHash)
        throw new JwsError("another workload made it");
      return signer.id;
    } catch (error) {
      if (!(error instanceof JwsError || error instanceof SvidError)) throw error;
      throw invalid(`the seal for hop ${hop} is not valid: ${error.message}`);
    }
  }

  /** The issuer by which the originator says that it verified the person. Nobody else's seal can say so. */
  async humanIssuer(nowMs: number): Promise<string | undefined> {
    const claim = humanClaimIn(this.header);
    if (!claim || !isAllByOriginator(this.token, ORIGINATOR_HOP)) return undefined;
    // A seal that is not valid says nothing. Whether the chain can do without it is for `checkCustody` to decide.
    const sealer = await this.sealer(ORIGINATOR_HOP, nowMs).catch(() => undefined);
    return sealer && claim.iss;
  }

  #index(): Map<unknown, CompactJws> {
    const texts = this.header ? this.header.split(",") : [];
    if (texts.length > this.token.caveats.length) throw new JwsError("there are more seals than caveats");
    const seals = texts.map((text) => splitJws(text.trim()));
    const byHop = new Map(seals.map((jws) => [decodeSegment(jws.payload)?.hop, jws]));
    if (byHop.size < seals.length) throw new JwsError("two seals claim one hop");
    // A seal for a later hop would be passed on, and would collide with the seal of whoever continues the chain.
    if (![...byHop.keys()].every((hop) => Number.isInteger(hop) && this.token.caveats[(hop as number) - 1])) {
      throw new JwsError("a seal claims a hop that the token does not have");
    }
    return byHop;
  }
}

/**
 * Anyone who holds a token can compute its MAC for other caveats. So each earlier holder's part of the chain must end
 * at that holder's seal, and each holder must be the one that the caveat before it named.
 */
export async function checkCustody(
  { root, caveats }: Token,
  seals: Seals,
  presenter: { id: SpiffeId; isTrustedRelay: boolean },
  nowMs: number,
): Promise<Custody> {
  if (caveats[0]?.creatorHash !== root.workloadHash) throw invalid("the first caveat is not the originator's");
  if (caveats.at(-1)?.creatorHash !== sha256(presenter.id)) throw invalid("the last caveat is not the presenter's");

  const runEnds = caveats.flatMap(({ creatorHash }, index) =>
    creatorHash === caveats[index + 1]?.creatorHash ? [] : [index + 1],
  );
  const creators = await Promise.all(
    runEnds.slice(0, -1).map((hop) =>
      // A trusted relay could simply have dropped a bad seal, so from such a relay a bad seal counts as absent.
      seals
        .sealer(hop, nowMs)
        .catch((error: unknown) => (presenter.isTrustedRelay ? undefined : Promise.reject(error))),
    ),
  );
  const unsealed = creators.indexOf(undefined);
  if (unsealed >= 0 && !presenter.isTrustedRelay) {
    throw new Refusal(
      "ERR_CHAIN_UNSEALED",
      `hop ${runEnds[unsealed]} has no seal, and ${presenter.id} is not in authority.trusted_relays for ${root.tenantId}`,
    );
  }
  creators.push(presenter.id);

  let run = 0;
  const holders = caveats.map((caveat, index) => {
    if (index === runEnds[run]) run++;
    const creator = creators[run];
    const named = caveats[index - 1]?.audience;
    if (named === undefined) return creator ?? caveat.audience;
    const isNamed = creator
      ? matchesPattern(named, creator)
      : isWildcard(named) || sha256(named) === caveat.creatorHash;
    if (!isNamed) throw invalid(`hop ${index + 1} was added by a workload that hop ${index} does not name`);
    return creator ?? named;
  });
  return { provenance: unsealed >= 0 ? "vouched" : creators.length > 1 ? "sealed" : "direct", holders };
}
