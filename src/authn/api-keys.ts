import { randomBytes } from "node:crypto";
import type { Predicates } from "../authority/predicates.ts";
import { secretExpiry } from "../authz/key-secrets.ts";
import type { KeyPrincipal } from "../authz/principal.ts";
import { sha256 } from "../identity/keys.ts";
import type { ApiKey } from "../store/policy-schema.ts";
import { parseRate } from "../store/rate-counts.ts";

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

/** A key, and the hash of the secret that was presented for it. */
export type FoundKey = Pick<KeyPrincipal, "key" | "secretSha256">;

export function keyPrincipal(
  { key, secretSha256 }: FoundKey,
  predicates: Predicates | undefined,
  ownDomain: string,
): KeyPrincipal {
  const name = `key:${key.name}`;
  const owner = `${name} ${key.id}`;
  return {
    kind: "key",
    name,
    owner,
    organization: key.organization ? `org:${key.organization.name}` : ownDomain,
    account: owner,
    scopes: key.scopes,
    expiresAt: Math.min(keyExpiry(key), secretExpiry(key, secretSha256)),
    expiredCode: "ERR_API_KEY_INVALID",
    key,
    secretSha256,
    rate: key.rate === undefined ? undefined : parseRate(key.rate),
    classOfAction: key.class_of_action,
    predicates,
  };
}

export function findKey(byId: ReadonlyMap<string, ApiKey>, secret: string, nowMs: number): FoundKey | undefined {
  const [key, secretSha256] = [byId.get(secret.slice(4, 20)), sha256(secret)];
  const works = key && nowMs < secretExpiry(key, secretSha256) && keyStatus(key, nowMs) === "active";
  return works ? { key, secretSha256 } : undefined;
}
