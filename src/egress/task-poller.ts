import { isActive, isOpen, type TaskState, type TaskStatus } from "../a2a/objects.ts";
import { taskOperation } from "../a2a/operation.ts";
import { type Reply, type Result, reportedTask } from "../a2a/reply.ts";
import { RPC_CODES } from "../a2a/rpc.ts";
import type { Grant } from "../authority/grant.ts";
import { expiryOf, MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import { decodeToken } from "../authority/token.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { sha256 } from "../identity/keys.ts";
import { type Clock, DAY_MS } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import { isObject } from "../lib/json/admit.ts";
import { sortedJson } from "../lib/json/text.ts";
import { Lifetime } from "../lib/lifetime.ts";
import { waitOut } from "../lib/wait-out.ts";
import type { Destination, Destinations } from "../peers/destination.ts";
import type { Leases } from "../store/leases.ts";
import type { RetentionClock } from "../store/retention-clock.ts";
import { retryWhileAway } from "../store/retry.ts";
import type { SentTask, SentTaskChange, SentTaskStore } from "../store/sent-tasks.ts";
import type { Log } from "../telemetry/log.ts";
import { type PeerAnswer, timedOut } from "./delivery.ts";
import { failureBehind, type PeerClient } from "./peer-client.ts";

/** For each destination, so that one that hangs delays no other. */
const POLLS_AT_ONCE = 16;
const FIRST_DELAY_MS = 500;
/** The pause after a poll is this many times the one before, and so a quarter of the time that nothing has changed. */
const BACKOFF = 1.25;
const LONGEST_DELAY_MS = { working: 30_000, waiting: 300_000 };
/** A poll brings the whole task, so a large one is read so seldom that it moves this little on average. */
const BYTES_PER_MS = 50;
const POLL_TIMEOUT_MS = 10_000;
const ANSWER_MS = 2000;
/** How long an originator goes on following a task after its token has expired. */
const MAX_RENEWAL_MS = 30 * DAY_MS;
/** Each event holds the whole task, so without this a peer that keeps changing a large one would fill our disk. */
const MAX_EVENT_BYTES_PER_SEND = 32 * 1024 * 1024;

/** What the poller needs of the current configuration and policy. */
export interface PollerContext {
  destinations: Destinations;
  authorizer: Authorizer;
  peers: PeerClient;
  /** Releases what a finished task did not spend, and gives what it did. */
  settle(destination: Destination, answer: PeerAnswer): Promise<bigint | undefined>;
  /** A new token for reading a task, if the expired one is of a chain that this agent started. */
  renew(destination: Destination, expired: string): Grant | undefined;
}

function deadlinesIn(value: unknown): number[] {
  if (Array.isArray(value)) return value.flatMap(deadlinesIn);
  if (!isObject(value)) return [];
  const own = typeof value.deadline === "string" ? Date.parse(value.deadline) : Number.NaN;
  return [...(own > 0 ? [own] : []), ...Object.values(value).flatMap(deadlinesIn)];
}

/** An outside agent that nobody answers by its deadline would go on without the answer, so its task is canceled then. */
function cancelTime(destination: Destination, { state, message }: TaskStatus): number | null {
  if (destination.kind !== "outside" || state !== "TASK_STATE_INPUT_REQUIRED") return null;
  const deadlines = deadlinesIn(message?.parts.map((part) => part.data));
  return deadlines.length > 0 ? deadlines.reduce((a, b) => Math.min(a, b)) : null;
}

/** When the authority under which the task is followed began. */
function beganAt({ token, expiresAt }: SentTask): number {
  return token === null ? expiresAt - MAX_CHAIN_SECONDS * 1000 : decodeToken(token).token.root.issuedAt * 1000;
}

/** Differs whenever the agent has something new to hear. */
function fingerprint({ state, message }: TaskStatus, { task }: Result): string {
  return sha256(sortedJson([state, message, task?.artifacts ?? []]));
}

/** Watches the tasks that our agent opened at peers, and turns their changes into `a2a.sent_task.updated` events. */
export class RemoteTaskPoller {
  /** The polls in progress, by destination and then by task id. */
  readonly #polling = new Map<string, Map<string, Lifetime>>();
  #stopped = false;

  constructor(
    private readonly tasks: SentTaskStore,
    private readonly leases: Leases,
    private readonly current: () => PollerContext,
    private readonly clock: Clock,
    private readonly time: RetentionClock,
    private readonly log: Log,
  ) {}

  /** Follows the task that a send's result names, while it is open. It never rejects, as the send has succeeded. */
  async follow(destination: Destination, grant: Grant | undefined, result: Result, lifetime: Lifetime): Promise<void> {
    const reported = reportedTask(result);
    if (!reported) return;
    const now = this.clock.now();
    const task: SentTask = {
      destination: destination.name,
      taskId: reported.id,
      contextId: reported.contextId ?? "",
      state: reported.status.state,
      seen: isOpen(reported.status.state) ? fingerprint(reported.status, result) : "",
      token: grant?.text ?? null,
      seals: grant?.seals ?? "",
      expiresAt: grant ? expiryOf(grant.limits) * 1000 : now + MAX_CHAIN_SECONDS * 1000,
      cancelAt: cancelTime(destination, reported.status),
      dueAt: now + FIRST_DELAY_MS,
      delayMs: FIRST_DELAY_MS,
      bytes: 0,
    };
    const write = (): Promise<void> =>
      isOpen(reported.status.state) ? this.tasks.follow(task) : this.tasks.forget(task);
    await retryWhileAway(lifetime, write).catch(this.#warn);
  }

  /** The agent is answering this task, so its deadline cancels it only if a later poll finds it still waiting. */
  answering({ name }: Destination, taskId: string): void {
    this.tasks.postponeCancel({ destination: name, taskId }, this.clock.now() + ANSWER_MS).catch(this.#warn);
  }

  async hasTasks(): Promise<boolean> {
    return (await this.tasks.destinations()).length > 0;
  }

  /** Starts the polls that are due. */
  async tick(): Promise<void> {
    if (!this.#stopped) for (const destination of await this.tasks.destinations()) await this.#pollDue(destination);
  }

  stop(): void {
    this.#stopped = true;
    for (const polls of this.#polling.values())
      for (const lifetime of polls.values()) lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
  }

  async #pollDue(destination: string): Promise<void> {
    const polls = this.#polling.getOrInsert(destination, new Map());
    if (this.#stopped || polls.size >= POLLS_AT_ONCE) return;
    const now = this.clock.now();
    for (const task of await this.tasks.due(destination, now, now + 2 * LONGEST_DELAY_MS.waiting, POLLS_AT_ONCE)) {
      if (polls.size >= POLLS_AT_ONCE || polls.has(task.taskId)) continue;
      const lifetime = new Lifetime(this.clock).endAfter(POLL_TIMEOUT_MS, () => timedOut("the time for a poll"));
      polls.set(task.taskId, lifetime);
      void this.#pollUnderLease(task, lifetime)
        .finally(() => {
          lifetime.release();
          polls.delete(task.taskId);
        })
        .then((wasPolled) => (wasPolled ? this.#pollDue(destination) : undefined))
        .catch(this.#warn);
    }
  }

  /** Resolves to false if another replica is polling the task, or has just done so. */
  async #pollUnderLease(task: SentTask, lifetime: Lifetime): Promise<boolean> {
    const release = await this.leases.tryAcquire(`poll ${task.destination} ${task.taskId}`);
    try {
      if (!release || !(await this.tasks.isCurrent(task))) return false;
      const change = await this.#poll(task, lifetime);
      if (!this.#stopped) await this.tasks.update(task, change);
      return true;
    } finally {
      release?.();
    }
  }

  async #poll(task: SentTask, lifetime: Lifetime): Promise<SentTaskChange> {
    const { destinations, authorizer, peers, settle, renew } = this.current();
    const destination = destinations.get(task.destination);
    const now = this.clock.now();
    const isExpired = now >= task.expiresAt;
    const renewed =
      isExpired &&
      destination &&
      task.token !== null &&
      !this.time.hasPassed(task.expiresAt + MAX_RENEWAL_MS, beganAt(task))
        ? renew(destination, task.token)
        : undefined;
    if (isExpired && !renewed)
      return this.#untilSurely(task, task.expiresAt) ?? { news: { reason: "authority_expired" } };
    if (!authorizer.endsRefusedTasks) return this.#later(task);
    if (!destination || !authorizer.mayCall(destination)) return { news: { reason: "access_withdrawn" } };
    const isOverdue = task.cancelAt !== null && now >= task.cancelAt;
    const postponed = isOverdue && this.#untilSurely(task, task.cancelAt as number);
    if (postponed) return postponed;
    const id = task.taskId;
    const operation = isOverdue
      ? taskOperation("CancelTask", { id })
      : taskOperation("GetTask", { id, historyLength: 0 });
    const grant = renewed ?? (task.token === null ? undefined : { text: task.token, seals: task.seals });
    try {
      const answer = await waitOut(lifetime, () => peers.call({ destination, grant, operation, lifetime }), []);
      const spent = await settle(destination, answer);
      const change = answer.reply ? this.#changeBy(answer.reply, task, destination, isOverdue) : this.#later(task);
      if (change.news) change.news.spent = spent?.toString();
      return change;
    } catch (error) {
      // A peer's sidecar that no longer admits us has also canceled our tasks.
      const isDenied = failureBehind(error)?.code === "ERR_ACCESS_DENIED";
      return isDenied ? { news: { reason: "access_withdrawn" } } : this.#later(task);
    }
  }

  #changeBy(reply: Reply, task: SentTask, destination: Destination, wasOverdue: boolean): SentTaskChange {
    const status = reply.result.task?.status;
    if (reply.errorCode === RPC_CODES.TASK_NOT_FOUND) return { news: { reason: "task_not_found" } };
    if (!status) return this.#later({ ...task, cancelAt: null });
    const [seen, cancelAt] = [fingerprint(status, reply.result), cancelTime(destination, status)];
    if (seen === task.seen) return this.#later({ ...task, cancelAt: wasOverdue ? null : cancelAt }, reply);
    const { state } = status;
    const bytes = task.bytes + reply.bytes.length;
    const isKept = bytes <= MAX_EVENT_BYTES_PER_SEND || !isOpen(state);
    const { next } = this.#later({ ...task, state, seen, cancelAt, delayMs: isKept ? 0 : task.delayMs, bytes });
    const reason = wasOverdue ? "approval_deadline" : undefined;
    return {
      next: isOpen(state) ? next : undefined,
      news: { state, task: isKept ? reply.written : undefined, reason },
    };
  }

  /** For a deadline that the wall clock has reached: the task with a later poll, unless the deadline has surely come. */
  #untilSurely(task: SentTask, deadline: number): SentTaskChange | undefined {
    const leftMs = deadline - this.time.earliest(deadline - beganAt(task));
    if (leftMs <= 0) return undefined;
    return { next: { ...task, dueAt: this.clock.now() + Math.min(leftMs, LONGEST_DELAY_MS.working) } };
  }

  /** The task with its next poll set, after a pause that grows while nothing changes. */
  #later(task: SentTask, unchanged?: Reply): SentTaskChange {
    const now = this.clock.now();
    const longestMs = isActive(task.state as TaskState) ? LONGEST_DELAY_MS.working : LONGEST_DELAY_MS.waiting;
    const bySizeMs = Math.min((unchanged?.bytes.length ?? 0) / BYTES_PER_MS, LONGEST_DELAY_MS.waiting);
    const delayMs = Math.round(Math.max(Math.min(task.delayMs * BACKOFF, longestMs), FIRST_DELAY_MS, bySizeMs));
    const ahead = [task.cancelAt, task.expiresAt].filter((time) => time !== null && time > now) as number[];
    return { next: { ...task, delayMs, dueAt: Math.min(now + delayMs, ...ahead) } };
  }

  readonly #warn = (error: unknown): void => {
    this.log.warn("a sent task could not be followed", { cause: messageOf(Refusal.from(error).cause ?? error) });
  };
}
