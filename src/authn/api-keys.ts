import { randomBytes } from "node:crypto";
import type { Predicates } from "../authority/predicates.ts";
import type { KeyPrincipal } from "../authz/principal.ts";
import { equalSecrets } from "../client/pairing.ts";
import { sha256 } from "../identity/keys.ts";
import type { ApiKey } from "../store/policy-schema.ts";

export function newKeyId(): string {
  return randomBytes(8).toString("hex");
}

/** The secret has 256 random bits, so a fast hash is enough to store it. */
export function newKeySecret(id: string): { secret: string; sha256: string } {
  const secret = `aac_${id}_${randomBytes(32).toString("hex")}`;
  return { secret, sha256: sha256(secret) };
}

export function keyExpiry(key: ApiKey): number {
  return key.expires_at ? Date.parse(key.expires_at) : Number.POSITIVE_INFINITY;
}

export function keyStatus(key: ApiKey, nowMs: number): "active" | "expired" | "revoked" {
  return key.revoked_at ? "revoked" : nowMs >= keyExpiry(key) ? "expired" : "active";
}

export function keyPrincipal(key: ApiKey, predicates: Predicates | undefined, ownDomain: string): KeyPrincipal {
  const name = `key:${key.name}`;
  const owner = `${name} ${key.id}`;
  return {
    kind: "key",
    name,
    owner,
    organization: key.organization ? `org:${key.organization.name}` : ownDomain,
    account: owner,
    scopes: key.scopes,
    expiresAt: keyExpiry(key),
    expiredCode: "ERR_API_KEY_INVALID",
    key,
    predicates,
  };
}

export function findKey(byId: ReadonlyMap<string, ApiKey>, secret: string, nowMs: number): ApiKey | undefined {
  const key = byId.get(secret.slice(4, 20));
  return key && equalSecrets(sha256(secret), key.sha256) && keyStatus(key, nowMs) === "active" ? key : undefined;
}
