import type { Answer } from "../../a2a/answer.ts";
import { newsAfter, snapshotNews } from "../../a2a/notification.ts";
import { isActive, isTerminal, type Task } from "../../a2a/objects.ts";
import { RPC_CODES } from "../../a2a/rpc.ts";
import type { Authorizer } from "../../authz/authorizer.ts";
import { type JobKind, withinJob } from "../../egress/leased-jobs.ts";
import type { Clock } from "../../lib/clock.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import type { Lifetime } from "../../lib/lifetime.ts";
import type { OwnershipStore, TaskRecord } from "../../store/ownership.ts";
import type { PushWatches } from "../../store/push-watches.ts";
import type { RowLease, RowLeases } from "../../store/row-leases.ts";
import type { Log } from "../../telemetry/log.ts";
import type { A2aBackend } from "../backend.ts";

const READ_TIMEOUT_MS = 10_000;
/** Further tasks are polled, so that every task is read even while streams stay open. */
const MAX_STREAMS = 32;
/** After either limit a stream is opened anew. Its first event then shows whatever happened in between. */
const STREAM_MS = 60_000;
const STREAM_BYTES = 4 * 1024 * 1024;

export interface TaskWatcherContext {
  authorizer: Authorizer;
  ownership: OwnershipStore;
  backend: A2aBackend | undefined;
  log: Log;
}

/**
 * Reads the tasks that have a webhook from the agent's own server, and queues their changes. The agent never learns of
 * the webhook. A working task is subscribed to if the agent streams, and any other task is polled.
 */
export class TaskWatcher implements JobKind {
  readonly name = "reading a task for its webhooks";
  readonly atOnce = 64;
  readonly atOncePerOwner = 48;
  readonly leases: RowLeases;
  #streams = 0;
  #lastProblem: string | undefined;

  constructor(
    private readonly watches: PushWatches,
    private readonly context: () => TaskWatcherContext,
    private readonly clock: Clock,
  ) {
    this.leases = watches.leases;
  }

  async run(lease: RowLease, lifetime: Lifetime): Promise<void> {
    const { watches } = this;
    const { authorizer, ownership } = this.context();
    const watch = await watches.begin(lease);
    if (!watch) return;
    if (!authorizer.endsRefusedTasks) return watches.release(lease);
    const record = await ownership.task(watch.taskId);
    if (record?.owner !== lease.owner || !authorizer.admitsOwner(lease.owner)) return watches.abandon(lease);

    const mayStream = isActive(watch.state) && this.#streams < MAX_STREAMS;
    const streamed = mayStream ? await this.#stream(lease, record, lifetime) : undefined;
    // A finished task is read once more, as its caller may never read it and its budget is settled by that read.
    if (!streamed || isTerminal(streamed.status.state))
      await this.#poll(lease, record, lifetime).catch((error: unknown) => this.#warn(error, lifetime));
    await watches.release(lease);
  }

  /** Resolves to the task as the stream left it. A stream that breaks loses nothing, as the next read starts anew. */
  async #stream(lease: RowLease, record: TaskRecord, job: Lifetime): Promise<Task | undefined> {
    let task: Task | undefined;
    this.#streams++;
    await withinJob(job, this.clock, STREAM_MS, async (lifetime) => {
      let bytes = 0;
      for await (const reply of (await this.#read("SubscribeToTask", record, lifetime)).events ?? []) {
        const news = newsAfter(task, reply.result);
        if (!news) return;
        if (task) bytes += reply.bytes.length;
        await this.watches.report(lease, news);
        task = news.task;
        if (!isActive(task.status.state) || bytes > STREAM_BYTES) return;
      }
    }).catch(() => {});
    this.#streams--;
    return task;
  }

  async #poll(lease: RowLease, record: TaskRecord, job: Lifetime): Promise<void> {
    const { reply } = await withinJob(job, this.clock, READ_TIMEOUT_MS, (step) => this.#read("GetTask", record, step));
    if (reply?.errorCode === RPC_CODES.TASK_NOT_FOUND) return this.watches.abandon(lease);
    if (!reply?.result.task) throw new Error(`the agent answered GetTask with error ${reply?.errorCode}`);
    await this.watches.report(lease, snapshotNews(reply.result.task));
  }

  async #read(method: "GetTask" | "SubscribeToTask", record: TaskRecord, lifetime: Lifetime): Promise<Answer> {
    const { backend } = this.context();
    if (!backend?.readForWebhooks) throw new Error("this backend's tasks cannot be watched");
    return backend.readForWebhooks(method, record, lifetime);
  }

  #warn(error: unknown, job: Lifetime): void {
    const cause = messageOf(error instanceof Refusal ? (error.cause ?? error) : error);
    if (job.reason || cause === this.#lastProblem) return;
    this.#lastProblem = cause;
    this.context().log.warn(`${this.name} failed, and will be tried again`, { cause });
  }
}
