import type { Limits } from "./limits.ts";
import type { RootOpening } from "./person.ts";
import type { Token } from "./token.ts";

/** A token that this sidecar may use, because it minted the token or received and verified it. */
export interface Grant {
  token: Token;
  text: string;
  limits: Limits;
  /** The value of `AAC-Seals`. */
  seals: string;
  /** Who added each caveat; see `Custody`. */
  holders: readonly string[];
  /** Set on a chain that we have just started. */
  opening?: RootOpening;
  rootTokenId: string;
  tokenId: string;
}

/** Whether the chain repeats a sender-to-receiver step, or has more than `maxDepth` of them. */
export function isLoop({ token }: Grant, maxDepth: number): boolean {
  const steps = token.caveats.length - 1;
  if (steps <= 1) return false;
  return (
    steps > maxDepth || new Set(token.caveats.slice(1).map((step) => step.creatorHash + step.audience)).size < steps
  );
}
