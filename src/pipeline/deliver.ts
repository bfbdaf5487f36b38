import { inspectAnswer } from "../a2a/answer.ts";
import { SENT_FOR_HEADER } from "../a2a/duplicate.ts";
import type { Message } from "../a2a/objects.ts";
import { type A2aOperation, type NativeOperation, sentMessage } from "../a2a/operation.ts";
import type { Reply } from "../a2a/reply.ts";
import { isWait } from "../a2a/request.ts";
import type { Grant } from "../authority/grant.ts";
import { isPerson } from "../authority/human.ts";
import { type PeerAnswer, timedOut } from "../egress/delivery.ts";
import type { NativeAnswer } from "../egress/native-client.ts";
import { failureBehind, provesNotServed } from "../egress/peer-client.ts";
import type { Call } from "../http/call.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import { Refusal } from "../lib/errors.ts";
import { waitOut } from "../lib/wait-out.ts";
import type { AacDestination, Destination } from "../peers/destination.ts";
import type { AgentContext } from "./context.ts";
import { oneMessageAtATime } from "./external-turns.ts";
import type { OutboundRequest } from "./outbound.ts";
import { settleReceipt, streamSettler, takeBack } from "./outbound-budget.ts";

/** How long an A2A request may wait for its answer, and the setting that says so. */
export function timeoutOf(
  { destinations, rules, timeouts }: AgentContext,
  { destination, operation }: OutboundRequest,
): [ms: number, setting: string] {
  const own = destinations.get(destination)?.timeoutMs;
  const mayWait = rules.capabilities.openTasks && operation.kind === "a2a" && isWait(operation.request);
  const limit: [number, string] = mayWait
    ? [timeouts.maxWaitMs, "a2a.max_wait_seconds"]
    : [timeouts.deadlineMs, "a2a.deadline_seconds"];
  if (own !== undefined) return own <= limit[0] ? [own, "the destination's timeout_ms"] : limit;
  return mayWait || limit[0] < timeouts.dispatchMs
    ? limit
    : [timeouts.dispatchMs, "timeouts.cross_org_dispatch_timeout_seconds"];
}

/** A peer that does not trust a relayed chain needs to add its originator, and not the relay that it already knows. */
function namingOriginator(refusal: Refusal, grant: Grant | undefined, self: SpiffeId): Refusal {
  const originator = grant?.holders[0];
  if (!grant || originator === self || failureBehind(refusal)?.code !== "ERR_UNKNOWN_TENANT_KEY") return refusal;
  const detail = `${refusal.detail} The chain was started by ${originator}, of tenant ${grant.token.root.tenantId}.`;
  return new Refusal(refusal.code, detail, { cause: refusal.cause, undelivered: refusal.undelivered });
}

/** A stock client knows A2A's error for an invalid reply, whichever of the two sidecars found the fault. */
function namingInvalidReply(refusal: Refusal): Refusal {
  const code = "ERR_INVALID_AGENT_RESPONSE";
  if (failureBehind(refusal)?.code !== code) return refusal;
  return new Refusal(code, "the peer's sidecar refused its agent's reply", { cause: refusal.cause });
}

/**
 * Tells the agent whether its message provably was not delivered, and when to try again. The vendor's contract gives
 * a dispatch the status 502, but a stock client on the mirror needs a busy peer's own status in order to back off.
 */
function sayingWhenToResend(refusal: Refusal, { route }: Call): Refusal {
  const failure = failureBehind(refusal);
  if (!failure) return refusal;
  const { code, detail, undelivered, isTransient } = refusal;
  const retryAfterSeconds = failure.retryAfterSeconds ?? (isTransient ? 1 : undefined);
  const passesStatus = route === "mirror" && failure.kind === "rejected" && [429, 503].includes(failure.status ?? 0);
  return new Refusal(code, detail, {
    cause: failure,
    undelivered,
    retryAfterSeconds,
    status: passesStatus ? failure.status : undefined,
    resend: provesNotServed(refusal)
      ? { undelivered: true, retry_after_seconds: isTransient ? retryAfterSeconds : undefined }
      : undefined,
  });
}

/** Makes one attempt at a native delivery, and settles its amount by the peer's receipt. */
export async function deliverNative(
  agent: AgentContext,
  { lifetime, trace: headers }: Call,
  operation: NativeOperation,
  destination: AacDestination,
  grant: Grant,
): Promise<NativeAnswer> {
  const answer = await agent.nativePeers.call({ destination, grant, operation, headers, lifetime });
  await settleReceipt(agent, destination, answer.receipt, answer.reply as Reply);
  return answer;
}

/** The receiver sees all of the agent's callers and people as one caller, and must not take one's message for another's repeat. */
function sentForHeader(
  { issuer }: AgentContext,
  { authority, madeFor }: OutboundRequest,
  { opening }: Grant,
  { messageId }: Message,
): Record<string, string> | undefined {
  const person = opening && isPerson(opening) ? [opening.iss, opening.sub] : undefined;
  const caller = authority.mode === "continue" ? authority.presenterTokenId : madeFor;
  return person || caller ? { [SENT_FOR_HEADER]: issuer.pseudonym([messageId, caller, person]) } : undefined;
}

/** Sends an A2A request, and checks the reply. A task that stays open is then followed. */
export async function deliverRequest(
  agent: AgentContext,
  call: Call,
  request: OutboundRequest<A2aOperation>,
  destination: Destination,
  grant: Grant | undefined,
): Promise<PeerAnswer> {
  const { operation, taskRef } = request;
  const { lifetime } = call;
  const [timeoutMs, setting] = timeoutOf(agent, request);
  const restartWait = (): unknown => lifetime.endAfter(timeoutMs, () => timedOut(setting));
  const audit = (refusal?: Refusal): unknown =>
    grant &&
    call.events.push(
      agent.auditEvents.chain("dispatch", call, grant, { destination: destination.name, task_ref: taskRef }, refusal),
    );
  const message = sentMessage(operation);
  const poller = message && agent.sending?.poller;
  restartWait();
  if (message?.taskId) poller?.answering(destination, message.taskId);
  const headers = { ...call.trace, ...(message && grant && sentForHeader(agent, request, grant, message)) };
  const peerCall = { destination, grant, operation, headers, lifetime };
  const answer = await oneMessageAtATime(agent, call, peerCall, () =>
    waitOut(lifetime, () => agent.peers.call(peerCall)),
  ).catch(async (error: unknown) => {
    if (grant && message && failureBehind(error)?.isRepeat) await takeBack(agent, grant);
    const refusal = sayingWhenToResend(namingOriginator(Refusal.from(error), grant, agent.self), call);
    audit(refusal);
    throw call.route === "mirror" ? namingInvalidReply(refusal) : refusal;
  });
  audit();
  if (grant && message && answer.isRepeat) await takeBack(agent, grant);
  if (answer.reply) answer.spent = await settleReceipt(agent, destination, answer.receipt, answer.reply);
  const settleStream =
    answer.events && grant && streamSettler(agent, { destination, grant, operation, lifetime }, answer);
  const inspect = async (reply: Reply): Promise<void> => {
    if (answer.events) restartWait();
    await settleStream?.(reply);
    await poller?.follow(destination, grant, reply.result, call.lifetime);
  };
  return inspectAnswer(answer, inspect, (error) => (lifetime.reason instanceof Refusal ? lifetime.reason : error));
}
