import { isOpen, type Message, type Part, type Task, type TaskStatus } from "../../a2a/objects.ts";
import type { Result } from "../../a2a/reply.ts";
import { RpcError, taskNotFound } from "../../a2a/rpc.ts";
import { contextKey } from "../../authz/context-key.ts";
import { taskFinished } from "../../authz/ownership.ts";
import { splitOwner } from "../../authz/principal.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import type { JsonLimits } from "../../lib/json/counter.ts";
import type { EventLog, EventType } from "../../store/events.ts";
import { HostedRows, type HostedTask } from "../../store/hosted-tasks.ts";
import type { SqlOwnershipStore } from "../../store/ownership-sql.ts";
import type { Store } from "../../store/sqlite/database.ts";
import { Author, type Output } from "./authoring.ts";
import { earlierTasks, turnsOf } from "./earlier-turns.ts";
import { type Subscription, Subscriptions } from "./subscription.ts";
import { isOverdue, newWaiting, type Settlement, settlementBy, textOf, type Waiting } from "./waiting.ts";

const MAX_MESSAGES_PER_TASK = 1000;

/** Why a task was canceled, and what its caller then reads. */
const CANCEL_REASONS = {
  caller: undefined,
  access_withdrawn: "The task was canceled, as its caller's access was withdrawn.",
  abandoned: "The task was canceled, as nothing happened to it for a2a.tasks.retention.",
};

type State = TaskStatus["state"];

export interface HostedSettings {
  /** Undefined when it is turned off. */
  label: string | undefined;
  limits: JsonLimits;
  maxOpenPerCaller: number;
}

/** A caller's message, with what the worker is told about who sent it. */
export interface Arrival {
  owner: string;
  message: Message;
  idempotencyKey: Buffer;
  context: JsonObject;
  mayApprove: boolean;
}

export type WorkerReply =
  | { intent: "progress" | "fail"; parts: Part[] }
  | { intent: "ask_caller"; parts: Part[]; approval: boolean; deadlineMs: number }
  | { intent: "complete"; artifacts: Output[] };

/**
 * The life of hosted tasks. Methods ending in `Now` run inside `change`, which puts a change and its events on disk
 * together before anyone hears of either.
 */
export class HostedTasks {
  readonly rows: HostedRows;
  /** One that is added inside `change` hears every later change. */
  readonly subscriptions = new Subscriptions();
  readonly #author = new Author(() => this.settings().label);
  #unpublished: [Subscription, Result[]][] = [];

  constructor(
    private readonly store: Store,
    readonly records: SqlOwnershipStore,
    private readonly events: EventLog,
    private readonly settings: () => HostedSettings,
    private readonly clock: Clock,
  ) {
    this.rows = new HostedRows(store);
    events.historyOf = (ids) => this.turnsNow(ids);
  }

  async change<T>(work: () => T): Promise<T> {
    const unpublished: [Subscription, Result[]][] = [];
    this.#unpublished = unpublished;
    const result = await this.store.durably(work);
    for (const [subscription, updates] of unpublished) subscription.push(updates);
    return result;
  }

  read<T>(work: () => T): T {
    return this.store.read(work);
  }

  getNow(id: string): HostedTask {
    const task = this.rows.get(id);
    if (!task) throw taskNotFound();
    return task;
  }

  viewNow(task: HostedTask, historyLength?: number): Task {
    return this.rows.view(task, this.settings().limits, this.#author.label(), historyLength);
  }

  turnsNow(earlier: readonly string[]): Message[] {
    return turnsOf(this.rows, earlier, this.settings().limits);
  }

  /** Throws if this message would be refused, so that it can be found out before any quota is used. */
  checkNow({ owner, message, mayApprove }: Arrival): { task?: HostedTask; settled?: Settlement } {
    if (!message.taskId) {
      const { maxOpenPerCaller } = this.settings();
      if (this.records.openCountNow(owner) < maxOpenPerCaller) return {};
      const detail = `the caller has a2a.tasks.max_open_per_caller (${maxOpenPerCaller}) tasks open; finish or cancel one`;
      throw new Refusal("ERR_RATE_LIMITED", detail, { retryAfterSeconds: 5 });
    }
    const task = this.getNow(message.taskId);
    if (!isOpen(task.status.state)) throw taskFinished();
    if (task.received >= MAX_MESSAGES_PER_TASK) {
      throw new RpcError("UNSUPPORTED_OPERATION", `A task takes ${MAX_MESSAGES_PER_TASK} messages; start a new one`);
    }
    return { task, settled: settlementBy(message, task, mayApprove, this.clock.now()) };
  }

  /** Opens a task, or adds to the one that the message names. `opened` is what a handler needs to begin. */
  acceptNow(
    arrival: Arrival,
    hasHandler: boolean,
  ): { task: HostedTask; opened?: { message: Message; earlier: string[] } } {
    const { owner, idempotencyKey, context } = arrival;
    const { task: existing, settled } = this.checkNow(arrival);
    const task = existing ?? this.#newTask(owner, arrival.message.contextId, hasHandler);
    const message: Message = { ...arrival.message, role: "ROLE_USER", taskId: task.id, contextId: task.contextId };
    const earlier = !existing && arrival.message.contextId ? earlierTasks(this.records, owner, task.contextId) : [];
    this.rows.addMessage(task.id, message, idempotencyKey);
    task.received++;
    const heard = { messageId: message.messageId, parts: message.parts, metadata: message.metadata, context };
    if (existing) {
      this.#settle(task, settled, heard);
      return { task };
    }
    this.#save(task, []);
    this.#emit("a2a.task.created", task, heard, earlier);
    return { task, opened: { message, earlier } };
  }

  replyNow(id: string, reply: WorkerReply): { task: HostedTask; waitingId?: string } {
    const task = this.rows.get(id);
    if (!task) throw new Refusal("ERR_TASK_NOT_FOUND");
    if (!isOpen(task.status.state)) throw new Refusal("ERR_TASK_TERMINAL", task.status.state);
    if (reply.intent === "complete") {
      task.artifacts = reply.artifacts.map((output) => this.#author.artifact(output));
      this.#close(task, "TASK_STATE_COMPLETED");
    } else if (reply.intent === "ask_caller") {
      return { task, waitingId: this.#ask(task, reply) };
    } else if (reply.intent === "fail") {
      this.failNow(task, "agent_failed", textOf(reply.parts) || "The agent failed the task.", reply.parts);
    } else {
      const message = this.#say(task, reply.parts);
      if (task.waiting.length === 0) this.#move(task, "TASK_STATE_WORKING", message);
    }
    return { task };
  }

  failNow(
    task: HostedTask,
    type: string,
    text: string,
    parts: Part[] = [{ text }],
    state: State = "TASK_STATE_FAILED",
  ): void {
    this.#close(task, state, this.#say(task, [...parts, { data: { error: { type, message: text } } }]));
  }

  /** Canceling twice is the same as canceling once. */
  cancelNow(task: HostedTask, reason: keyof typeof CANCEL_REASONS): void {
    if (task.status.state === "TASK_STATE_CANCELED") return;
    if (!isOpen(task.status.state)) throw new RpcError("TASK_NOT_CANCELABLE", "The task has finished");
    const text = CANCEL_REASONS[reason];
    this.#close(task, "TASK_STATE_CANCELED", text ? this.#say(task, [{ text }]) : undefined);
    this.#emit("a2a.task.canceled", task, { reason });
  }

  /** Denies whatever has passed its deadline, and gives up the tasks that were idle for their whole retention. */
  async expire(): Promise<void> {
    const now = this.clock.now();
    for (;;) {
      const due = this.read(() => this.rows.dueBy(now));
      if (due.length === 0) return;
      await this.change(() => {
        for (const task of due.map((id) => this.getNow(id))) {
          if (task.waiting.length === 0) this.cancelNow(task, "abandoned");
          for (const item of task.waiting.filter((one) => isOverdue(one, now))) this.#deny(task, item);
        }
      });
    }
  }

  /** Fails the tasks whose handler call the last run of the sidecar did not see to its end. They never run again. */
  recover(): Promise<void> {
    return this.change(() => {
      for (const id of this.rows.inHandler()) {
        this.failNow(
          this.getNow(id),
          "outcome_unknown",
          "The sidecar stopped while the agent was working, so the outcome is unknown. It was not run again.",
        );
      }
    });
  }

  #newTask(owner: string, contextId: string | undefined, hasHandler: boolean): HostedTask {
    // Ids that follow the clock keep new rows together, so writing costs the same however many are stored.
    const task: HostedTask = {
      id: Bun.randomUUIDv7(),
      owner,
      contextId: contextId || Bun.randomUUIDv7(),
      received: 0,
      inHandler: hasHandler,
      waiting: [],
      hadApproval: false,
      status: { state: hasHandler ? "TASK_STATE_WORKING" : "TASK_STATE_SUBMITTED", timestamp: this.#timestamp() },
      artifacts: [],
    };
    if (!this.records.claimContextNow(owner, contextKey(task.contextId)))
      throw new RpcError("INVALID_PARAMS", "params.message.contextId: cannot be used");
    return task;
  }

  #ask(task: HostedTask, { parts, approval, deadlineMs }: WorkerReply & { intent: "ask_caller" }): string {
    const item = newWaiting(task, approval ? "approval" : "question", parts, this.clock.now() + deadlineMs);
    task.waiting = [...task.waiting, item];
    this.#move(task, "TASK_STATE_INPUT_REQUIRED", this.#say(task, [...parts, { data: { waiting: task.waiting } }]));
    return item.id;
  }

  #deny(task: HostedTask, { id, kind }: Waiting): void {
    const settled: Settlement = { id, kind, approve: false, expired: true };
    this.#say(task, [{ text: `The ${kind} passed its deadline and was denied.` }, { data: { settled } }]);
    this.#settle(task, settled, { parts: [{ data: { approve: false } }] });
  }

  #settle(task: HostedTask, settled: Settlement | undefined, heard: JsonObject): void {
    task.hadApproval ||= settled?.kind === "approval";
    task.waiting = task.waiting.filter((item) => item.id !== settled?.id);
    if (!settled) this.#save(task, []);
    else if (task.waiting.length === 0) this.#move(task, "TASK_STATE_WORKING");
    else
      this.#move(task, "TASK_STATE_INPUT_REQUIRED", this.#author.message(task, [{ data: { waiting: task.waiting } }]));
    this.#emit("a2a.task.message", task, { ...heard, settled });
  }

  #close(task: HostedTask, state: State, message?: Message): void {
    task.waiting = [];
    task.inHandler = false;
    const artifacts = task.artifacts.map((artifact) => ({
      artifactUpdate: { taskId: task.id, contextId: task.contextId, artifact, lastChunk: true },
    }));
    this.#move(task, state, message, artifacts);
  }

  #move(task: HostedTask, state: State, message?: Message, before: Result[] = []): void {
    task.status = { state, message, timestamp: this.#timestamp() };
    this.#save(task, [
      ...before,
      { statusUpdate: { taskId: task.id, contextId: task.contextId, status: task.status } },
    ]);
  }

  #save(task: HostedTask, updates: Result[]): void {
    const { id, owner, contextId, status } = task;
    this.records.claimContextNow(owner, contextKey(contextId));
    this.records.recordTaskNow({
      id,
      owner,
      contextId,
      state: status.state,
      updatedAt: Date.parse(status.timestamp ?? ""),
    });
    this.rows.put(task);
    for (const subscription of this.subscriptions.of(id)) this.#unpublished.push([subscription, updates]);
  }

  #emit(type: EventType, { id, contextId, status, owner }: HostedTask, more: JsonObject, earlier?: string[]): void {
    const facts = { taskId: id, contextId, state: status.state, caller: splitOwner(owner)[0] };
    this.events.appendNow(type, { ...facts, ...more }, earlier);
  }

  #say(task: HostedTask, parts: Part[]): Message {
    const message = this.#author.message(task, parts);
    this.rows.addMessage(task.id, message);
    return message;
  }

  #timestamp(): string {
    return new Date(this.clock.now()).toISOString();
  }
}
