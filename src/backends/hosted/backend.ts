import type { Answer, BodyRules } from "../../a2a/answer.ts";
import { idempotencyKey, waitForCopies } from "../../a2a/duplicate.ts";
import { isActive, isOpen, type Message } from "../../a2a/objects.ts";
import { type A2aOperation, sentMessage } from "../../a2a/operation.ts";
import { pushUnsupported } from "../../a2a/push-config.ts";
import { ownReply, type Reply } from "../../a2a/reply.ts";
import {
  isPush,
  isSend,
  isStreaming,
  isWait,
  type ListRequest,
  type SendRequest,
  type TaskRequest,
} from "../../a2a/request.ts";
import { RpcError, taskFinished, taskNotFound } from "../../a2a/rpc.ts";
import { readContext } from "../../client/context.ts";
import type { Call } from "../../http/call.ts";
import { Refusal } from "../../lib/errors.ts";
import { turnForHeavyWork } from "../../lib/event-loop.ts";
import { FREE_BYTES } from "../../limits/memory.ts";
import { StoreFault } from "../../store/database.ts";
import type { Leases } from "../../store/leases.ts";
import type { TaskRecord } from "../../store/ownership.ts";
import { traceIdOf } from "../../telemetry/tracer.ts";
import type { A2aBackend, BackendCall, DeciderCall } from "../backend.ts";
import type { Handler } from "../handler.ts";
import { listTasks } from "../list-tasks.ts";
import { answerDecider, visibleTasks } from "./deciding.ts";
import type { HandlerRuns, Run } from "./handler-runs.ts";
import type { Subscription } from "./subscription.ts";
import { type TaskView, taskReply } from "./task-view.ts";
import type { HostedTasks, Opening, Viewer, Watched } from "./tasks.ts";

type A2aCall = BackendCall<A2aOperation>;

export interface HostedBackendParts {
  tasks: HostedTasks;
  runs: HandlerRuns;
  /** Makes the copies of one message take turns. */
  copies: Leases;
  /** Absent for an agent that only reads events. */
  handler: Handler | undefined;
  rules: BodyRules;
  maxWaitMs: number;
}

/** The A2A server for tasks that live in the sidecar. */
export class HostedBackend implements A2aBackend {
  constructor(private readonly parts: HostedBackendParts) {}

  answerDecider(call: DeciderCall<A2aOperation>): Promise<Answer | undefined> {
    return answerDecider(this.parts.tasks, call).catch(asUndelivered);
  }

  /** A duplicate gets the task that the message first went to. */
  async findDuplicate(call: A2aCall, scope: unknown): Promise<(() => Promise<Answer>) | undefined> {
    const { tasks, copies } = this.parts;
    const { request } = call.operation;
    if (!isSend(request)) return undefined;
    call.idempotencyKey = idempotencyKey(scope, request.params.message);
    call.releaseCopies = await waitForCopies(copies, call.idempotencyKey, call.call);
    const id = await tasks.taskOf(call.idempotencyKey);
    if (!id) return undefined;
    call.releaseCopies();
    return async () => this.#answer(call, request, await tasks.watch(id, senderView(call, request)));
  }

  async check({ principal, operation, memory }: A2aCall): Promise<void> {
    const message = sentMessage(operation) as Message;
    await this.parts.tasks.check(principal, message);
    if (this.parts.handler && !message.taskId) memory.assertMayFork();
  }

  async run(call: A2aCall): Promise<Answer> {
    const { request } = call.operation;
    if (isSend(request)) return this.#answer(call, request, await this.#accept(call, request));
    if (isPush(request)) throw pushUnsupported();
    return request.method === "ListTasks" ? this.#list(call, request) : this.#aboutTask(call, request);
  }

  async revoke({ id }: TaskRecord): Promise<boolean> {
    await this.parts.tasks.cancel(id, "access_withdrawn");
    this.parts.runs.stop(id);
    return true;
  }

  async #list({ memory, principal }: A2aCall, request: ListRequest): Promise<Answer> {
    const { tasks, rules } = this.parts;
    const reading = { memory, bytes: 0 };
    const reply = await listTasks(visibleTasks(tasks, principal), principal.owner, request, rules.limits, {
      read: (records) =>
        tasks.listed(
          records.map(({ id }) => id),
          principal,
          request.params,
          reading,
        ),
      bytesRead: () => reading.bytes,
    });
    memory.reply(reply.bytes.length);
    await tasks.synced();
    return { reply };
  }

  async #aboutTask(about: A2aCall, { id, method, params }: TaskRequest): Promise<Answer> {
    const { tasks, runs } = this.parts;
    const { call, memory } = about;
    if (method === "CancelTask") {
      // A2A 1.0 §3.3.1: canceling twice is the same as canceling once.
      const state = await tasks.cancel(params.id, "caller").catch(asUndelivered);
      if (state !== "TASK_STATE_CANCELED")
        throw state ? new RpcError("TASK_NOT_CANCELABLE", "The task has finished") : taskNotFound();
      runs.stop(params.id);
      return { reply: taskReply(id, await this.#viewWhenRoom(about, params.id, params.historyLength), "bare") };
    }
    const watched = await tasks.watch(params.id, { call, memory, historyLength: () => params.historyLength });
    if (method === "GetTask") return { reply: taskReply(id, watched.view, "bare") };
    if (!isOpen(watched.view.head.status.state)) throw taskFinished();
    return { events: stream(about, watched, isOpen) };
  }

  /** Stores a new message, and starts the handler if the message opens a task. */
  async #accept(sending: A2aCall, request: SendRequest): Promise<Watched> {
    const { memory, principal, caller, operation } = sending;
    const { tasks, runs, handler, rules, maxWaitMs } = this.parts;
    const headers = { ...sending.headers };
    let run: Run | undefined;
    const onOpen =
      handler &&
      ((taskId: string, opening: Opening): void => {
        memory.assertMayFork();
        // Runs take no slot, so each is counted as at least one small body.
        run = {
          taskId,
          opening,
          handler,
          request,
          bytes: operation.bytes.length,
          extensions: operation.extensions,
          headers,
          rules,
          timeoutMs: maxWaitMs,
          memory: memory.fork(FREE_BYTES),
          account: principal.account,
        };
      });
    try {
      const { message } = request.params;
      const incoming = {
        principal,
        message,
        webhook: sending.webhook,
        idempotencyKey: sending.idempotencyKey as Buffer,
        evidence: sending.evidence,
        caller,
        context: {
          traceId: traceIdOf(headers.traceparent),
          traceparent: headers.traceparent,
          tracestate: headers.tracestate,
          ...readContext(headers),
        },
      };
      await turnForHeavyWork(operation.bytes.length);
      // The caller may have lost its access meanwhile.
      sending.call.lifetime.throwIfEnded();
      const watched = await tasks.accept(incoming, senderView(sending, request), onOpen);
      if (run) runs.start(run);
      return watched;
    } catch (error) {
      if (run) runs.abandon(run, error);
      return asUndelivered(error);
    } finally {
      sending.releaseCopies?.();
    }
  }

  async #answer(sending: A2aCall, request: SendRequest, watched: Watched): Promise<Answer> {
    sending.call.taskId = watched.view.head.id;
    if (isStreaming(request)) return { events: stream(sending, watched, isActive) };
    let { view } = watched;
    if (isWait(request) && isActive(view.head.status.state)) {
      sending.memory.reply(0);
      await settles(sending.call, watched.updates).catch(unlessTimeIsUp);
      view =
        (await this.#viewWhenRoom(sending, view.head.id, request.params.configuration?.historyLength).catch(
          unlessTimeIsUp,
        )) ?? view;
    }
    return { reply: taskReply(request.id, view, "member") };
  }

  /** For an answer that cannot be refused any more, because the task has changed. */
  async #viewWhenRoom(
    { call, memory, operation }: A2aCall,
    id: string,
    historyLength: number | undefined,
  ): Promise<TaskView> {
    // The history holds the message that was just sent.
    await turnForHeavyWork(operation.bytes.length);
    const view = (): Promise<TaskView | undefined> =>
      this.parts.tasks.view(id, { call, memory, historyLength: () => historyLength });
    for (;;) {
      const task = await memory.whenRoom(memory.bodyBytes, call.lifetime, view);
      if (task) return task;
    }
  }
}

/** A send that waits reads its history afterwards, and so keeps none in memory meanwhile. */
function senderView({ call, memory }: A2aCall, request: SendRequest): Viewer {
  const waits = !isStreaming(request) && isWait(request);
  return {
    call,
    memory,
    historyLength: ({ status }) => (waits && isActive(status.state) ? 0 : request.params.configuration?.historyLength),
  };
}

/** A change that could not be stored has not reached the agent. One whose commit went unanswered may have. */
function asUndelivered(error: unknown): never {
  if (!(error instanceof Refusal) || error.challenge) throw error;
  const { code, detail, status, retryAfterSeconds, cause } = error;
  if (cause instanceof StoreFault && cause.mayHaveCommitted) throw error;
  throw new Refusal(code, detail, { status, retryAfterSeconds, cause, undelivered: true });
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
  { call, memory, operation }: A2aCall,
  { view, updates }: Watched,
  goesOn: typeof isOpen,
): AsyncGenerator<Reply> {
  const { id } = operation.request;
  let { state } = view.head.status;
  yield taskReply(id, view, "member");
  // The stream may last for hours, and its first event is no longer counted.
  Object.assign(view, { head: undefined, json: undefined });
  while (goesOn(state)) {
    const update = await updates.next(call.lifetime);
    state = update.statusUpdate?.status.state ?? state;
    yield await memory.whenRoom(memory.bodyBytes, call.lifetime, () => {
      const event = ownReply(id, update);
      memory.reply(event.bytes.length);
      return event;
    });
  }
}
