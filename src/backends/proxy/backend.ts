import { type Answer, type BodyRules, inspectAnswer } from "../../a2a/answer.ts";
import { isActive, isOpen } from "../../a2a/objects.ts";
import { type Reply, reportedTask } from "../../a2a/reply.ts";
import {
  type A2aRequest,
  type AboutTasks,
  isSend,
  type ListRequest,
  type SendRequest,
  type TaskRequest,
  taskIdOf,
  taskRequest,
} from "../../a2a/request.ts";
import { RPC_CODES, taskNotFound } from "../../a2a/rpc.ts";
import type { Audit } from "../../audit/audit.ts";
import { openTasks, ReplyRecorder, taskBusy } from "../../authz/ownership.ts";
import { revocationHeaders } from "../../authz/principal.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import type { OwnershipStore, TaskRecord } from "../../store/ownership.ts";
import type { Log } from "../../telemetry/log.ts";
import type { Agent, AgentCall } from "../backend.ts";
import type { Handler, HandlerCall } from "../handler.ts";
import { listTasks } from "../list-tasks.ts";
import { answerWithFallback } from "./stream-fallback.ts";
import { UnnamedTasks } from "./unnamed-tasks.ts";

const MAX_REFRESHED_TASKS = 100;
const READS_AT_ONCE = 8;
const REVOKE_TIMEOUT_MS = 10_000;

type OwnCall = Omit<HandlerCall, "bytes">;

export interface GuardedAgentOptions {
  handler: Handler;
  records: OwnershipStore;
  rules: BodyRules;
  audit: Audit;
  log: Log;
  clock: Clock;
}

/** An agent that answers A2A itself. Its replies pass unchanged, once the ids in them are recorded as the caller's. */
export class ProxyBackend implements Agent {
  readonly #unnamed: UnnamedTasks;

  constructor(private readonly options: GuardedAgentOptions) {
    const { records, audit } = options;
    this.#unnamed = new UnnamedTasks({
      records,
      audit,
      ask: (owner, method, params) => asRevoker(owner, (call) => this.#request(method, params, call)),
    });
  }

  async answer(agentCall: AgentCall): Promise<Answer> {
    const { request } = agentCall;
    if (request.method === "ListTasks") return { reply: await this.#list(agentCall, request) };
    if (isSend(request)) return this.#send(agentCall, request);
    const { records } = this.options;
    const known = await records.task(request.params.id);
    const recorder = new ReplyRecorder(records, agentCall.caller.owner, undefined, known);
    return inspectAnswer(await this.#forward(agentCall), (reply) => this.#check(request, recorder, reply));
  }

  revoke(task: TaskRecord): Promise<boolean> {
    return asRevoker(task.owner, async (call) => {
      let reply = await this.#ask("CancelTask", task, undefined, call);
      if (reply.errorCode === RPC_CODES.TASK_NOT_CANCELABLE) reply = await this.#ask("GetTask", task, 0, call);
      return reply.result.task ? !isOpen(reply.result.task.status.state) : reply.errorCode === RPC_CODES.TASK_NOT_FOUND;
    });
  }

  async #send(agentCall: AgentCall, request: SendRequest): Promise<Answer> {
    const { call, caller } = agentCall;
    const { records, rules } = this.options;
    const sent = request.params.message;
    let unlock: (() => void) | undefined;
    const release = (): void => {
      unlock?.();
      unlock = undefined;
    };
    if (sent.taskId) {
      unlock = await records.lockTask(sent.taskId);
      if (!unlock) throw taskBusy();
    }
    let isFirst = true;
    if (rules.profile !== "unary") {
      call.defer(() => {
        release();
        if (isFirst && call.acted && !sent.taskId && isWithdrawal(call.lifetime.reason)) {
          this.#unnamed.cancelTaskOf(caller.owner, sent);
        }
      });
    }
    await agentCall.admitMessage();
    const answer = await this.#forward(agentCall);

    const recorder = new ReplyRecorder(records, caller.owner, sent.contextId);
    return inspectAnswer(answer, async (reply) => {
      await this.#check(request, recorder, reply);
      const task = reportedTask(reply.result);
      // A continued stream opens with the task as it stood, still waiting for the message that is now in progress.
      const isSnapshot = isFirst && sent.taskId && reply.result.task;
      if (task && !isActive(task.status.state) && !isSnapshot) release();
      else if (task && isFirst && !sent.taskId && answer.events) unlock = await records.lockTask(task.id);
      isFirst = false;
    });
  }

  #forward({ call, hold, request, bytes, headers }: AgentCall): Promise<Answer> {
    const { handler, rules } = this.options;
    const { lifetime } = call;
    lifetime.throwIfEnded();
    call.acted = true;
    return answerWithFallback(handler, { bytes, headers, lifetime, hold }, request, rules);
  }

  async #check(request: A2aRequest, recorder: ReplyRecorder, reply: Reply): Promise<void> {
    const { errorCode } = reply;
    // The agent's own words for a missing task must not differ from ours for a foreign one.
    if (errorCode === RPC_CODES.TASK_NOT_FOUND && taskIdOf(request)) throw taskNotFound();
    if (
      errorCode === RPC_CODES.VERSION_NOT_SUPPORTED ||
      (errorCode === RPC_CODES.METHOD_NOT_FOUND && isSend(request))
    ) {
      this.options.log.warn("the agent does not speak A2A 1.0; upgrade it to @a2a-js/sdk or a2a-sdk 1.0 or later");
    }
    await this.#record(recorder, reply);
  }

  async #record(recorder: ReplyRecorder, { result }: Reply): Promise<void> {
    // A plain unary handler may give every caller the same context id, which only its first user can then send.
    if (!(await recorder.record(result, this.options.clock.now())) && this.options.rules.profile !== "unary") {
      throw new Refusal("ERR_INVALID_AGENT_RESPONSE", null, {
        cause: "the reply names another caller's task or context",
      });
    }
  }

  async #request(method: AboutTasks["method"], params: AboutTasks["params"], call: OwnCall): Promise<Reply> {
    const { handler, rules } = this.options;
    const { request, bytes } = taskRequest(method, params);
    const { reply } = await handler.answer({ ...call, bytes }, request, rules);
    if (!reply) throw new Refusal("ERR_INVALID_AGENT_RESPONSE");
    return reply;
  }

  /** Asks the agent about one task on its owner's behalf, and brings our record up to date. */
  async #ask(
    method: TaskRequest["method"],
    task: TaskRecord,
    historyLength: number | undefined,
    call: OwnCall,
  ): Promise<Reply> {
    const { records } = this.options;
    const reply = await this.#request(method, { id: task.id, historyLength }, call);
    if (reply.errorCode === RPC_CODES.TASK_NOT_FOUND) await records.forgetTask(task.id);
    else await this.#record(new ReplyRecorder(records, task.owner, undefined, task), reply);
    return reply;
  }

  async #list({ call, hold, caller: { owner }, headers }: AgentCall, request: ListRequest): Promise<Reply> {
    const { records, rules } = this.options;
    const read = async (
      task: TaskRecord,
      historyLength = request.params.historyLength,
    ): Promise<JsonObject | undefined> => {
      const { written, errorCode } = await this.#ask("GetTask", task, historyLength, {
        headers,
        lifetime: call.lifetime,
        hold,
      });
      if (errorCode === undefined || errorCode === RPC_CODES.TASK_NOT_FOUND) return written as JsonObject | undefined;
      throw new Refusal("ERR_INVALID_AGENT_RESPONSE", null, {
        cause: `the agent answered GetTask with error ${errorCode}`,
      });
    };
    // A task may have moved on since we last saw it, which changes its place and whether it matches.
    const moving = request.params.pageToken ? [] : await openTasks(records, owner, MAX_REFRESHED_TASKS);
    for (let at = 0; at < moving.length; at += READS_AT_ONCE) {
      await Promise.all(moving.slice(at, at + READS_AT_ONCE).map((record) => read(record, 0)));
      hold.reply(0);
    }
    return listTasks(records, owner, request, rules.limits, {
      read: (record) => read(record),
      atOnce: READS_AT_ONCE,
      bytesRead: () => hold.replyBytes,
    });
  }
}

/** Runs requests that the sidecar makes because `owner` lost access. */
async function asRevoker<T>(owner: string, work: (call: OwnCall) => Promise<T>): Promise<T> {
  const lifetime = new Lifetime().endAfter(REVOKE_TIMEOUT_MS, () => new Refusal("ERR_AGENT_TIMEOUT"));
  try {
    return await work({ headers: { ...revocationHeaders(owner), "a2a-version": "1.0" }, lifetime });
  } finally {
    lifetime.release();
  }
}

function isWithdrawal(reason: Error | undefined): boolean {
  return reason instanceof Refusal && (reason.code === "ERR_API_KEY_INVALID" || reason.code === "ERR_ACCESS_DENIED");
}
