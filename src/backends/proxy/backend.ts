import { type Answer, type BodyRules, inspectAnswer, peek } from "../../a2a/answer.ts";
import { answerDuplicate, firstReply, repeatKey } from "../../a2a/duplicate.ts";
import { isActive, isOpen, isTerminal, type TaskState } from "../../a2a/objects.ts";
import { type A2aOperation, taskOperation } from "../../a2a/operation.ts";
import { pushUnsupported } from "../../a2a/push-config.ts";
import { type Reply, reportedTask, taskSummary } from "../../a2a/reply.ts";
import {
  type A2aRequest,
  isPush,
  isSend,
  type ListRequest,
  type SendRequest,
  type TaskRequest,
  taskIdOf,
} from "../../a2a/request.ts";
import { isRejection, RPC_CODES, taskNotFound } from "../../a2a/rpc.ts";
import { askForSummary, askOrConfirmCancel, isUnreadable } from "../../a2a/task-summary.ts";
import type { Audit } from "../../audit/audit.ts";
import { spentInMetadata } from "../../authz/budgets.ts";
import { openTasks } from "../../authz/ownership.ts";
import { KeyWithdrawn, splitOwner } from "../../authz/principal.ts";
import { sendersOf } from "../../authz/task-senders.ts";
import type { Clock } from "../../lib/clock.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import type { MeasuredJson } from "../../lib/json/counter.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import { growReply } from "../../limits/metered-bodies.ts";
import type { Ledger } from "../../store/ledger.ts";
import type { OwnershipStore, TaskRecord, TaskSenders } from "../../store/ownership.ts";
import { retryWhileAway } from "../../store/retry.ts";
import type { Log } from "../../telemetry/log.ts";
import type { A2aBackend, BackendCall } from "../backend.ts";
import { pushHeaders, revocationHeaders } from "../context-headers.ts";
import type { Handler, HandlerCall } from "../handler.ts";
import { listedTask, listTasks } from "../list-tasks.ts";
import { type FinishedTasks, viewOf } from "./finished-tasks.ts";
import { FirstCopy, type RepeatWindow } from "./repeats.ts";
import { ReplyRecorder } from "./reply-recorder.ts";
import { answerWithFallback } from "./stream-fallback.ts";
import { UnnamedTasks } from "./unnamed-tasks.ts";

const MAX_REFRESHED_TASKS = 100;
const READS_AT_ONCE = 8;
const REVOKE_TIMEOUT_MS = 10_000;

type A2aCall = BackendCall<A2aOperation>;

interface Listed {
  /** Absent if the task is gone. */
  written?: JsonObject;
  /** Absent unless `written` is the agent's whole answer. */
  state?: TaskState;
}

export interface ProxyBackendParts {
  handler: Handler;
  ownership: OwnershipStore;
  finishedTasks: FinishedTasks;
  ledger: Ledger;
  /** Absent where a repeat reaches the agent. */
  repeats: RepeatWindow | undefined;
  /** Whether a `unary` handler's reply may name a context of any other caller's. */
  sharesContexts: boolean;
  rules: BodyRules;
  audit: Audit;
  log: Log;
  clock: Clock;
}

/** An agent that answers A2A itself. Its replies pass unchanged, once the ids in them are recorded as the caller's. */
export class ProxyBackend implements A2aBackend {
  readonly #unnamed: UnnamedTasks;
  readonly #id = crypto.randomUUID();

  constructor(private readonly parts: ProxyBackendParts) {
    this.#unnamed = new UnnamedTasks(parts.ownership, parts.audit, (owner, operation) =>
      this.#asRevoker(owner, (call) => this.#request(operation, call)),
    );
  }

  async findDuplicate(sending: A2aCall, scope: unknown): Promise<(() => Promise<Answer>) | undefined> {
    const { repeats, rules, log } = this.parts;
    const { request } = sending.operation;
    if (!repeats || !isSend(request)) return undefined;
    const key = repeatKey(scope, request.params.message);
    const found = await FirstCopy.claim(repeats, key, sending, log);
    if (found instanceof FirstCopy) {
      sending.firstCopy = found;
      return undefined;
    }
    return async () => {
      if (!found.reply) throw new Refusal("ERR_MESSAGE_ALREADY_DELIVERED");
      return answerDuplicate(found.reply, request, rules, (operation) => this.run({ ...sending, operation }));
    };
  }

  async run(call: A2aCall): Promise<Answer> {
    const { ownership, handler, rules } = this.parts;
    const { operation, principal } = call;
    const { request } = operation;
    if (request.method === "ListTasks") return { reply: await this.#list(call, request) };
    if (isSend(request)) return this.#send(call, request);
    if (isPush(request)) throw pushUnsupported();
    // A later list must not be behind what the caller learns now.
    this.parts.finishedTasks.forget(request.params.id);
    const recorder = new ReplyRecorder(
      ownership,
      principal.owner,
      call.call.lifetime,
      undefined,
      await ownership.task(request.params.id),
    );
    const answer = await askOrConfirmCancel(operation, (asked) => handler.answer(asked, rules, handlerCall(call)));
    const checked = await inspectAnswer(answer, (reply) => this.#check(request, recorder, reply));
    if (operation.protocol !== "1.0-rest") return checked;
    // Some agents refuse a subscription in its first event, but HTTP+JSON must show that in the HTTP status.
    const [first, peeked] = await peek(checked);
    return first.errorCode === undefined ? peeked : { reply: first };
  }

  revoke(task: TaskRecord): Promise<boolean> {
    return this.#asRevoker(task.owner, async (call) => {
      let reply = await this.#ask("CancelTask", task, undefined, call);
      if (reply.errorCode === RPC_CODES.TASK_NOT_CANCELABLE) reply = await this.#ask("GetTask", task, 0, call);
      return reply.result.task ? !isOpen(reply.result.task.status.state) : reply.errorCode === RPC_CODES.TASK_NOT_FOUND;
    });
  }

  async readForWebhooks(method: "GetTask" | "SubscribeToTask", task: TaskRecord, lifetime: Lifetime): Promise<Answer> {
    const { ownership, handler, rules } = this.parts;
    const operation = taskOperation(method, { id: task.id, historyLength: method === "GetTask" ? 0 : undefined });
    const answer = await handler.answer(operation, rules, { headers: pushHeaders(task.owner), lifetime });
    const recorder = new ReplyRecorder(ownership, task.owner, lifetime, undefined, task);
    return inspectAnswer(answer, async (reply) => {
      await this.#record(recorder, reply);
      // A last update that reports no amount may have left the report to the task itself, which is read next.
      if (reply.result.task || spentInMetadata(reply.result) !== undefined) await this.#settle(task, reply);
    });
  }

  /** Ends the budget of a task that a request of the sidecar's own shows to have finished. */
  async #settle(task: TaskRecord, { result }: Reply): Promise<void> {
    const state = reportedTask(result)?.status.state;
    if (state && isTerminal(state) && isOpen(task.state))
      await this.parts.ledger.endTask(task.id, { state, spentInMetadata: spentInMetadata(result) });
  }

  async #send(sending: A2aCall, request: SendRequest): Promise<Answer> {
    const { call, principal, operation, firstCopy } = sending;
    const { ownership, handler, rules } = this.parts;
    const sent = request.params.message;
    let { releaseTask } = sending;
    let isFirst = true;
    call.defer(() => {
      releaseTask?.();
      const isUnnamed = isFirst && !sent.taskId && rules.capabilities.openTasks;
      if (isUnnamed && isWithdrawal(call.lifetime.reason)) this.#unnamed.cancelTaskOf(principal.owner, sent);
    });
    const senders = sendersOf(principal);
    if (sent.taskId && senders) await this.#addSenders(sending, sent.taskId, senders);
    if (firstCopy) firstCopy.mayHaveActed = true;
    // A caller that hung up usually sends the message again, and then needs the reply to this copy.
    call.outlastsCaller = firstCopy !== undefined && request.method === "SendMessage";
    const answer = await answerWithFallback(handler, operation, rules, handlerCall(sending)).catch((error: unknown) => {
      if (firstCopy && call.provesUndelivered(error)) firstCopy.mayHaveActed = false;
      throw error;
    });
    const recorder = new ReplyRecorder(ownership, principal.owner, call.lifetime, {
      contextId: sent.contextId,
      senders,
    });
    return inspectAnswer(answer, async (reply) => {
      await this.#check(request, recorder, reply);
      const task = reportedTask(reply.result);
      if (task && rules.capabilities.openTasks) call.taskId = task.id;
      // A continued stream opens with the task as it stood, still waiting for the message that is now in progress.
      const isSnapshot = isFirst && sent.taskId && reply.result.task;
      if (task && !isActive(task.status.state) && !isSnapshot) releaseTask?.();
      else if (task && isFirst && !sent.taskId && answer.events)
        releaseTask = await retryWhileAway(call.lifetime, () => ownership.lockTask(task.id));
      if (firstCopy && isFirst) firstCopy.mayHaveActed = !isRejection(reply.errorCode);
      if (isFirst) firstCopy?.end(firstReply(reply, answer));
      isFirst = false;
    });
  }

  /** Runs before a later message is delivered, because a block that cuts its call off leaves no reply to record. */
  async #addSenders({ principal: { owner } }: A2aCall, id: string, senders: TaskSenders): Promise<void> {
    if (senders.parties.length === 0) return;
    const record = { id, owner, contextId: "", state: "TASK_STATE_UNSPECIFIED", updatedAt: 0 } as const;
    await this.parts.ownership.recordTask(record, senders);
  }

  async #check(request: A2aRequest, recorder: ReplyRecorder, reply: Reply): Promise<void> {
    const { errorCode } = reply;
    // The agent's own words for a missing task must not differ from ours for another caller's (A2A 1.0 §3.3.2).
    if (errorCode === RPC_CODES.TASK_NOT_FOUND && taskIdOf(request)) throw taskNotFound();
    if (
      errorCode === RPC_CODES.VERSION_NOT_SUPPORTED ||
      (errorCode === RPC_CODES.METHOD_NOT_FOUND && isSend(request))
    ) {
      this.parts.log.warn("the agent speaks another version of A2A; set a2a.agent_protocol to the one on its card");
    }
    await this.#record(recorder, reply);
  }

  async #record(recorder: ReplyRecorder, { result }: Reply): Promise<void> {
    const { clock, rules, sharesContexts } = this.parts;
    const { vendorContract } = rules.capabilities;
    // The vendor's handlers name a context after the chain's `task_ref`, which all the agents of one chain present.
    const isShared = (other: string): boolean =>
      vendorContract && (sharesContexts || splitOwner(other)[1] === splitOwner(recorder.owner)[1]);
    if ((await recorder.record(result, clock.now())).every(isShared)) return;
    const hint = vendorContract ? "; if the handler shares one context on purpose, start with --shared-contexts" : "";
    throw new Refusal("ERR_INVALID_AGENT_RESPONSE", null, {
      cause: `the reply names another caller's task or context${hint}`,
    });
  }

  async #request(operation: A2aOperation, call: HandlerCall): Promise<Reply> {
    const { handler, rules } = this.parts;
    const { reply } = await askOrConfirmCancel(operation, (asked) => handler.answer(asked, rules, call));
    if (!reply) throw new Refusal("ERR_INVALID_AGENT_RESPONSE");
    return reply;
  }

  /** Asks the agent about one task on its owner's behalf, and brings our record up to date. */
  async #ask(
    method: TaskRequest["method"],
    task: TaskRecord,
    historyLength: number | undefined,
    call: HandlerCall,
  ): Promise<Reply> {
    const { ownership } = this.parts;
    const reply = await this.#request(taskOperation(method, { id: task.id, historyLength }), call);
    if (reply.errorCode === RPC_CODES.TASK_NOT_FOUND) await ownership.forgetTask(task.id);
    else await this.#record(new ReplyRecorder(ownership, task.owner, call.lifetime, undefined, task), reply);
    await this.#settle(task, reply);
    return reply;
  }

  /** A listed task as the agent writes it, or its summary if that cannot be passed on. */
  async #listed(task: TaskRecord, historyLength: number | undefined, call: HandlerCall): Promise<Listed> {
    const { handler, ownership, rules, log, clock } = this.parts;
    let cause: unknown;
    try {
      const { written, result, errorCode } = await this.#ask("GetTask", task, historyLength, call);
      if (errorCode === RPC_CODES.TASK_NOT_FOUND) return {};
      if (errorCode === undefined) return { written: written as JsonObject, state: result.task?.status.state };
      cause = `the agent answered GetTask with error ${errorCode}`;
    } catch (error) {
      if (!isUnreadable(error)) throw error;
      cause = error.cause;
    }
    log.warn("a task is listed by its summary", { task_id: task.id, cause: messageOf(cause) });
    const summary = await askForSummary(task.id, (asked) => handler.answer(asked, rules, call));
    const recorder = new ReplyRecorder(ownership, task.owner, call.lifetime, undefined, task);
    if (summary && (await recorder.record({ task: summary }, clock.now())).length === 0) return { written: summary };
    return { written: taskSummary({ id: task.id, contextId: task.contextId, status: { state: task.state } }) };
  }

  async #list(listing: A2aCall, request: ListRequest): Promise<Reply> {
    const { ownership, finishedTasks, rules } = this.parts;
    const { memory, principal } = listing;
    const call = handlerCall(listing);
    const view = viewOf(this.#id, call.headers, request.params);
    const read = async (record: TaskRecord): Promise<MeasuredJson | undefined> => {
      const known = finishedTasks.get(record, view);
      if (known) return known;
      const { written, state } = await this.#listed(record, request.params.historyLength, call);
      const task = written && listedTask(written, request.params);
      if (task && state === record.state && isTerminal(state)) finishedTasks.keep(record, view, task);
      return task;
    };
    // A task may have moved on since we last saw it, which changes its place and whether it matches.
    const moving = request.params.pageToken ? [] : await openTasks(ownership, principal.owner, MAX_REFRESHED_TASKS);
    for (let at = 0; at < moving.length; at += READS_AT_ONCE) {
      await Promise.all(moving.slice(at, at + READS_AT_ONCE).map((record) => this.#listed(record, 0, call)));
      memory.reply(0);
    }
    let pageBytes = 0;
    const source = {
      async read(records: readonly TaskRecord[]): Promise<(MeasuredJson | undefined)[]> {
        const tasks = await Promise.all(records.slice(0, READS_AT_ONCE).map(read));
        // Only the agent's large answers have been counted so far, but reused and small tasks fill a page too.
        for (const task of tasks) pageBytes += task?.bytes.length ?? 0;
        await growReply(memory, call.lifetime, pageBytes);
        return tasks;
      },
      bytesRead: () => memory.replyBytes,
    };
    return listTasks(ownership, principal.owner, request, rules.limits, source);
  }

  /** Runs requests that the sidecar makes because `owner` lost access. */
  #asRevoker<T>(owner: string, work: (call: HandlerCall) => Promise<T>): Promise<T> {
    const lifetime = new Lifetime(this.parts.clock).endAfter(REVOKE_TIMEOUT_MS, () => new Refusal("ERR_AGENT_TIMEOUT"));
    return work({ headers: revocationHeaders(owner), lifetime }).finally(() => lifetime.release());
  }
}

function handlerCall({ call, headers, memory }: A2aCall): HandlerCall {
  return { headers, lifetime: call.lifetime, memory };
}

function isWithdrawal(reason: Error | undefined): boolean {
  if (reason instanceof KeyWithdrawn) return true;
  return (
    reason instanceof Refusal &&
    ["ERR_API_KEY_INVALID", "ERR_ACCESS_TOKEN_INVALID", "ERR_ACCESS_DENIED"].includes(reason.code)
  );
}
