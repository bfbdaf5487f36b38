import { type Answer, type BodyRules, inspectAnswer } from "../a2a/answer.ts";
import { isActive, isOpen } from "../a2a/objects.ts";
import { type Reply, reportedTask } from "../a2a/reply.ts";
import { isSend, type ListRequest, type TaskRequest, taskIdOf, taskRequest } from "../a2a/request.ts";
import { RPC_CODES, taskNotFound } from "../a2a/rpc.ts";
import { revocationHeaders } from "../access/caller.ts";
import type { Clock } from "../clock.ts";
import { Refusal } from "../errors.ts";
import type { JsonObject } from "../json/admit.ts";
import { Lifetime } from "../lifetime.ts";
import type { Handler, HandlerCall } from "../transport/handler.ts";
import type { Agent, AgentCall } from "./agent.ts";
import { listTasks, READS_AT_ONCE } from "./list.ts";
import { openTasks, ReplyRecorder, taskBusy } from "./ownership.ts";
import type { OwnerRecords, TaskRecord } from "./records.ts";

const MAX_REFRESHED_TASKS = 100;
const REVOKE_TIMEOUT_MS = 10_000;

export interface GuardedAgentOptions {
  handler: Handler;
  records: OwnerRecords;
  rules: BodyRules;
  clock: Clock;
}

/** An agent that answers A2A itself. Its replies pass unchanged, once the ids in them are recorded as the caller's. */
export class GuardedAgent implements Agent {
  constructor(private readonly options: GuardedAgentOptions) {}

  async answer(agentCall: AgentCall): Promise<Answer> {
    const { call, caller, request, bytes, headers } = agentCall;
    const { handler, records, rules } = this.options;
    if (request.method === "ListTasks") return { reply: await this.#list(agentCall, request) };

    let unlock: (() => void) | undefined;
    const release = (): void => {
      unlock?.();
      unlock = undefined;
    };
    const sent = isSend(request) ? request.params.message : undefined;
    if (sent) {
      if (rules.profile !== "unary") call.defer(release);
      if (sent.taskId) unlock = await records.lockTask(sent.taskId);
      if (sent.taskId && !unlock) throw taskBusy();
      await agentCall.admitMessage();
    }
    call.lifetime.throwIfEnded();
    call.acted = true;
    const answer = await handler.answer({ bytes, headers, lifetime: call.lifetime }, request, rules);

    const recorder = new ReplyRecorder(records, caller.owner, sent?.contextId);
    let lockIsDue = sent !== undefined && !sent.taskId && answer.events !== undefined;
    return inspectAnswer(answer, async (reply) => {
      // The agent's own words for a missing task must not differ from ours for a foreign one.
      if (reply.errorCode === RPC_CODES.TASK_NOT_FOUND && taskIdOf(request)) throw taskNotFound();
      await this.#record(recorder, reply);
      const task = reportedTask(reply.result);
      if (task && !isActive(task.status.state)) release();
      else if (task && lockIsDue) unlock = await records.lockTask(task.id);
      lockIsDue &&= !task;
    });
  }

  async revoke({ id, owner }: TaskRecord): Promise<boolean> {
    const lifetime = new Lifetime().endAfter(REVOKE_TIMEOUT_MS, () => new Refusal("ERR_AGENT_TIMEOUT"));
    const call = { headers: { ...revocationHeaders(owner), "a2a-version": "1.0" }, lifetime };
    try {
      let reply = await this.#ask("CancelTask", { id }, owner, call);
      if (reply.errorCode === RPC_CODES.TASK_NOT_CANCELABLE)
        reply = await this.#ask("GetTask", { id, historyLength: 0 }, owner, call);
      return reply.result.task ? !isOpen(reply.result.task.status.state) : reply.errorCode === RPC_CODES.TASK_NOT_FOUND;
    } finally {
      lifetime.release();
    }
  }

  async #record(recorder: ReplyRecorder, { result }: Reply): Promise<void> {
    // A plain unary handler may give every caller the same context id, which only its first user can then send.
    if (!(await recorder.record(result, this.options.clock.now())) && this.options.rules.profile !== "unary") {
      throw new Refusal("ERR_INVALID_AGENT_RESPONSE", null, {
        cause: "the reply names another caller's task or context",
      });
    }
  }

  /** Asks the agent about one task on its owner's behalf, and brings our record up to date. */
  async #ask(
    method: TaskRequest["method"],
    params: TaskRequest["params"],
    owner: string,
    call: Omit<HandlerCall, "bytes">,
  ): Promise<Reply> {
    const { handler, records, rules } = this.options;
    const { request, bytes } = taskRequest(method, params);
    const { reply } = await handler.answer({ ...call, bytes }, request, rules);
    if (!reply) throw new Refusal("ERR_INVALID_AGENT_RESPONSE");
    if (reply.errorCode === RPC_CODES.TASK_NOT_FOUND) await records.forgetTask(params.id);
    else await this.#record(new ReplyRecorder(records, owner), reply);
    return reply;
  }

  async #list({ call, caller: { owner }, headers }: AgentCall, request: ListRequest): Promise<Reply> {
    const { records, rules } = this.options;
    const read = async (
      { id }: TaskRecord,
      historyLength = request.params.historyLength,
    ): Promise<JsonObject | undefined> => {
      const { written, errorCode } = await this.#ask("GetTask", { id, historyLength }, owner, {
        headers,
        lifetime: call.lifetime,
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
    }
    return listTasks(records, owner, request, rules.limits, (record) => read(record));
  }
}
