import { inspectAnswer } from "../a2a/answer.ts";
import { repeatScope } from "../a2a/duplicate.ts";
import { forwardedHeaders } from "../a2a/forwarded-headers.ts";
import { type A2aOperation, isMessage, type Operation, sentMessage } from "../a2a/operation.ts";
import { taskIdOf } from "../a2a/request.ts";
import { taskBusy } from "../a2a/rpc.ts";
import { PresenterRefused } from "../authority/verifier.ts";
import { assertUnexpired, type Principal } from "../authz/principal.ts";
import { ChosenContextIds, withPrivateContext } from "../authz/private-contexts.ts";
import type { Backend, BackendAnswer, BackendCall } from "../backends/backend.ts";
import { slowBody } from "../http/body.ts";
import type { HttpCall } from "../http/call.ts";
import { Refusal, UNDELIVERED_HEADER } from "../lib/errors.ts";
import type { ConcurrencyLimit } from "../limits/concurrency.ts";
import { type MemoryReservation, reserveMemory } from "../limits/memory.ts";
import { meterRequest } from "../limits/metered-bodies.ts";
import { chargeMessage } from "../limits/rates.ts";
import type { InboundFacts } from "./audit-events.ts";
import type { AgentContext } from "./context.ts";
import { keepingEvidence, MessageEvidence } from "./evidence.ts";
import { InboundAuthority } from "./inbound-authority.ts";
import { allowWait, checkA2aOperation, checkBodyHash, enforceAccess } from "./inbound-checks.ts";
import { runWithPush, takeWebhook } from "./push.ts";

/** What differs between the ways in. Everything else about a call is the same for all of them. */
export interface InboundRoute<Op extends Operation> {
  kind: Op["kind"];
  slots: ConcurrencyLimit;
  maxConcurrent: number;
  /** How long the request may take to arrive. */
  deadlineMs: number;
  decode(call: HttpCall, principal: Principal): Promise<Op>;
  backend: Backend<Op>;
}

/** An answer, and the memory that it is counted against while it is written. */
export type InboundAnswer = BackendAnswer & { memory?: MemoryReservation };

/** The inbound pipeline: the stages of every call from a caller to the agent, in order. Any stage may throw. */
export async function receive<Op extends Operation>(
  agent: AgentContext,
  route: InboundRoute<Op>,
  call: HttpCall,
): Promise<InboundAnswer> {
  const { authenticator, authorizer, rules } = agent;
  const { backend } = route;

  // Audit. The events are built when the call ends, from whatever the stages below have learned by then.
  const facts: InboundFacts = { kind: route.kind, bodyLimit: rules.limits.maxBytes };
  call.report = (failure) => {
    // The caller's sidecar takes its money back, or sends again, only if the agent provably was not called.
    if (failure && !call.provesUndelivered(failure)) call.responseHeaders[UNDELIVERED_HEADER] = "false";
    else if (failure && (rules.capabilities.budgets || Refusal.from(failure).status === 503))
      call.responseHeaders[UNDELIVERED_HEADER] = "true";
    // A blocked peer has proved who it is, so strangers' refusals must not crowd its events out of the audit.
    if (failure instanceof PresenterRefused) call.isAnonymous = failure.isPastRate;
    return agent.auditEvents.inbound(call, facts, failure);
  };
  call.lifetime.endAfter(route.deadlineMs, () =>
    facts.operation ? new Refusal("ERR_AGENT_TIMEOUT", "a2a.deadline_seconds") : slowBody(),
  );
  call.isAnonymous = true;
  agent.audit.assertWritable();
  authorizer.assertPolicyReadable();

  // Authenticate, from the headers alone.
  const acceptsBearer = route.kind === "a2a" && rules.capabilities.bearerCallers;
  const principal = await (acceptsBearer
    ? authenticator.workloadOrKey(call.request)
    : authenticator.workload(call.request));
  facts.principal = principal;
  call.isAnonymous = false;

  // Authorize, now and whenever the policy changes during the call.
  enforceAccess(agent, call, principal);

  // Take a slot, and memory for the body.
  call.defer(route.slots.take(principal.account, route.maxConcurrent, agent.rateLimits !== undefined));
  const memory = reserveMemory(agent.memory, call, principal.account);
  meterRequest(call, memory);

  // Decode, then check the scope and the ownership of every id that the operation names.
  const operation = await route.decode(call, principal);
  facts.operation = operation;
  checkBodyHash(principal, operation);
  // A decider owns nothing here and brings no work, so the stages below do not apply to it.
  facts.answer = await backend.answerDecider?.({ call, principal, operation, memory });
  if (facts.answer) return { ...facts.answer, memory };
  const context = operation.kind === "a2a" ? await checkA2aOperation(agent, principal, operation, memory) : undefined;
  assertUnexpired(principal, agent.clock.now());
  if (operation.kind === "a2a" && rules.capabilities.openTasks) call.taskId = taskIdOf(operation.request);
  const restartWait = allowWait(agent, call, principal, operation);
  const authority = new InboundAuthority(agent, call, principal, operation);
  const forwarded =
    operation.kind === "a2a" ? forwardedHeaders(call.request.headers, agent.forwardHeaders, rules.capabilities) : {};
  const work: BackendCall<Op> = { caller: authority.caller, headers: forwarded, call, principal, operation, memory };

  await takeWebhook(agent, work);

  // Find a duplicate, or else admit the new message and reserve its money.
  const answerAgain = await backend.findDuplicate?.(work, repeatScope(principal.owner, call.request.headers));
  const evidence = answerAgain ? undefined : MessageEvidence.received(agent, call.request.headers, work);
  // From here on the operation is what the agent will see. Evidence and receipts are about what the caller sent.
  if (context) work.operation = withPrivateContext(work.operation as A2aOperation, context) as Op;
  if (answerAgain) await authority.reserveNothing();
  else if (isMessage(operation)) {
    await admitMessage(agent, backend, work);
    facts.admitted = await authority.reserve({ evidence });
  }

  // Run the backend, and settle the money by its answer.
  const answer = await authority.run(async (headers) => {
    Object.assign(work.headers, headers);
    const given = await runWithPush(agent, work, answerAgain ?? (() => keepingEvidence(evidence, backend.run(work))));
    const mayBePrivate = operation.kind === "a2a" && !rules.capabilities.vendorContract;
    if (!mayBePrivate) return given;
    return new ChosenContextIds(agent.ownership, principal.owner, context).inAnswer(given, rules.limits.maxBytes);
  });
  facts.answer = answer;

  // A stream gets its waiting time anew at each event.
  return { ...(answer.events ? await inspectAnswer(answer, restartWait) : answer), memory };
}

/** Everything that can refuse a new message comes before the count, so that a refused one uses no quota. */
async function admitMessage<Op extends Operation>(
  agent: AgentContext,
  backend: Backend<Op>,
  work: BackendCall<Op>,
): Promise<void> {
  const { call, principal, operation } = work;
  const taskId = sentMessage(operation)?.taskId;
  if (taskId) {
    work.releaseTask = await agent.ownership.lockTask(taskId);
    if (!work.releaseTask) throw taskBusy();
    call.defer(work.releaseTask);
  }
  if (!taskId) agent.authorizer.admitNewWork(principal);
  await backend.check?.(work);
  await agent.storage.admit(agent, work);
  await chargeMessage(agent.rateCounts, agent.rateLimits ?? {}, principal, agent.usage);
  assertUnexpired(principal, agent.clock.now());
}
