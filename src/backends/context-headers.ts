import type { Operation } from "../a2a/operation.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { VerifiedGrant } from "../authority/verifier.ts";
import { type Principal, splitOwner } from "../authz/principal.ts";
import { asciiJson } from "../lib/json/text.ts";

function predicatesHeader(
  predicates: Predicates | undefined,
  include: (name: string) => boolean,
  amount?: bigint,
): string {
  const chosen: Record<string, string> = {};
  for (const [name, value] of predicates ?? []) if (include(name)) chosen[name] = value;
  if (amount !== undefined) chosen.amount_max = String(amount);
  return asciiJson(JSON.stringify(chosen));
}

/** What the agent is told about a chain, over A2A and natively alike. */
function chainHeaders(
  grant: VerifiedGrant,
  taskRef: string | undefined,
  amount: bigint | undefined,
): Record<string, string> {
  const { predicates, relayed } = grant.limits;
  const headers: Record<string, string> = {
    "x-aac-caller": grant.presenter,
    "x-aac-chain": grant.provenance,
    "x-aac-hop-index": String(grant.token.caveats.length),
    "x-aac-originator-tenant-id": grant.token.root.tenantId,
    "x-aac-predicates": predicatesHeader(predicates, (name) => !relayed.has(name), amount),
    "x-aac-presenter-spiffe-id": grant.presenter,
    "x-aac-presenter-token-id": grant.tokenId,
    "x-aac-relay-predicates": relayed.size > 0 ? predicatesHeader(predicates, (name) => relayed.has(name)) : "{}",
    "x-aac-root-token-id": grant.rootTokenId,
  };
  if (taskRef !== undefined) headers["x-aac-task-ref"] = taskRef;
  if (grant.humanIssuer) headers["x-aac-human-issuer"] = grant.humanIssuer;
  return headers;
}

/** The verified context of a call. `amount` is what the agent may spend, where the ledger decides that. */
export function contextHeaders(
  principal: Principal,
  operation: Operation,
  amount: bigint | undefined,
): Record<string, string> {
  if (principal.grant) {
    if (operation.kind === "native") return chainHeaders(principal.grant, operation.taskRef, amount);
    const headers = chainHeaders(principal.grant, principal.grant.limits.predicates.get("task_ref"), amount);
    headers["x-aac-context-schema"] = "aac.a2a.ingress-context.v1";
    return headers;
  }
  const headers: Record<string, string> = {
    "x-aac-caller": principal.name,
    "x-aac-context-schema": `aac.a2a.${principal.kind}-context.v1`,
  };
  if (principal.person) headers["x-aac-human-issuer"] = principal.person.iss;
  if (principal.predicates || amount !== undefined)
    headers["x-aac-predicates"] = predicatesHeader(principal.predicates, () => true, amount);
  return headers;
}

/** The context of a read that the sidecar makes because the task's owner registered a webhook. */
export function pushHeaders(owner: string): Record<string, string> {
  return { "x-aac-caller": splitOwner(owner)[0], "x-aac-context-schema": "aac.a2a.push-context.v1" };
}

/** The context of a `CancelTask` that the sidecar makes because the task's owner lost access. */
export function revocationHeaders(owner: string): Record<string, string> {
  return { "x-aac-caller": splitOwner(owner)[0], "x-aac-context-schema": "aac.a2a.revocation-context.v1" };
}
