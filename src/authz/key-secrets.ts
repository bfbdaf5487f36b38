import { equalSecrets } from "../client/pairing.ts";
import type { ApiKey } from "../store/policy-schema.ts";

/**
 * Until when the secret with this hash opens a key, in Unix milliseconds, leaving aside the key's own expiry. That is
 * for ever for the current secret, until the overlap ends for the one before it, and zero for any other.
 */
export function secretExpiry(key: ApiKey | undefined, secretSha256: string): number {
  if (!key || key.revoked_at) return 0;
  if (equalSecrets(secretSha256, key.sha256)) return Number.POSITIVE_INFINITY;
  return key.previous && equalSecrets(secretSha256, key.previous.sha256) ? Date.parse(key.previous.expires_at) : 0;
}
