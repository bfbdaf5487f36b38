import type { Answer, BodyRules } from "../../a2a/answer.ts";
import { isActive, isOpen, type Task } from "../../a2a/objects.ts";
import { ownReply, type Reply } from "../../a2a/reply.ts";
import { isSend, isWait, repeatKey, type SendRequest, type TaskRequest } from "../../a2a/request.ts";
import { readContext } from "../../agent/context.ts";
import { Refusal } from "../../errors.ts";
import type { Call } from "../../transport/call.ts";
import type { Handler } from "../../transport/handler.ts";
import type { Agent, AgentCall } from "../agent.ts";
import { listTasks } from "../list.ts";
import { taskBusy, taskFinished } from "../ownership.ts";
import type { OwnerRecords, TaskRecord } from "../records.ts";
import type { HandlerRuns } from "./handler-runs.ts";
import type { HostedTask } from "./rows.ts";
import type { Subscription } from "./subscription.ts";
import type { Arrival, HostedTasks } from "./tasks.ts";

export interface HostedAgentOptions {
  tasks: HostedTasks;
  runs: HandlerRuns;
  /** The same as `tasks.records`, unless replicas share who owns each context. */
  records: OwnerRecords;
  /** Absent for an agent that only reads events. */
  handler: Handler | undefined;
  rules: BodyRules;
  maxWaitMs: number;
}

/** A task as it stood at one moment, and everything that happens to it afterwards. */
interface Watched {
  task: Task;
  updates: Subscription;
}

/** The A2A server for tasks that live in the sidecar. */
export class HostedAgent implements Agent {
  /** By repeat key, so that copies of a message that arrive together are counted once. */
  readonly #admitting = new Map<string, Promise<void>>();

  constructor(private readonly options: HostedAgentOptions) {}

  async answer(agentCall: AgentCall): Promise<Answer> {
    const { call, caller, request } = agentCall;
    const { tasks, rules } = this.options;
    if (isSend(request)) return this.#send(agentCall, request);
    if (request.method !== "ListTasks") return this.#aboutTask(call, request);
    const reply = await listTasks(tasks.records, caller.owner, request, rules.limits, async ({ id }) =>
      tasks.read(() => {
        const task = tasks.rows.get(id);
        return task && tasks.viewNow(task, request.params.historyLength);
      }),
    );
    await tasks.change(() => {});
    return { reply };
  }

  async revoke({ id }: TaskRecord): Promise<boolean> {
    const { tasks, runs } = this.options;
    await tasks.change(() => {
      const task = tasks.rows.get(id);
      if (task && isOpen(task.status.state)) tasks.cancelNow(task, "access_withdrawn");
    });
    runs.stop(id);
    return true;
  }

  async #aboutTask(call: Call, { id, method, params }: TaskRequest): Promise<Answer> {
    const { tasks, runs } = this.options;
    if (method === "SubscribeToTask") {
      const watched = await tasks.change(() => {
        const task = tasks.getNow(params.id);
        if (!isOpen(task.status.state)) throw taskFinished();
        return this.#watchNow(call, task, params.historyLength);
      });
      return { events: stream(call, watched, isOpen) };
    }
    const task = await tasks.change(() => {
      const found = tasks.getNow(params.id);
      if (method === "CancelTask") tasks.cancelNow(found, "caller");
      return tasks.viewNow(found, params.historyLength);
    });
    if (method === "CancelTask") runs.stop(params.id);
    return { reply: ownReply(id, { task }, task) };
  }

  async #send(agentCall: AgentCall, request: SendRequest): Promise<Answer> {
    const { call } = agentCall;
    const { tasks } = this.options;
    const watched = await this.#accept(agentCall, request);
    if (request.method === "SendStreamingMessage") return { events: stream(call, watched, isActive) };
    let { task } = watched;
    if (isWait(request) && isActive(task.status.state)) {
      await settles(call, watched.updates);
      task = await tasks.change(() =>
        tasks.viewNow(tasks.getNow(task.id), request.params.configuration?.historyLength),
      );
    }
    return { reply: ownReply(request.id, { task }) };
  }

  /** A repeat gets the task that the message first went to, and causes no work. */
  async #accept(agentCall: AgentCall, request: SendRequest): Promise<Watched> {
    const { call, caller, headers } = agentCall;
    const { tasks, runs, handler, rules, maxWaitMs } = this.options;
    const { message, configuration } = request.params;
    const arrival: Arrival = {
      owner: caller.owner,
      message,
      repeatKey: repeatKey(caller.owner, message),
      context: { ...readContext(headers) },
      mayApprove: caller.key?.scopes.includes("approve") ?? true,
    };
    if (tasks.read(() => tasks.rows.repeated(arrival.repeatKey)) === undefined) await this.#admit(agentCall, arrival);
    call.lifetime.throwIfEnded();

    let openedId: string | undefined;
    const { watched, opened } = await tasks
      .change(() => {
        const repeated = tasks.rows.repeated(arrival.repeatKey);
        const { task, opened } = repeated
          ? { task: tasks.getNow(repeated), opened: undefined }
          : tasks.acceptNow(arrival, handler !== undefined);
        openedId = opened && task.id;
        return { watched: this.#watchNow(call, task, configuration?.historyLength), opened };
      })
      .catch((error: unknown) => {
        if (openedId && handler) runs.abandon(openedId, error);
        throw error;
      });
    call.acted = true;
    if (opened && handler)
      runs.start(watched.task.id, { handler, request, ...opened, headers, rules, timeoutMs: maxWaitMs });
    return watched;
  }

  /** Everything that can refuse a new message. Quota comes last, so that a refused one uses none. */
  async #admit({ call, admitMessage }: AgentCall, arrival: Arrival): Promise<void> {
    const { tasks, records } = this.options;
    const { owner, message } = arrival;
    if (message.taskId) {
      const unlock = await tasks.records.lockTask(message.taskId);
      if (!unlock) throw taskBusy();
      call.defer(unlock);
    }
    tasks.read(() => tasks.checkNow(arrival));
    const key = arrival.repeatKey.toString("base64");
    const admitted = this.#admitting.get(key) ?? admitMessage();
    this.#admitting.set(key, admitted);
    try {
      await admitted;
      if (records === tasks.records || message.taskId || message.contextId) return;
      const contextId = Bun.randomUUIDv7();
      await records.claimContext(owner, contextId);
      arrival.message = { ...message, contextId };
    } finally {
      this.#admitting.delete(key);
    }
  }

  #watchNow(call: Call, task: HostedTask, historyLength: number | undefined): Watched {
    const [updates, end] = this.options.tasks.subscriptions.add(task.id);
    call.defer(end);
    return { task: this.options.tasks.viewNow(task, historyLength), updates };
  }
}

/** Waits until the task ends or needs its owner. When time runs out the caller still gets the task, and so its id. */
async function settles({ lifetime }: Call, updates: Subscription): Promise<void> {
  try {
    for (;;) {
      const { statusUpdate } = await updates.next(lifetime);
      if (statusUpdate && !isActive(statusUpdate.status.state)) return;
    }
  } catch (error) {
    if (!(error instanceof Refusal && (error.code === "ERR_AGENT_TIMEOUT" || error.code === "ERR_SHUTTING_DOWN")))
      throw error;
  }
}

async function* stream(call: Call, { task, updates }: Watched, goesOn: typeof isOpen): AsyncGenerator<Reply> {
  yield ownReply(call.rpcId, { task });
  for (let state = task.status.state; goesOn(state); ) {
    const update = await updates.next(call.lifetime);
    state = update.statusUpdate?.status.state ?? state;
    yield ownReply(call.rpcId, update);
  }
}
