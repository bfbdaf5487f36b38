import { type ApiKey, keyExpiry } from "../authn/api-keys.ts";
import { expiryOf } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import { PresenterRefused, type VerifiedGrant } from "../authority/verifier.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { Refusal } from "../lib/errors.ts";
import { asciiJson } from "../lib/json/text.ts";

interface Common {
  /** The SPIFFE ID, or `key:NAME`. */
  name: string;
  /** What tasks belong to: the name, a space, then the originating tenant or the key's id. */
  owner: string;
  /** What shares of capacity are counted by, because an organization can issue itself any number of names. */
  organization: string;
  /** When its credential runs out, in Unix milliseconds. */
  expiresAt: number;
}

export interface WorkloadPrincipal extends Common {
  grant: VerifiedGrant;
  key?: undefined;
}

export interface KeyPrincipal extends Common {
  key: ApiKey;
  /** Those of the key's class, if it has one. */
  predicates: Predicates | undefined;
  grant?: undefined;
}

/** Someone whose credentials were verified. */
export type Principal = WorkloadPrincipal | KeyPrincipal;

export function workloadPrincipal(grant: VerifiedGrant): WorkloadPrincipal {
  const name = grant.presenter;
  const owner = `${name} ${grant.token.root.tenantId}`;
  return { name, owner, organization: trustDomainOf(name), expiresAt: expiryOf(grant.limits) * 1000, grant };
}

/** Who was verified and then turned away, if that is how a call failed. */
export function refusedPrincipal(failure: unknown): WorkloadPrincipal | undefined {
  return failure instanceof PresenterRefused ? workloadPrincipal(failure.grant) : undefined;
}

export function keyPrincipal(key: ApiKey, predicates: Predicates | undefined, ownDomain: string): KeyPrincipal {
  const name = `key:${key.name}`;
  const organization = key.organization ? `org:${key.organization.name}` : ownDomain;
  return { name, owner: `${name} ${key.id}`, organization, expiresAt: keyExpiry(key), key, predicates };
}

/** A credential is checked when the headers arrive, but its holder decides when the body does, and stores may be slow. */
export function assertUnexpired(caller: Principal, nowMs: number): void {
  if (nowMs < caller.expiresAt) return;
  throw new Refusal(caller.key ? "ERR_API_KEY_INVALID" : "ERR_TOKEN_EXPIRED", "it expired before the agent was called");
}

export function splitOwner(owner: string): [name: string, tenantOrKeyId: string] {
  const space = owner.indexOf(" ");
  return [owner.slice(0, space), owner.slice(space + 1)];
}

function predicatesHeader(predicates: Predicates, include: (name: string) => boolean): string {
  const chosen: Record<string, string> = {};
  for (const [name, value] of predicates) if (include(name)) chosen[name] = value;
  return asciiJson(JSON.stringify(chosen));
}

/** What the agent is told about a chain, over A2A and natively alike. */
export function chainHeaders(grant: VerifiedGrant, taskRef: string | undefined): Record<string, string> {
  const { predicates, relayed } = grant.limits;
  const headers: Record<string, string> = {
    "x-aac-caller": grant.presenter,
    "x-aac-chain": grant.provenance,
    "x-aac-hop-index": String(grant.token.caveats.length),
    "x-aac-originator-tenant-id": grant.token.root.tenantId,
    "x-aac-predicates": predicatesHeader(predicates, (name) => !relayed.has(name)),
    "x-aac-presenter-spiffe-id": grant.presenter,
    "x-aac-presenter-token-id": grant.tokenId,
    "x-aac-relay-predicates": relayed.size > 0 ? predicatesHeader(predicates, (name) => relayed.has(name)) : "{}",
    "x-aac-root-token-id": grant.rootTokenId,
  };
  if (taskRef !== undefined) headers["x-aac-task-ref"] = taskRef;
  return headers;
}

/** The verified context of an A2A call. */
export function contextHeaders(caller: Principal): Record<string, string> {
  if (caller.grant) {
    const headers = chainHeaders(caller.grant, caller.grant.limits.predicates.get("task_ref"));
    headers["x-aac-context-schema"] = "aac.a2a.ingress-context.v1";
    return headers;
  }
  const headers: Record<string, string> = {
    "x-aac-caller": caller.name,
    "x-aac-context-schema": "aac.a2a.key-context.v1",
  };
  if (caller.predicates) headers["x-aac-predicates"] = predicatesHeader(caller.predicates, () => true);
  return headers;
}

/** The context of a `CancelTask` that the sidecar makes because the task's owner lost access. */
export function revocationHeaders(owner: string): Record<string, string> {
  return { "x-aac-caller": splitOwner(owner)[0], "x-aac-context-schema": "aac.a2a.revocation-context.v1" };
}
