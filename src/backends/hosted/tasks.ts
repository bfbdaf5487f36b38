import { isOpen, type Message, type Task, type TaskState } from "../../a2a/objects.ts";
import type { Result } from "../../a2a/reply.ts";
import type { ListRequest } from "../../a2a/request.ts";
import { taskNotFound } from "../../a2a/rpc.ts";
import { deciderNames, OPERATOR } from "../../authz/deciders.ts";
import { type Principal, splitOwner } from "../../authz/principal.ts";
import type { Call } from "../../http/call.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { nextLoopIteration } from "../../lib/event-loop.ts";
import type { JsonBudget, MeasuredJson } from "../../lib/json/counter.ts";
import type { MemoryReservation } from "../../limits/memory.ts";
import type { Database, Transaction } from "../../store/database.ts";
import { DeciderRows, type WaitingRow } from "../../store/deciders.ts";
import type { EventLog } from "../../store/events.ts";
import type { EvidenceEntry } from "../../store/evidence.ts";
import { type HostedTask, HostedTaskRows, type TaskText, type Waiting } from "../../store/hosted-tasks.ts";
import type { Leases, Release } from "../../store/leases.ts";
import type { Ledger } from "../../store/ledger.ts";
import type { TaskPage, TaskQuery } from "../../store/ownership.ts";
import type { SqlOwnershipStore } from "../../store/ownership-sql.ts";
import type { PushStore } from "../../store/push.ts";
import type { RetentionClock } from "../../store/retention-clock.ts";
import { turnsOf } from "./earlier-turns.ts";
import type { Subscription } from "./subscription.ts";
import {
  type CancelReason,
  type Conclusion,
  type EndedApproval,
  type HostedSettings,
  type Incoming,
  TaskChange,
  type WorkerReply,
} from "./task-change.ts";
import type { TaskFeed } from "./task-feed.ts";
import { type TaskView, wholeTask } from "./task-view.ts";
import { isOverdue } from "./waiting.ts";

/** A task as it stood at one moment, and everything that happens to it afterwards. */
export interface Watched {
  view: TaskView;
  updates: Subscription;
}

/** Who reads a task, and how much of its history. What is read is counted against their memory. */
export interface Viewer {
  call: Call;
  memory: MemoryReservation;
  historyLength(task: HostedTask): number | undefined;
}

/** What a handler needs to begin a new task. */
export interface Opening {
  message: Message;
  /** The ids of the context's earlier tasks, newest first. */
  earlier: string[];
  /** Ends the lease on the handler call. Without a holder, a task that is still in its handler is failed. */
  release: Release;
}

function handlerLease(taskId: string): string {
  return `handler ${taskId}`;
}

const WAITING_PAGE = 200;

/** An approval that is waiting, as the operator sees it. */
export interface WaitingApproval extends Waiting {
  taskId: string;
  requester: string;
}

/** The evidence and the audit of hosted tasks. The methods that take `tx` join the transaction of a change. */
export interface TaskRecords {
  /** Resolves to the size of the record. */
  keepMessage(tx: Transaction, taskId: string, entry: EvidenceEntry): Promise<number>;
  /** Counts bytes that are on disk against the quota of the owner's organization. */
  charge(owner: string, bytes: number): void;
  keepVerdict(tx: Transaction, ended: EndedApproval): Promise<void>;
  /** Whether this caller is the verified person behind one of the task's messages. Undefined if we cannot tell. */
  isPersonBehind(tx: Transaction, taskId: string, caller: Principal): Promise<boolean | undefined>;
  /** Runs once the verdicts are on disk. It never rejects. */
  audit(verdicts: readonly EndedApproval[]): Promise<unknown>;
}

/** The operations on hosted tasks. Each is atomic, and is on disk before any caller or stream hears of it. */
export class HostedTasks {
  private readonly database: Database;
  readonly #feed: TaskFeed;
  readonly #leases: Leases;
  readonly #time: RetentionClock;

  constructor(
    { database, feed, leases, time }: { database: Database; feed: TaskFeed; leases: Leases; time: RetentionClock },
    readonly ownership: SqlOwnershipStore,
    private readonly events: EventLog,
    private readonly ledger: Ledger,
    private readonly settings: () => HostedSettings,
    readonly clock: Clock,
    private readonly records: TaskRecords,
    /** Gives nothing while push is off. */
    private readonly push: () => PushStore | undefined,
  ) {
    this.database = database;
    this.#feed = feed;
    this.#leases = leases;
    this.#time = time;
  }

  /** The id of the task that a message with this key went to. */
  taskOf(idempotencyKey: Buffer): Promise<string | undefined> {
    return this.database.read((tx) => new HostedTaskRows(tx).taskOf(idempotencyKey));
  }

  /** Throws if `accept` would. */
  async check(principal: Principal, message: Message): Promise<void> {
    await this.database.read((tx) => this.#begin(tx, () => {}).check({ principal, message }));
  }

  /** Stores a message. With a handler, `onOpen` is called inside the transaction for a new task, and may refuse it. */
  accept(incoming: Incoming, viewer: Viewer, onOpen?: (taskId: string, opening: Opening) => void): Promise<Watched> {
    return this.#change(async (change) => {
      const { task, opened } = await change.accept(incoming, onOpen !== undefined);
      if (incoming.evidence)
        change.count(task, await this.records.keepMessage(change.tables.tx, task.id, incoming.evidence));
      const watched = await this.#watch(change, task, viewer);
      if (opened && onOpen) {
        // The task's id is new, so nobody has its lease.
        const release = (await this.#leases.tryAcquireWithin(change.tables.tx, handlerLease(task.id))) as Release;
        try {
          onOpen(task.id, { ...opened, release });
        } catch (error) {
          release();
          throw error;
        }
      }
      return watched;
    });
  }

  /** The turns of earlier tasks that fit the budget, and how many bytes were read for them. */
  history(earlier: readonly string[], budget: JsonBudget): Promise<[Message[], bytes: number]> {
    return this.database.read(async (tx) => {
      const rows = new HostedTaskRows(tx);
      return [await turnsOf(rows, earlier, budget), rows.bytesRead];
    });
  }

  watch(id: string, viewer: Viewer): Promise<Watched> {
    return this.#change(async (change) => this.#watch(change, await change.get(id), viewer));
  }

  /** Like `watch`, but gives nothing while the viewer's memory has no room, and follows no updates. */
  view(id: string, viewer: Viewer): Promise<TaskView | undefined> {
    return this.#change(async (change) =>
      viewer.memory.mayReply ? view(change, await change.get(id), viewer) : undefined,
    );
  }

  /**
   * The tasks of a list, with nothing in place of one that the reader may no longer see. It adds what it reads to
   * `reading`, and stops once that is a body's worth. Call `synced` before they are passed on.
   */
  listed(
    ids: readonly string[],
    reader: Principal,
    { historyLength, includeArtifacts = false }: ListRequest["params"],
    reading: { memory: MemoryReservation; bytes: number },
  ): Promise<(MeasuredJson | undefined)[]> {
    return this.database.read(async (tx) => {
      const change = this.#begin(tx, () => {});
      const { rows } = change;
      const { maxBytes } = this.settings().limits;
      reading.memory.assertMayReply();
      const wanted = { artifacts: includeArtifacts, messages: historyLength !== 0 };
      const small = await rows.smallTasks(reader.owner, ids, wanted);
      const found: (MeasuredJson | undefined)[] = [];
      for (const id of ids) {
        rows.bytesRead = 0;
        const text = small.get(id) ?? (await this.#textFor(change, id, reader, includeArtifacts));
        const task = text && (await change.listed(text, historyLength));
        found.push(task);
        reading.bytes += Math.max(rows.bytesRead, task?.bytes.length ?? 0);
        if (reading.bytes > maxBytes) break;
      }
      reading.memory.reply(reading.bytes);
      return found;
    });
  }

  /** Whether another caller's task lists this one as a decider. `viewAsDecider` and `decide` check that again. */
  listsDecider(id: string, { name }: Principal): Promise<boolean> {
    return this.database.read((tx) => new DeciderRows(tx).lists(deciderNames(name), id));
  }

  /** The tasks of other callers that list this one as a decider. */
  awaiting({ name }: Principal, query: TaskQuery): Promise<TaskPage> {
    return this.database.read((tx) => new DeciderRows(tx).page(deciderNames(name), query));
  }

  viewAsDecider(id: string, decider: Principal, viewer: Viewer): Promise<TaskView> {
    return this.#change(async (change) => {
      viewer.memory.assertMayReply();
      const task = await change.get(id);
      await this.#toDecide(change, task, decider);
      return view(change, task, viewer);
    });
  }

  /** Applies the verdict in a decider's message. */
  decide(id: string, decider: Principal, message: Message): Promise<HostedTask> {
    return this.#change(async (change) => {
      const task = await change.get(id);
      await change.decideBy(task, decider, message, await this.#toDecide(change, task, decider));
      return task;
    });
  }

  /** A task with its history, whoever owns it. */
  viewAsOperator(id: string): Promise<Task> {
    return this.#change(async (change) => wholeTask(await change.view(await change.get(id))));
  }

  /** Every waiting approval, whoever is to decide it. It reads a page at a time, so that calls go on in between. */
  async waitingApprovals(): Promise<WaitingApproval[]> {
    const found = new Map<string, WaitingApproval>();
    for (let page: WaitingRow[] | undefined; !page || page.length === WAITING_PAGE; await nextLoopIteration()) {
      const after = page?.at(-1);
      page = await this.database.read((tx) => new DeciderRows(tx).waitingTasks(after, WAITING_PAGE));
      for (const { id: taskId, owner, waiting } of page) {
        const open = (JSON.parse(waiting) as Waiting[]).filter((item) => !isOverdue(item, this.clock.now()));
        for (const item of open.filter(({ kind }) => kind === "approval"))
          found.set(item.id, { ...item, taskId, requester: splitOwner(owner)[0] });
      }
    }
    return [...found.values()];
  }

  /** Throws `ERR_TASK_NOT_FOUND` unless that approval is waiting, and `ERR_NOT_A_DECIDER` unless it lists `operator`. */
  decideAsOperator(taskId: string, approvalId: string, approve: boolean, comment?: string): Promise<void> {
    return this.#change(async (change) => {
      const task = await change.rows.get(taskId);
      const item = task?.waiting.find(({ id, kind }) => id === approvalId && kind === "approval");
      if (!task || !item || isOverdue(item, this.clock.now()))
        throw new Refusal("ERR_TASK_NOT_FOUND", "the task is not waiting for that approval");
      if (!change.approvalsFor(task, OPERATOR).includes(item)) throw new Refusal("ERR_NOT_A_DECIDER");
      await change.decide(task, { id: approvalId, kind: "approval", approve, comment, by: OPERATOR });
    });
  }

  /** Resolves once all that has been read is on disk. */
  synced(): Promise<void> {
    return this.#change(async () => {});
  }

  reply(id: string, reply: WorkerReply): Promise<{ task: HostedTask; waitingId: string | undefined }> {
    return this.#change(async (change) => {
      const task = await change.rows.get(id);
      if (!task) throw new Refusal("ERR_TASK_NOT_FOUND");
      if (!isOpen(task.status.state)) throw new Refusal("ERR_TASK_TERMINAL", task.status.state);
      return { task, waitingId: await change.reply(task, reply) };
    });
  }

  /** Does nothing to a task that has ended meanwhile. */
  conclude(id: string, conclusion: Conclusion): Promise<void> {
    return this.#change(async (change) => {
      const task = await change.rows.get(id);
      if (task && isOpen(task.status.state)) await change.conclude(task, conclusion);
    });
  }

  /** Cancels the task if it is open. Gives the state that it is then in, if it exists. */
  cancel(id: string, reason: CancelReason): Promise<TaskState | undefined> {
    return this.#change(async (change) => {
      const task = await change.rows.get(id);
      if (task && isOpen(task.status.state)) await change.cancel(task, reason);
      return task?.status.state;
    });
  }

  /**
   * Denies whatever has surely passed its deadline, and gives up the tasks that were idle for their whole retention. What
   * is overdue only by a clock that may be wrong can be neither answered nor denied.
   */
  async expire(): Promise<void> {
    const now = this.clock.now();
    while ((await this.database.read((tx) => new HostedTaskRows(tx).due(now, this.#time))).length > 0) {
      await this.#change(async (change) => {
        for (const { id, setAt } of await change.rows.due(now, this.#time)) {
          const task = await change.get(id);
          if (task.waiting.length === 0) await change.cancel(task, "abandoned");
          const hasPassed = (item: Waiting): boolean => this.#time.hasPassed(Date.parse(item.deadline), setAt);
          for (const item of task.waiting.filter((one) => isOverdue(one, now) && hasPassed(one)))
            await change.deny(task, item);
        }
      });
    }
  }

  /** Fails the tasks whose handler was called by a process that is gone. They never run again. */
  async recover(): Promise<void> {
    const text = "The sidecar stopped while the agent was working, so the outcome is unknown. It was not run again.";
    const orphaned = async (tx: Transaction): Promise<string[]> => {
      const ids = (await new HostedTaskRows(tx).inHandler()).map(({ id }) => id);
      const held = await Promise.all(ids.map((id) => this.#leases.isHeld(tx, handlerLease(id))));
      return ids.filter((_, index) => !held[index]);
    };
    if ((await this.database.read(orphaned)).length === 0) return;
    await this.#change(async (change) => {
      for (const id of await orphaned(change.tables.tx))
        await change.fail(await change.get(id), { type: "outcome_unknown", text });
    });
  }

  /** Those of the tasks that have been canceled. */
  canceledOf(ids: readonly string[]): Promise<string[]> {
    return this.database.read(async (tx) => {
      const rows = new HostedTaskRows(tx);
      const running = new Set((await rows.inHandler()).map(({ id }) => id));
      const others = await Promise.all(ids.filter((id) => !running.has(id)).map((id) => rows.get(id)));
      return others.flatMap((task) => (task?.status.state === "TASK_STATE_CANCELED" ? task.id : []));
    });
  }
  /** Reads a listed task that is large, or that is another caller's. */
  async #textFor(
    change: TaskChange,
    id: string,
    reader: Principal,
    withArtifacts: boolean,
  ): Promise<TaskText | undefined> {
    const task = await change.rows.get(id);
    if (!task || (task.owner !== reader.owner && (await this.#approvalsFor(change, task, reader)).length === 0))
      return undefined;
    const artifacts = JSON.stringify(withArtifacts ? task.artifacts : []);
    return { id, contextId: task.contextId, status: JSON.stringify(task.status), artifacts };
  }

  async #watch(change: TaskChange, task: HostedTask, viewer: Viewer): Promise<Watched> {
    viewer.memory.assertMayReply();
    const [updates, end] = await this.#feed.subscribe(change.tables.tx, task.id);
    viewer.call.defer(end);
    return { view: await view(change, task, viewer), updates };
  }

  /**
   * The approvals that a caller may decide. A person behind any of the task's messages is a requester. If we cannot rule
   * out that the caller is that person, an approval must list the caller by name, and a pattern does not do.
   */
  async #approvalsFor(change: TaskChange, task: HostedTask, caller: Principal): Promise<Waiting[]> {
    const listing = change.approvalsFor(task, caller.name);
    const isBehind = listing.length > 0 && (await this.records.isPersonBehind(change.tables.tx, task.id, caller));
    return listing.filter(({ deciders }) => (isBehind === undefined ? deciders?.includes(caller.name) : !isBehind));
  }

  /** Like `#approvalsFor`, but throws if there are none. */
  async #toDecide(change: TaskChange, task: HostedTask, caller: Principal): Promise<Waiting[]> {
    if (change.approvalsFor(task, caller.name).length === 0) throw taskNotFound();
    const approvals = await this.#approvalsFor(change, task, caller);
    if (approvals.length > 0) return approvals;
    throw new Refusal("ERR_NOT_A_DECIDER", "the caller is, or may be, the person for whom the task was requested");
  }

  async #change<T>(work: (change: TaskChange) => Promise<T>): Promise<T> {
    const deliveries: (() => void)[] = [];
    const [result, { tables, verdicts, stored }] = await this.database.commitDurably(async (tx) => {
      const onUpdate = async (id: string, updates: Result[]): Promise<unknown> =>
        deliveries.push(await this.#feed.publish(tx, id, updates));
      const change = this.#begin(tx, onUpdate);
      const value = await work(change);
      for (const ended of change.verdicts) await this.records.keepVerdict(tx, ended);
      return [value, change] as const;
    });
    this.ledger.onSettled(tables.ledger.settlements);
    for (const [owner, bytes] of stored) this.records.charge(owner, bytes);
    if (verdicts.length > 0) await this.records.audit(verdicts);
    for (const deliver of deliveries) deliver();
    return result;
  }

  #begin(tx: Transaction, onUpdate: (taskId: string, updates: Result[]) => unknown): TaskChange {
    const tables = {
      tx,
      rows: new HostedTaskRows(tx),
      ownership: this.ownership.within(tx),
      events: this.events,
      ledger: this.ledger.within(tx),
      push: this.push(),
    };
    return new TaskChange(tables, this.settings(), this.clock.now(), onUpdate);
  }
}

async function view(change: TaskChange, task: HostedTask, { memory, historyLength }: Viewer): Promise<TaskView> {
  const seen = await change.view(task, historyLength(task));
  memory.reply(Math.max(change.rows.bytesRead, seen.json.length));
  return seen;
}
