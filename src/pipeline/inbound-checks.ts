import { type A2aOperation, isRead, type Operation } from "../a2a/operation.ts";
import { isSend, isStreaming, isWait } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import { isLoop } from "../authority/grant.ts";
import { checkLinks } from "../authz/links.ts";
import { checkOwnership } from "../authz/ownership.ts";
import { assertScope, type Principal } from "../authz/principal.ts";
import type { ContextNames } from "../authz/private-contexts.ts";
import type { Call } from "../http/call.ts";
import { sha256 } from "../identity/keys.ts";
import { Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import type { AgentContext } from "./context.ts";

/** A hosted task is handed back this much early, so that a sender with the same limit still learns its id. */
const HOSTED_MARGIN_MS = 1000;

/** Admits the caller, and ends the call if that no longer holds after a change of the policy. */
export function enforceAccess({ revocation, authorizer, clock }: AgentContext, call: Call, principal: Principal): void {
  revocation.enforce(call, authorizer, (current) => {
    current.admit(principal);
    const expiry = current.expiryOf(principal);
    if (expiry === principal.expiresAt) return;
    // The key was rotated with an overlap, so the call may go on only until the old secret stops working.
    principal.expiresAt = expiry;
    const overlap = new Lifetime(clock).endAfter(expiry - clock.now(), () => new Refusal(principal.expiredCode));
    overlap.onEnd((reason) => call.lifetime.end(reason));
    call.defer(() => overlap.release());
  });
}

/** The proof of a vendor's sidecar names no body, and is accepted without. */
export function checkBodyHash({ grant }: Principal, operation: Operation): void {
  if (grant?.bodyHash === undefined) return;
  const ofTranslated = operation.kind === "a2a" ? operation.sentBodyHash : undefined;
  if (grant.bodyHash !== (ofTranslated ?? sha256(operation.bytes, "base64url")))
    throw new Refusal("ERR_DPOP_BODY_MISMATCH");
}

/** Resolves to the names of the operation's context, if the agent knows that under a private id. */
export async function checkA2aOperation(
  agent: AgentContext,
  principal: Principal,
  operation: A2aOperation,
  memory: MemoryReservation,
): Promise<ContextNames | undefined> {
  const { capabilities } = agent.rules;
  const { request } = operation;
  const { grant } = principal;
  assertScope(principal, isRead(operation) ? "read" : "send", request.method);
  if (grant && capabilities.openTasks && isSend(request) && isLoop(grant, agent.maxDelegationDepth)) {
    const reason = "This is a delegation loop: the chain repeats a step, or is deeper than a2a.max_delegation_depth";
    throw new RpcError("UNSUPPORTED_OPERATION", reason);
  }
  // A2A 1.0 §3.3.4: an operation is refused if the card does not declare its capability.
  if (isStreaming(request) && !agent.declaresStreaming)
    throw new RpcError("UNSUPPORTED_OPERATION", "Streaming is not supported");
  if (isSend(request)) checkLinks(request.params.message, agent.allowedUrlOrigins);
  // A caller that is out of memory may still cancel, since that is how it makes room.
  if (request.method !== "CancelTask") memory.assertMayReply();
  return checkOwnership(agent.ownership, principal.owner, request, capabilities);
}

/**
 * Gives a blocking send or a stream `max_wait_seconds`, but no longer than the caller's credential lasts. Returns the
 * function that starts that time again.
 */
export function allowWait(
  { rules, timeouts, clock }: AgentContext,
  call: Call,
  principal: Principal,
  operation: Operation,
): () => void {
  if (operation.kind !== "a2a" || !rules.capabilities.openTasks || !isWait(operation.request)) return () => {};
  const { maxWaitMs } = timeouts;
  const isHostedSend = rules.capabilities.hostsTasks && !isStreaming(operation.request);
  const waitMs = isHostedSend ? Math.max(maxWaitMs - HOSTED_MARGIN_MS, maxWaitMs / 2) : maxWaitMs;
  call.isOpenEnded ||= isHostedSend;
  const start = (): void => {
    const credentialMs = principal.expiresAt - clock.now();
    call.lifetime.endAfter(Math.min(waitMs, credentialMs), () =>
      waitMs < credentialMs
        ? new Refusal("ERR_AGENT_TIMEOUT", "a2a.max_wait_seconds")
        : new Refusal(principal.expiredCode, "it expired during the call, so the agent may have acted"),
    );
  };
  start();
  return start;
}
