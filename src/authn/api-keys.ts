import { randomBytes } from "node:crypto";
import * as z from "zod";
import { KEY_NAME } from "../authz/rules.ts";
import { equalSecrets } from "../client/pairing.ts";
import { sha256 } from "../identity/keys.ts";

export const SCOPES = ["send", "read", "approve"] as const;
export type Scope = (typeof SCOPES)[number];

export const apiKeySchema = z.strictObject({
  /** Random, and kept through rotation. Tasks belong to it, so a new key under an old name inherits nothing. */
  id: z.string().regex(/^[0-9a-f]{16}$/),
  name: z.string().regex(KEY_NAME),
  sha256: z.string().length(64),
  scopes: z.array(z.enum(SCOPES)),
  class_of_action: z.string().optional(),
  /** Another organization, and the person who answers for the key there. */
  organization: z.strictObject({ name: z.string(), owner: z.string() }).optional(),
  created_at: z.iso.datetime(),
  expires_at: z.iso.datetime().optional(),
  revoked_at: z.iso.datetime().optional(),
});

export type ApiKey = z.output<typeof apiKeySchema>;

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

export function findKey(byId: ReadonlyMap<string, ApiKey>, secret: string, nowMs: number): ApiKey | undefined {
  const key = byId.get(secret.slice(4, 20));
  return key && equalSecrets(sha256(secret), key.sha256) && keyStatus(key, nowMs) === "active" ? key : undefined;
}
