import type { Proof } from "./proof.ts";

/** Lets each proof be used once. */
export interface ReplayGuard {
  /** Resolves once the claim is recorded. Throws `ERR_DPOP_REPLAY`, or a 503 if it cannot tell. */
  claim(proof: Proof): Promise<void>;
  /** Whether claims can be decided now. A full store still counts as ready. */
  ready(): Promise<boolean>;
}

/** A claim is kept at least this long, which outlasts any proof that was valid when it was made. */
export const CLAIM_RETENTION_MS = 120_000;
