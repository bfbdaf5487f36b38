import type { AuditFields } from "../audit/audit.ts";
import { sha256 } from "../identity/keys.ts";
import type { Limits } from "./limits.ts";
import { type Token, tokenId } from "./token.ts";

/** Authority that we hold: minted here, or received and verified. */
export interface Grant {
  token: Token;
  text: string;
  limits: Limits;
  /** The value of `AAC-Seals`. */
  seals: string;
  /** Who added each caveat; see `Custody`. */
  holders: readonly string[];
  rootTokenId: string;
  tokenId: string;
}

/** The fields by which audit events place a hop in its chain. */
export function chainFields(grant: Grant): AuditFields {
  const { token } = grant;
  const hop = token.caveats.length;
  const caveat = token.caveats[hop - 1];
  return {
    root_token_id: grant.rootTokenId,
    token_id: grant.tokenId,
    parent_token_id: tokenId(token, hop - 1),
    hop_index: hop,
    creator_svid_hash: caveat?.creatorHash,
    audience_hash: caveat && sha256(caveat.audience),
    caveat_audience: caveat?.audience,
    caveat_predicates: caveat?.predicates,
    task_ref: grant.limits.predicates.get("task_ref"),
  };
}

/** Whether the chain repeats a sender-to-receiver step, or has more than `maxDepth` of them. */
export function isLoop({ token }: Grant, maxDepth: number): boolean {
  const steps = token.caveats.length - 1;
  if (steps <= 1) return false;
  return (
    steps > maxDepth || new Set(token.caveats.slice(1).map((step) => step.creatorHash + step.audience)).size < steps
  );
}
