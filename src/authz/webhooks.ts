import type { A2aOperation } from "../a2a/operation.ts";
import type { PushConfig, Webhook } from "../a2a/push-config.ts";
import { taskIdOf } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import { sha256 } from "../identity/keys.ts";
import type { Authorizer } from "./authorizer.ts";
import { secretExpiry } from "./key-secrets.ts";
import { assertScope, type Principal, splitOwner } from "./principal.ts";

/** Turns the config that a caller gave into a webhook. Throws unless notifications may go there (A2A 1.0 §13.2). */
export function admitWebhook(
  allowedOrigins: ReadonlySet<string>,
  principal: Principal,
  { request, protocol }: A2aOperation,
  { id, taskId, url: given, token, authentication }: PushConfig,
): Webhook {
  // Notifications show the task, so a caller that may only send cannot have them.
  assertScope(principal, "read", "a push config");
  const url = /^https?:\/\/[!-~]+$/i.test(given) ? URL.parse(given) : undefined;
  if (!url || url.username || url.password || !allowedOrigins.has(url.origin)) {
    const advice =
      "give one without a user name, on an origin that this agent's operator lists in a2a.push.allowed_origins";
    throw new RpcError("INVALID_PARAMS", `The push config's url is not allowed; ${advice}`);
  }
  const named = taskIdOf(request);
  if (taskId && named && taskId !== named)
    throw new RpcError("INVALID_PARAMS", "The push config's taskId is not the message's; leave it out");
  // Clients repeat their config in every message, so its default id must not change. In A2A 0.3 that is the task's id.
  const defaultId = protocol === "0.3" ? (named ?? "") : sha256(url.href).slice(0, 32);
  return {
    config: { id: id || defaultId, url: url.href, token: token || undefined, authentication },
    protocol: protocol === "0.3" ? "0.3" : "1.0",
    keyHash: principal.kind === "key" ? principal.secretSha256 : undefined,
    workloadKey: principal.grant?.presenterKey?.fingerprint,
  };
}

/** Whether a webhook's owner could still read its task. Whoever stole a key may have registered it, so it ends with that key. */
export function mayNotify(authorizer: Authorizer, owner: string, webhook: Webhook, nowMs: number): boolean {
  const { keyHash, workloadKey } = webhook;
  const [name, keyId] = splitOwner(owner);
  if (!authorizer.admitsOwner(owner) || (workloadKey && authorizer.isKeyWithdrawn(name, workloadKey))) return false;
  if (keyHash === undefined) return true;
  const key = authorizer.keysById.get(keyId);
  return nowMs < secretExpiry(key, keyHash) && !(key?.expires_at && Date.parse(key.expires_at) <= nowMs);
}
