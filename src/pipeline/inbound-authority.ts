import { randomUUID } from "node:crypto";
import { inspectAnswer, onOneLine, peek } from "../a2a/answer.ts";
import { REPEAT_HEADER, sentForIn } from "../a2a/duplicate.ts";
import { isOpen } from "../a2a/objects.ts";
import { isRead, type Operation, sentMessage } from "../a2a/operation.ts";
import { type Reply, reportedTask } from "../a2a/reply.ts";
import { isSend, taskIdOf } from "../a2a/request.ts";
import { grantedAmount } from "../authority/amounts.ts";
import { RECEIPT_HEADER, signSpendReceipt } from "../authority/spend-receipt.ts";
import { amountAt } from "../authz/amount-pointer.ts";
import { chainFunding, classFunding, mentionsSpending, spentInMetadata } from "../authz/budgets.ts";
import { isTransient, keptCaller, orderedHandle } from "../authz/callers.ts";
import type { Principal } from "../authz/principal.ts";
import type { BackendAnswer } from "../backends/backend.ts";
import { contextHeaders } from "../backends/context-headers.ts";
import type { Handled } from "../backends/native/backend.ts";
import type { Decision } from "../backends/native/decision.ts";
import { type Call, HttpCall } from "../http/call.ts";
import { sha256 } from "../identity/keys.ts";
import { unixSeconds } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Budget, Ending } from "../store/budget.ts";
import type { KeptCaller } from "../store/callers.ts";
import { type Admitted, type Funding, MAX_RESERVATIONS } from "../store/ledger-change.ts";
import { retryWhileAway } from "../store/retry.ts";
import type { AgentContext } from "./context.ts";
import { evidenceLost, type MessageEvidence } from "./evidence.ts";

/** The stages of an inbound call that concern its caller's authority: reserving its money, keeping it, and settling. */
export class InboundAuthority {
  readonly caller: KeptCaller;
  /** Set if the ledger has a row for this call. */
  admitted: Admitted | undefined;
  #isNewMessage = false;
  /** Whether the ledger knows what became of the message: its task, or its end. */
  #isPlaced = false;

  constructor(
    private readonly agent: AgentContext,
    private readonly call: Call,
    private readonly principal: Principal,
    private readonly operation: Operation,
  ) {
    const isContinuable = agent.sending !== undefined && sentMessage(operation) !== undefined;
    this.caller = keptCaller(principal, isContinuable, agent.continuationMs, agent.clock.now());
    if (call instanceof HttpCall) this.caller.sentFor = sentForIn(call.request.headers);
  }

  /**
   * For a new message, whose `evidence` is stored along with its money. `own` replaces the caller's money where the agent
   * starts a native chain for itself.
   */
  async reserve({ own, evidence }: { own?: Funding; evidence?: MessageEvidence }): Promise<Admitted | undefined> {
    const { agent, caller, principal, operation } = this;
    const { ledger, callers, sending, rules, timeouts, clock } = agent;
    const { budgets } = rules.capabilities;
    const message = sentMessage(operation);
    const funding = budgets ? (own ?? fundingOf(agent, principal, operation)) : undefined;
    const taskId = message?.taskId || undefined;
    this.#isNewMessage = true;
    if (funding) caller.handle = orderedHandle();
    else if (evidence?.matters) await evidence.keepAhead();
    const mayBringMoney = budgets && (principal.grant !== undefined || funding !== undefined);
    const mentions =
      mayBringMoney && operation.kind === "a2a" && isSend(operation.request) && mentionsSpending(operation.request);
    if (!funding && !taskId && !mentions) {
      if (!sending || (!budgets && !message)) return undefined;
      // Replicas have no scratch store. They keep every caller, so that any of them can tell whom a send is for.
      if (!callers.scratch && !caller.isLimited) return void (await ledger.keep(caller));
      if (isTransient(caller.handle)) return undefined;
      if (callers.scratch && principal.grant) return void callers.scratch.keep(caller, principal.organization);
    }
    const openUntil = taskId ? caller.expiresAt : caller.isLimited ? clock.now() + timeouts.maxWaitMs : 0;
    const admission = { caller, taskId, funding, mentionsSpending: mentions, openUntil };
    this.admitted = await ledger.admit(admission, (tx) => funding && evidence?.keepAheadWithin(tx));
    caller.budgetId = this.admitted.budgetId;
    this.#isPlaced = taskId !== undefined;
    this.call.defer(() => {
      // If this fails, the row closes by itself at `openUntil`.
      if (!this.#isPlaced && caller.isLimited) ledger.closeCall(caller.handle).catch(() => {});
    });
    return this.admitted;
  }

  /** For a repeat. Its sender may have its amount back, unless the first copy came under the same token and reserved it. */
  async reserveNothing(): Promise<void> {
    const { agent, call, principal } = this;
    const { grant } = principal;
    if (!agent.rules.capabilities.budgets || !grant || !grantedAmount(grant.limits)) return;
    // Without the ledger's answer the amount stays taken, and the repeat is still answered.
    const isUnused = await agent.ledger.budgetOfToken(grant.tokenId).then(
      (budget) => budget === undefined,
      () => false,
    );
    if (isUnused && call instanceof HttpCall) call.responseHeaders[REPEAT_HEADER] = "true";
  }

  /** Runs the backend with what the agent is to be told, and settles by what comes of it. */
  async run(backend: (headers: Record<string, string>) => Promise<BackendAnswer>): Promise<BackendAnswer> {
    const { agent, call, caller, principal, operation, admitted } = this;
    const { budgets, hostsTasks } = agent.rules.capabilities;
    const hasMoney =
      admitted?.budgetId !== undefined ||
      (budgets && principal.grant !== undefined) ||
      caller.predicates?.amount_max !== undefined;
    const headers = contextHeaders(principal, operation, budgets && hasMoney ? (admitted?.left ?? 0n) : undefined);
    Object.assign(headers, call.trace);
    if (budgets) {
      agent.callers.serve(call, caller, this.#isNewMessage ? { id: sentMessage(operation)?.messageId } : undefined);
      // OpenTelemetry passes `tracestate` on only beside a `traceparent`.
      call.trace = { traceparent: call.trace.traceparent ?? newTraceparent() };
      headers.traceparent = call.trace.traceparent as string;
      headers.tracestate = `aac=${caller.handle}`;
      if (admitted && !principal.grant) headers["x-aac-call-id"] = caller.id;
    }

    let answer: BackendAnswer;
    try {
      call.lifetime.throwIfEnded();
      call.acted = !isRead(operation);
      // A hosted task is bound to its caller in the transaction that stores it.
      if (hostsTasks && operation.kind === "a2a") this.#isPlaced = true;
      answer = await backend(headers);
    } catch (error) {
      throw await this.#abandon(error);
    }
    return budgets ? this.#settle(answer) : answer;
  }

  /** Work that provably never reached the agent spends nothing. */
  async #abandon(error: unknown): Promise<unknown> {
    const { agent, call, caller, admitted } = this;
    if (!call.provesUndelivered(error)) return this.#keepLimitsIfCutOff().then(() => error);
    if (!admitted) return error;
    this.#isPlaced = true;
    const isUndone = await agent.ledger.undo(caller, admitted).catch(() => false);
    call.acted ||= !isUndone;
    return isUndone ? error : new Refusal("ERR_OUTCOME_WITHHELD", null, { cause: error });
  }

  /** An agent may go on working after its caller hangs up, so that caller's limits count as open for one more wait. */
  async #keepLimitsIfCutOff(): Promise<void> {
    const { agent, call, caller } = this;
    const isCutOff = this.#isNewMessage && !this.#isPlaced && call.lifetime.reason !== undefined;
    if (!isCutOff || !caller.isLimited || !agent.rules.capabilities.budgets) return;
    this.#isPlaced = true;
    // The call is failing already, and a store that is away refuses the agent's sends too.
    await agent.ledger.keepOpen(caller, agent.clock.now() + agent.timeouts.maxWaitMs).catch(() => {});
  }

  async #settle(given: BackendAnswer): Promise<BackendAnswer> {
    if (given.reply) {
      const budgets = await this.#observe(given.reply, given.handled);
      if (budgets.length > 0) await this.#attachReceipt(budgets, given.reply.bytes, given.reply);
      return given;
    }
    let ended: Budget[] = [];
    const answer = await inspectAnswer(given, async (reply) => {
      ended = await this.#observe(reply);
    });
    if (!this.caller.budgetId || !this.principal.grant) return answer;
    // A receipt travels in a header, so the response waits to see whether its first event is also its last.
    const [first, peeked] = await peek(answer);
    await this.#attachReceipt(ended, onOneLine(first.bytes), first);
    return peeked;
  }

  /** Tells the ledger what a reply shows. Gives the budgets of the work, if it shows that the work has ended. */
  async #observe({ result, errorCode }: Reply, handled?: Handled): Promise<Budget[]> {
    const {
      agent: { ledger, sending },
      caller,
      operation,
    } = this;
    const task = reportedTask(result);
    const record = <T>(write: () => Promise<T>): Promise<T> => retryWhileAway(this.call.lifetime, write);
    const isUnplaced = this.#isNewMessage && !this.#isPlaced;
    const openTaskId = task ? isOpen(task.status.state) && task.id : sentMessage(operation)?.taskId;
    if (openTaskId) {
      if (isUnplaced && (this.admitted || (sending && caller.chain)))
        await record(() => ledger.bindTask(caller, openTaskId));
      this.#isPlaced = true;
      const total = spentInMetadata(result);
      if (total) await record(() => ledger.reportSoFar(openTaskId, total));
      return [];
    }
    if (result.artifactUpdate) return [];
    const state = task?.status.state ?? (errorCode === undefined ? "message" : "error");
    const ending = handled ? nativeEnding(handled.decision) : { state, spentInMetadata: spentInMetadata(result) };
    this.#isPlaced = true;
    if (isUnplaced)
      return this.admitted && (caller.budgetId || caller.isLimited)
        ? record(() => ledger.endCall(caller, ending, task?.id))
        : [];
    const isSettledByTask =
      this.agent.rules.capabilities.hostsTasks &&
      !caller.budgetId &&
      operation.kind === "a2a" &&
      !taskIdOf(operation.request);
    return task && !isSettledByTask ? record(() => ledger.endTask(task.id, ending)) : [];
  }

  async #attachReceipt(budgets: readonly Budget[], bytes: Uint8Array, { result }: Reply): Promise<void> {
    const hops = budgets
      .flatMap(({ reservations }) => reservations)
      .flatMap(({ rootTokenId, callerId, requestHash, final }) =>
        rootTokenId && final !== undefined
          ? [{ root_token_id: rootTokenId, token_id: callerId, request_sha256: requestHash, spent: String(final) }]
          : [],
      );
    if (hops.length === 0 || !this.principal.grant || !(this.call instanceof HttpCall)) return;
    const claims = {
      iat: unixSeconds(this.agent.clock),
      state: budgets[0]?.finalState ?? "",
      task_id: reportedTask(result)?.id,
      result_sha256: sha256(bytes, "base64url"),
      hops: hops.slice(0, MAX_RESERVATIONS),
    };
    const { evidence, receipts, self, log } = this.agent;
    const receipt = signSpendReceipt(receipts.signer, claims);
    this.call.responseHeaders[RECEIPT_HEADER] = receipt;
    await evidence?.addReceipt("received", self, claims, receipt).catch((error: unknown) => evidenceLost(log, error));
  }
}

function fundingOf(
  { self, classes, amountPointer, clock }: AgentContext,
  principal: Principal,
  operation: Operation,
): Funding | undefined {
  const money =
    principal.kind === "workload"
      ? chainFunding(principal.grant, self)
      : classFunding(principal.owner, classes.get(principal.classOfAction ?? ""), clock.now());
  const message = sentMessage(operation);
  const exact = message && amountPointer && amountAt(message, amountPointer);
  if (!money?.ceiling && !exact) return undefined;
  return { ceiling: 0n, accounts: [], ...money, exact, requestHash: sha256(operation.bytes, "base64url") };
}

function nativeEnding(decision: Decision): Ending {
  return decision.action === "forward"
    ? { state: "forward", goesOn: true }
    : { state: decision.action, spent: decision.spent };
}

/** A trace of its own for a call that came without one. It is marked as sampled, so that the agent's tracing records it. */
function newTraceparent(): string {
  const random = (randomUUID() + randomUUID()).replaceAll("-", "");
  return `00-${random.slice(0, 32)}-${random.slice(32, 48)}-01`;
}
