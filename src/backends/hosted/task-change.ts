import { isOpen, type Message, type Part, type Task, type TaskStatus } from "../../a2a/objects.ts";
import type { Webhook } from "../../a2a/push-config.ts";
import type { Result } from "../../a2a/reply.ts";
import { RpcError, taskFinished, taskNotFound } from "../../a2a/rpc.ts";
import { isTransient } from "../../authz/callers.ts";
import { contextKey } from "../../authz/context-key.ts";
import { listsDecider } from "../../authz/deciders.ts";
import { type Principal, splitOwner } from "../../authz/principal.ts";
import { originOf } from "../../authz/relayed-verdict.ts";
import { sendersOf } from "../../authz/task-senders.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import type { JsonLimits, MeasuredJson } from "../../lib/json/counter.ts";
import { parseExact } from "../../lib/json/exact.ts";
import type { UsageMonitor } from "../../limits/usage.ts";
import type { Ending } from "../../store/budget.ts";
import type { KeptCaller } from "../../store/callers.ts";
import type { Transaction } from "../../store/database.ts";
import { DeciderRows } from "../../store/deciders.ts";
import type { EventLog, EventType } from "../../store/events.ts";
import type { EvidenceEntry } from "../../store/evidence.ts";
import type { HostedTask, HostedTaskRows, TaskText, Waiting } from "../../store/hosted-tasks.ts";
import type { LedgerChange } from "../../store/ledger-change.ts";
import type { TaskRecord, TaskSenders } from "../../store/ownership.ts";
import type { OwnershipRows } from "../../store/ownership-rows.ts";
import type { PushStore } from "../../store/push.ts";
import { Author, type Output } from "./authoring.ts";
import { earlierTasks } from "./earlier-turns.ts";
import { type TaskView, taskJson } from "./task-view.ts";
import { isOverdue, MAX_WAITING, newWaiting, type Settlement, settlementBy, textOf } from "./waiting.ts";

const MAX_MESSAGES_PER_TASK = 1000;
const TIME_TO_ACT_MS = 60_000;

/** Why a task was canceled, and what its caller then reads. */
const CANCEL_REASONS = {
  caller: "The task was canceled by its caller.",
  operator: "The task was canceled by the agent's operator.",
  access_withdrawn: "The task was canceled, as its caller's access was withdrawn.",
  abandoned: "The task was canceled, as nothing happened to it for a2a.tasks.retention.",
};

export type CancelReason = keyof typeof CANCEL_REASONS;
type State = TaskStatus["state"];

export interface HostedSettings {
  /** Undefined when it is turned off. */
  label: string | undefined;
  limits: JsonLimits;
  maxOpenPerCaller: number;
  usage: UsageMonitor;
}

/** A caller's message, with what the worker is told about who sent it. */
export interface Incoming {
  principal: Principal;
  message: Message;
  webhook?: Webhook;
  idempotencyKey: Buffer;
  evidence?: EvidenceEntry;
  caller?: KeptCaller;
  context: JsonObject;
}

/** What the agent says that it spent, as it ends a task. */
export type Report = Pick<Ending, "spent" | "spentInMetadata">;

export type WorkerReply =
  | { intent: "progress" | "fail"; parts: Part[]; report?: Report }
  | { intent: "ask_caller"; parts: Part[]; approval: boolean; deciders?: string[]; deadlineMs: number }
  | { intent: "complete"; artifacts: Output[]; report?: Report };

/** How a handler's call ended: with a reply, with a failure, or with 202, after which it uses the reply route. */
export type Conclusion = WorkerReply | TaskFailure | undefined;

/** What an event says beyond the facts of its task. `messageKey` is in hex, so that all of it can be kept as JSON. */
type News = JsonObject & { earlier?: string[]; messageKey?: string };

/** How an approval ended. */
export interface EndedApproval {
  taskId: string;
  requester: string;
  approval: Waiting;
  settled: Settlement;
  /** The caller who gave the verdict, unless that was the operator or the deadline. */
  decider: Principal | undefined;
}

/** What a transaction on hosted tasks works with. */
export interface TaskTables {
  tx: Transaction;
  rows: HostedTaskRows;
  ownership: OwnershipRows;
  events: EventLog;
  ledger: LedgerChange;
  /** Absent while push is off. */
  push: PushStore | undefined;
}

function recordOf({ id, owner, contextId, status }: HostedTask): TaskRecord {
  return { id, owner, contextId, state: status.state, updatedAt: Date.parse(status.timestamp ?? "") };
}

/** The state machine of a hosted task, within one transaction. A change and its events are stored together. */
export class TaskChange {
  readonly rows: HostedTaskRows;
  /** The approvals that this change has ended. */
  readonly verdicts: EndedApproval[] = [];
  /** The bytes that this change has stored, by the owner of their task. */
  readonly stored = new Map<string, number>();
  readonly #author: Author;

  constructor(
    readonly tables: TaskTables,
    private readonly settings: HostedSettings,
    private readonly nowMs: number,
    /** Told of each update that the task's streams are to carry. */
    private readonly onUpdate: (taskId: string, updates: Result[]) => unknown,
  ) {
    this.rows = tables.rows;
    this.#author = new Author(settings.label);
  }

  /** Counts for a task's owner the rows that were written since the last call, and `moreBytes`. */
  count({ owner }: HostedTask, moreBytes = 0): void {
    this.stored.set(owner, (this.stored.get(owner) ?? 0) + this.rows.bytesWritten + moreBytes);
    this.rows.bytesWritten = 0;
  }

  async get(id: string): Promise<HostedTask> {
    const task = await this.rows.get(id);
    if (!task) throw taskNotFound();
    return task;
  }

  /** A task as its owner sees it. */
  async view(task: HostedTask, historyLength?: number): Promise<TaskView> {
    const head = this.#head(task);
    const given = { id: task.id, head: JSON.stringify(head) };
    return { head, json: (await taskJson(this.rows, this.settings.limits, given, historyLength)).bytes };
  }

  /** Like `view`, for a page of tasks. */
  listed({ id, contextId, status, artifacts, messages }: TaskText, historyLength?: number): Promise<MeasuredJson> {
    const label = this.#author.label();
    const optional = `${artifacts === "[]" ? "" : `,"artifacts":${artifacts}`}${label ? `,"metadata":${JSON.stringify(label)}` : ""}`;
    const head = `{"id":"${id}","contextId":${JSON.stringify(contextId)},"status":${status}${optional}}`;
    return taskJson(this.rows, this.settings.limits, { id, head, known: messages }, historyLength);
  }

  /** Throws if this message would be refused. Otherwise gives the task that it names, and what it settles there. */
  async check({
    principal,
    message,
  }: Pick<Incoming, "principal" | "message">): Promise<{ task?: HostedTask; settled?: Settlement }> {
    if (!message.taskId) {
      const { maxOpenPerCaller, usage } = this.settings;
      const used = (await this.tables.ownership.openCount(principal.owner)) + 1;
      if (used <= maxOpenPerCaller) {
        usage.note({ name: "open_tasks", used, limit: maxOpenPerCaller, holder: `of ${principal.name}` });
        return {};
      }
      const detail = `the caller has a2a.tasks.max_open_per_caller (${maxOpenPerCaller}) tasks open; finish or cancel one`;
      throw new Refusal("ERR_RATE_LIMITED", detail, { retryAfterSeconds: 5 });
    }
    const task = await this.get(message.taskId);
    // A2A 1.0 §3.1.1: a task in a terminal state takes no more messages.
    if (!isOpen(task.status.state)) throw taskFinished();
    const holder = `of task ${task.id}`;
    this.settings.usage.note({ name: "task_messages", used: task.received, limit: MAX_MESSAGES_PER_TASK, holder });
    if (task.received >= MAX_MESSAGES_PER_TASK) {
      throw new RpcError("UNSUPPORTED_OPERATION", `A task takes ${MAX_MESSAGES_PER_TASK} messages; start a new one`);
    }
    return { task, settled: settlementBy(message, task, principal, this.nowMs, (item) => !item.deciders) };
  }

  /** The approvals of a task that are waiting for the verdict of this caller, or of the operator. */
  approvalsFor(task: HostedTask, name: string): Waiting[] {
    return task.waiting.filter((item) => !isOverdue(item, this.nowMs) && listsDecider(task, item, name));
  }

  /** Applies the verdict in a decider's message on one of `approvals`, and drops the rest of that message. */
  async decideBy(task: HostedTask, principal: Principal, message: Message, approvals: Waiting[]): Promise<void> {
    const settled =
      approvals.length > 0 && settlementBy(message, task, principal, this.nowMs, (item) => approvals.includes(item));
    if (!settled) throw taskNotFound();
    await this.decide(task, settled, principal);
  }

  /** Applies the verdict of someone other than the owner. Its event has no context, as the work is still the owner's. */
  async decide(task: HostedTask, settled: Settlement, decider?: Principal): Promise<void> {
    const text = `The approval was ${settled.approve ? "given" : "denied"} by ${settled.by}.`;
    await this.#say(task, [{ text }, { data: { settled } }]);
    await this.#settle(task, settled, { parts: [{ data: { approve: settled.approve } }] }, decider);
  }

  /** Opens a task, or adds to the one that the message names. `opened` is what a handler needs to begin. */
  async accept(
    incoming: Incoming,
    hasHandler: boolean,
  ): Promise<{ task: HostedTask; opened?: { message: Message; earlier: string[] } }> {
    const {
      principal: { owner },
      message: given,
      webhook,
      idempotencyKey,
      context,
    } = incoming;
    const { task: existing, settled } = await this.check(incoming);
    const task = existing ?? this.#newTask(incoming.principal, given.contextId, hasHandler);
    const message: Message = { ...given, role: "ROLE_USER", taskId: task.id, contextId: task.contextId };
    const isLarge = await this.rows.addMessage(task.id, message, idempotencyKey);
    task.received++;
    const content = isLarge
      ? { messageKey: idempotencyKey.toString("hex") }
      : { parts: message.parts, metadata: message.metadata };
    const heard = { messageId: message.messageId, ...content, context };
    const { tx, push } = this.tables;
    if (webhook && push) {
      const first = existing ? undefined : this.#head(task);
      await push.webhooks.add(tx, { owner, taskId: task.id, webhook, first });
    }
    const senders = sendersOf(incoming.principal);
    if (existing) {
      if (senders) await this.tables.ownership.recordTask(recordOf(task), senders);
      await this.#settle(task, settled, heard, incoming.principal);
      return { task };
    }
    const earlier = given.contextId ? await earlierTasks(this.tables.ownership, owner, task.contextId) : [];
    // While no worker can know of the task, a handler that is never reached proves that nothing was done.
    if (hasHandler) task.unannounced = JSON.stringify({ ...heard, earlier });
    if (!(await this.#save(task, [], senders)))
      throw new RpcError("INVALID_PARAMS", "params.message.contextId: cannot be used");
    const { caller } = incoming;
    if (caller && (caller.budgetId || !isTransient(caller.handle))) await this.tables.ledger.bindTask(caller, task.id);
    if (!hasHandler) await this.#emit("a2a.task.created", task, { ...heard, earlier });
    return { task, opened: { message, earlier } };
  }

  /** Applies the end of the handler's call to an open task. */
  async conclude(task: HostedTask, conclusion: Conclusion): Promise<void> {
    if (!conclusion) {
      await this.#announce(task);
      await this.rows.put({ ...task, inHandler: false });
    } else if ("intent" in conclusion) {
      await this.reply(task, conclusion);
    } else if (conclusion.ifUnannounced && task.unannounced) {
      await this.rows.forgetRepeats(task.id);
      await this.fail(task, conclusion.ifUnannounced);
    } else await this.fail(task, conclusion);
  }

  /** Applies a worker's reply to an open task. Gives the id of what it asked, if it asked something. */
  async reply(task: HostedTask, reply: WorkerReply): Promise<string | undefined> {
    if (reply.intent === "ask_caller") return this.#ask(task, reply);
    if (reply.intent === "complete") {
      task.artifacts = reply.artifacts.map((output) => this.#author.artifact(output));
      await this.#close(task, "TASK_STATE_COMPLETED", undefined, reply.report);
    } else if (reply.intent === "fail") {
      await this.fail(task, {
        type: "agent_failed",
        text: textOf(reply.parts) || "The agent failed the task.",
        parts: reply.parts,
        report: reply.report,
      });
    } else {
      const message = await this.#say(task, reply.parts);
      if (task.waiting.length === 0) await this.#move(task, "TASK_STATE_WORKING", message);
    }
    return undefined;
  }

  async fail(
    task: HostedTask,
    { type, text, parts = [{ text }], state = "TASK_STATE_FAILED", report }: TaskFailure,
  ): Promise<void> {
    await this.#close(
      task,
      state,
      await this.#say(task, [...parts, { data: { error: { type, message: text } } }]),
      report,
    );
  }

  async cancel(task: HostedTask, reason: CancelReason): Promise<void> {
    const parts = [{ text: CANCEL_REASONS[reason] }, { data: { canceled: { reason } } }];
    await this.#close(task, "TASK_STATE_CANCELED", await this.#say(task, parts));
    await this.#emit("a2a.task.canceled", task, { reason });
  }

  /** Denies a question or an approval that has passed its deadline. */
  async deny(task: HostedTask, { id, kind }: Waiting): Promise<void> {
    const settled: Settlement = { id, kind, approve: false, expired: true };
    await this.#say(task, [{ text: `The ${kind} passed its deadline and was denied.` }, { data: { settled } }]);
    await this.#settle(task, settled, { parts: [{ data: { approve: false } }] });
  }

  #head({ id, contextId, status, artifacts }: HostedTask): Task {
    const metadata = this.#author.label();
    return { id, contextId, status, artifacts: artifacts.length > 0 ? artifacts : undefined, metadata };
  }

  #newTask({ owner, grant }: Principal, contextId: string | undefined, hasHandler: boolean): HostedTask {
    // Ids that follow the clock keep new rows together, so writing costs the same however many are stored.
    return {
      id: Bun.randomUUIDv7(),
      owner,
      contextId: contextId || Bun.randomUUIDv7(),
      received: 0,
      inHandler: hasHandler,
      origin: grant && originOf(grant),
      waiting: [],
      hadApproval: false,
      status: {
        state: hasHandler ? "TASK_STATE_WORKING" : "TASK_STATE_SUBMITTED",
        timestamp: new Date(this.nowMs).toISOString(),
      },
      artifacts: [],
    };
  }

  async #ask(
    task: HostedTask,
    { parts, approval, deciders, deadlineMs }: WorkerReply & { intent: "ask_caller" },
  ): Promise<string> {
    const item = newWaiting(task, approval ? "approval" : "question", parts, await this.#deadline(task, deadlineMs));
    task.waiting = [...task.waiting, { ...item, deciders }];
    const holder = `of task ${task.id}`;
    this.settings.usage.note({ name: "task_questions", used: task.waiting.length, limit: MAX_WAITING, holder });
    await this.#move(
      task,
      "TASK_STATE_INPUT_REQUIRED",
      await this.#say(task, [...parts, { data: { waiting: task.waiting } }]),
    );
    return item.id;
  }

  async #settle(task: HostedTask, settled: Settlement | undefined, heard: News, decider?: Principal): Promise<void> {
    await this.#announce(task);
    const approval = task.waiting.find((item) => item.kind === "approval" && item.id === settled?.id);
    if (settled && approval) {
      task.hadApproval = true;
      this.verdicts.push({ taskId: task.id, requester: splitOwner(task.owner)[0], approval, settled, decider });
    }
    task.waiting = task.waiting.filter((item) => item.id !== settled?.id);
    const { waiting } = task;
    if (!settled) await this.#save(task, []);
    else if (waiting.length === 0) await this.#move(task, "TASK_STATE_WORKING");
    else await this.#move(task, "TASK_STATE_INPUT_REQUIRED", this.#author.message(task, [{ data: { waiting } }]));
    await this.#emit("a2a.task.message", task, { ...heard, settled });
  }

  /** An answer is of no use once the task's limited authority has ended, so the deadline leaves time to act before that. */
  async #deadline({ id }: HostedTask, wantedMs: number): Promise<number> {
    const authorityMs = Math.max(
      0,
      ((await this.tables.ledger.authorityEndOf(id)) ?? Number.POSITIVE_INFINITY) - this.nowMs,
    );
    return this.nowMs + Math.min(wantedMs, authorityMs - Math.min(TIME_TO_ACT_MS, authorityMs / 10));
  }

  async #close(task: HostedTask, state: State, message?: Message, report?: Report): Promise<void> {
    await this.tables.ledger.endTask(task.id, { state, ...report });
    task.waiting = [];
    task.inHandler = false;
    task.unannounced = undefined;
    const { id: taskId, contextId, artifacts } = task;
    await this.#move(
      task,
      state,
      message,
      artifacts.map((artifact) => ({ artifactUpdate: { taskId, contextId, artifact, lastChunk: true } })),
    );
  }

  async #move(task: HostedTask, state: State, message?: Message, before: Result[] = []): Promise<void> {
    const status = { state, message, timestamp: new Date(this.nowMs).toISOString() };
    const waits = [task.status.state, state].includes("TASK_STATE_INPUT_REQUIRED");
    task.status = status;
    if (waits) await new DeciderRows(this.tables.tx).put(task, splitOwner(task.owner)[0]);
    await this.#save(task, [...before, { statusUpdate: { taskId: task.id, contextId: task.contextId, status } }]);
  }

  /** Resolves to whether the task's context is its owner's. */
  async #save(task: HostedTask, updates: Result[], senders?: TaskSenders): Promise<boolean> {
    const { id, owner, contextId } = task;
    const { ownership } = this.tables;
    const ownsContext = await ownership.claimContext(owner, contextKey(contextId));
    await ownership.recordTask(recordOf(task), senders);
    await this.rows.put(task);
    this.count(task);
    const { tx, push } = this.tables;
    if (updates.length > 0) await push?.outbox.append(tx, owner, id, async () => ({ updates, task: this.#head(task) }));
    if (updates.length > 0) await this.onUpdate(id, updates);
    return ownsContext;
  }

  /** Tells workers of a task that so far only its handler was told of. The task must be saved afterwards. */
  async #announce(task: HostedTask): Promise<void> {
    if (task.unannounced) await this.#emit("a2a.task.created", task, parseExact(task.unannounced) as News);
    task.unannounced = undefined;
  }

  async #emit(type: EventType, task: HostedTask, { earlier, messageKey, ...more }: News): Promise<void> {
    const { id, contextId, status, owner } = task;
    const facts = { taskId: id, contextId, state: status.state, caller: splitOwner(owner)[0] };
    const references = { earlier, messageKey: messageKey ? Buffer.from(messageKey, "hex") : undefined };
    this.count(task, await this.tables.events.append(this.tables.tx, type, { ...facts, ...more }, references));
  }

  async #say(task: HostedTask, parts: Part[]): Promise<Message> {
    const message = this.#author.message(task, parts);
    await this.rows.addMessage(task.id, message);
    this.count(task);
    return message;
  }
}

/** Why a task ended without completing. `type` and `text` reach its owner in a data part. */
export interface TaskFailure {
  type: string;
  text: string;
  parts?: Part[];
  state?: State;
  report?: Report;
  /** Set if the handler provably was not reached. It takes this failure's place unless workers were told of the task. */
  ifUnannounced?: TaskFailure;
}
