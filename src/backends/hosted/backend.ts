import type { Answer, BodyRules } from "../../a2a/answer.ts";
import { isActive, isOpen, type Task } from "../../a2a/objects.ts";
import { ownReply, type Reply } from "../../a2a/reply.ts";
import {
  idempotencyKey,
  isSend,
  isWait,
  type ListRequest,
  type SendRequest,
  type TaskRequest,
} from "../../a2a/request.ts";
import { taskBusy, taskFinished } from "../../authz/ownership.ts";
import { readContext } from "../../client/context.ts";
import type { Call } from "../../http/call.ts";
import { Refusal } from "../../lib/errors.ts";
import { FREE_BYTES, type MemoryReservation } from "../../limits/memory.ts";
import type { HostedTask } from "../../store/hosted-tasks.ts";
import type { OwnershipStore, TaskRecord } from "../../store/ownership.ts";
import type { Agent, AgentCall } from "../backend.ts";
import type { Handler } from "../handler.ts";
import { listTasks } from "../list-tasks.ts";
import type { HandlerRuns, Run } from "./handler-runs.ts";
import type { Subscription } from "./subscription.ts";
import type { Arrival, HostedTasks } from "./tasks.ts";

/** What a handler run costs beside its bodies. Runs take no slot, so this is what bounds the small ones. */
const RUN_BYTES = FREE_BYTES;

export interface HostedAgentOptions {
  tasks: HostedTasks;
  runs: HandlerRuns;
  /** The same as `tasks.records`, unless replicas share who owns each context. */
  records: OwnershipStore;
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
export class HostedBackend implements Agent {
  /** By repeat key, so that copies of a message that arrive together are counted once. */
  readonly #admitting = new Map<string, Promise<void>>();

  constructor(private readonly options: HostedAgentOptions) {}

  async answer(agentCall: AgentCall): Promise<Answer> {
    const { request } = agentCall;
    if (isSend(request)) return this.#send(agentCall, request);
    return request.method === "ListTasks" ? this.#list(agentCall, request) : this.#aboutTask(agentCall, request);
  }

  async #list({ hold, caller }: AgentCall, request: ListRequest): Promise<Answer> {
    const { tasks, rules } = this.options;
    let bytesRead = 0;
    const read = async ({ id }: TaskRecord): Promise<Task | undefined> => {
      hold.assertMayReply();
      const [view, bytes] = tasks.rows.measured(() =>
        tasks.read(() => {
          const task = tasks.rows.get(id);
          return task && tasks.viewNow(task, request.params.historyLength);
        }),
      );
      bytesRead += bytes;
      hold.reply(bytesRead);
      return view;
    };
    const reply = await listTasks(tasks.records, caller.owner, request, rules.limits, {
      read,
      atOnce: 1,
      bytesRead: () => bytesRead,
    });
    hold.reply(reply.bytes.length);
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

  async #aboutTask({ call, hold }: AgentCall, { id, method, params }: TaskRequest): Promise<Answer> {
    const { tasks, runs } = this.options;
    if (method === "SubscribeToTask") {
      const watched = await this.#change(hold, () => {
        const task = tasks.getNow(params.id);
        if (!isOpen(task.status.state)) throw taskFinished();
        return this.#watchNow(call, task, params.historyLength);
      });
      return { events: stream(call, hold, watched, isOpen) };
    }
    const view = (): Promise<Task> =>
      this.#change(hold, () => tasks.viewNow(tasks.getNow(params.id), params.historyLength));
    if (method === "CancelTask") {
      await tasks.change(() => tasks.cancelNow(tasks.getNow(params.id), "caller"));
      runs.stop(params.id);
    }
    const task = await (method === "CancelTask" ? hold.whenRoom(hold.bodyBytes, call.lifetime, view) : view());
    return { reply: ownReply(id, { task }, task) };
  }

  async #send(agentCall: AgentCall, request: SendRequest): Promise<Answer> {
    const { call, hold } = agentCall;
    const { tasks } = this.options;
    const watched = await this.#accept(agentCall, request);
    if (request.method === "SendStreamingMessage") return { events: stream(call, hold, watched, isActive) };
    let { task } = watched;
    if (isWait(request) && isActive(task.status.state)) {
      const view = (historyLength: number | undefined): Task => tasks.viewNow(tasks.getNow(task.id), historyLength);
      hold.reply(0);
      await settles(call, watched.updates).catch(unlessTimeIsUp);
      task =
        (await hold
          .whenRoom(hold.bodyBytes, call.lifetime, () =>
            this.#change(hold, () => view(request.params.configuration?.historyLength)),
          )
          .catch(unlessTimeIsUp)) ?? task;
    }
    return { reply: ownReply(request.id, { task }) };
  }

  /** A repeat gets the task that the message first went to, and causes no work. */
  async #accept(agentCall: AgentCall, request: SendRequest): Promise<Watched> {
    const { call, hold, caller, headers } = agentCall;
    const { tasks, runs, handler, rules, maxWaitMs } = this.options;
    const { message, configuration } = request.params;
    const arrival: Arrival = {
      owner: caller.owner,
      message,
      idempotencyKey: idempotencyKey(caller.owner, message),
      context: { ...readContext(headers) },
      mayApprove: caller.key?.scopes.includes("approve") ?? true,
    };
    if (tasks.read(() => tasks.rows.repeated(arrival.idempotencyKey)) === undefined)
      await this.#admit(agentCall, arrival);
    call.lifetime.throwIfEnded();

    let opening: { id: string; run: Run } | undefined;
    const watched = await tasks
      .change(() => {
        const repeated = tasks.rows.repeated(arrival.idempotencyKey);
        if (!repeated) this.#assertRoomForRun(hold, arrival);
        const { watched, opened } = this.#replyingNow(hold, () => {
          const { task, opened } = repeated
            ? { task: tasks.getNow(repeated), opened: undefined }
            : tasks.acceptNow(arrival, handler !== undefined);
          // A send that waits reads its history afterwards, and keeps none meanwhile.
          const waits = request.method === "SendMessage" && isWait(request) && isActive(task.status.state);
          return { watched: this.#watchNow(call, task, waits ? 0 : configuration?.historyLength), opened };
        });
        if (opened && handler) {
          const [history, bytes] = tasks.rows.measured(() => tasks.turnsNow(opened.earlier));
          const run = { handler, request, message: opened.message, history, headers, rules, timeoutMs: maxWaitMs };
          opening = { id: watched.task.id, run: { ...run, hold: hold.fork(bytes + RUN_BYTES) } };
        }
        return watched;
      })
      .catch((error: unknown) => {
        opening?.run.hold.release();
        if (opening) runs.abandon(opening.id, error);
        throw error;
      });
    call.acted = true;
    if (opening) runs.start(opening.id, opening.run);
    return watched;
  }

  /** Everything that can refuse a new message. Quota comes last, so that a refused one uses none. */
  async #admit({ call, hold, admitMessage }: AgentCall, arrival: Arrival): Promise<void> {
    const { tasks, records } = this.options;
    const { owner, message } = arrival;
    if (message.taskId) {
      const unlock = await tasks.records.lockTask(message.taskId);
      if (!unlock) throw taskBusy();
      call.defer(unlock);
    }
    tasks.read(() => tasks.checkNow(arrival));
    this.#assertRoomForRun(hold, arrival);
    const key = arrival.idempotencyKey.toString("base64");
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

  #assertRoomForRun(hold: MemoryReservation, { message }: Arrival): void {
    if (this.options.handler && !message.taskId) hold.assertMayFork();
  }

  /** Counts what `work` reads as the call's reply. No other call runs between the check and the count. */
  #replyingNow<T>(hold: MemoryReservation, work: () => T): T {
    hold.assertMayReply();
    const [result, bytes] = this.options.tasks.rows.measured(work);
    hold.reply(bytes);
    return result;
  }

  #change<T>(hold: MemoryReservation, work: () => T): Promise<T> {
    return this.options.tasks.change(() => this.#replyingNow(hold, work));
  }

  #watchNow(call: Call, task: HostedTask, historyLength: number | undefined): Watched {
    const [updates, end] = this.options.tasks.subscriptions.add(task.id);
    call.defer(end);
    return { task: this.options.tasks.viewNow(task, historyLength), updates };
  }
}

/** Waits until the task ends or needs its owner. */
async function settles({ lifetime }: Call, updates: Subscription): Promise<void> {
  for (;;) {
    const { statusUpdate } = await updates.next(lifetime);
    if (statusUpdate && !isActive(statusUpdate.status.state)) return;
  }
}

/** When time runs out the caller still gets the task, and so its id. */
function unlessTimeIsUp(error: unknown): undefined {
  if (error instanceof Refusal && (error.code === "ERR_AGENT_TIMEOUT" || error.code === "ERR_SHUTTING_DOWN")) return;
  throw error;
}

async function* stream(
  call: Call,
  hold: MemoryReservation,
  watched: Watched,
  goesOn: typeof isOpen,
): AsyncGenerator<Reply> {
  const { task, updates } = watched;
  let { state } = task.status;
  yield ownReply(call.rpcId, { task });
  // The stream may last for hours, and its first event is no longer counted.
  Object.assign(task, { status: { state }, artifacts: undefined, history: undefined });
  while (goesOn(state)) {
    const update = await updates.next(call.lifetime);
    state = update.statusUpdate?.status.state ?? state;
    yield await hold.whenRoom(hold.bodyBytes, call.lifetime, () => {
      const event = ownReply(call.rpcId, update);
      hold.reply(event.bytes.length);
      return event;
    });
  }
}
