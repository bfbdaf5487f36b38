import type { Proof } from "./proof.ts";

/** Lets each proof be used only once, by recording ("claiming") its `jti` (RFC 9449 §11.1). */
export interface ReplayGuard {
  /** Resolves once the claim is recorded. Throws `ERR_DPOP_REPLAY` for a used proof, or a 503 if the store fails. */
  claim(proof: Proof): Promise<void>;
  /** Whether claims can be decided now. A full store still counts as ready. */
  ready(): Promise<boolean>;
}

/** A claim is kept at least this long, which outlasts any proof that was valid when it was made. */
export const CLAIM_RETENTION_MS = 120_000;
