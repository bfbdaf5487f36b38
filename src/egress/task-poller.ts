import { isOpen, type TaskStatus } from "../a2a/objects.ts";
import { type Reply, type Result, reportedTask } from "../a2a/reply.ts";
import { taskRequest } from "../a2a/request.ts";
import { RPC_CODES } from "../a2a/rpc.ts";
import type { Grant } from "../authority/grant.ts";
import { expiryOf, MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { sha256 } from "../identity/keys.ts";
import type { Clock } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import { isObject } from "../lib/json/admit.ts";
import { sortedJson } from "../lib/json/text.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Destination } from "../peers/destination.ts";
import type { EventLog } from "../store/events.ts";
import { type SentTask, SentTaskStore } from "../store/sent-tasks.ts";
import type { Store } from "../store/sqlite/database.ts";
import type { Log } from "../telemetry/log.ts";
import { timedOut } from "./delivery.ts";
import { failureBehind, type PeerClient } from "./peer-client.ts";

const MAX_FOLLOWED = 10_000;
/** For each destination, so that one that hangs delays no other. */
const POLLS_AT_ONCE = 16;
const FIRST_DELAY_MS = 500;
const LONGEST_DELAY_MS = 5000;
const POLL_TIMEOUT_MS = 10_000;
const ANSWER_MS = 2000;
/** Each event holds the whole task, so without this a peer that keeps changing a large one would fill our disk. */
const MAX_EVENT_BYTES_PER_SEND = 32 * 1024 * 1024;

/** What the poller needs of the current configuration and policy. */
export interface FollowerReach {
  destinations: ReadonlyMap<string, Destination>;
  authorizer: Authorizer;
  peers: PeerClient;
}

/** Why the last event about a task is the last. */
type Reason = "authority_expired" | "access_withdrawn" | "task_not_found" | "approval_deadline" | "too_many_followed";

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

/** A peer's sidecar that no longer admits us has also canceled our tasks. */
function isShutOut(error: unknown): boolean {
  return failureBehind(error)?.code === "ERR_ACCESS_DENIED";
}

/** Differs whenever the agent has something new to hear. */
function fingerprint({ state, message }: TaskStatus, { task }: Result): string {
  return sha256(sortedJson([state, message, task?.artifacts ?? []]));
}

/** Watches the tasks that our agent opened at peers, and turns their changes into `a2a.sent_task.updated` events. */
export class RemoteTaskPoller {
  readonly #rows: SentTaskStore;
  /** By destination, then by task id. */
  readonly #polling = new Map<string, Map<string, Lifetime>>();
  #stopped = false;

  constructor(
    private readonly store: Store,
    private readonly events: EventLog,
    private readonly current: () => FollowerReach,
    private readonly deps: { clock: Clock; log: Log },
  ) {
    this.#rows = new SentTaskStore(store);
  }

  /** Notes what the agent itself was told in answer to a send. It never rejects, as the send has succeeded. */
  async saw(destination: Destination, grant: Grant | undefined, result: Result): Promise<void> {
    const reported = reportedTask(result);
    if (!reported) return;
    const now = this.deps.clock.now();
    const key = { destination: destination.name, taskId: reported.id };
    const isFollowed = (): boolean => this.#rows.get(key) !== undefined;
    try {
      if (!isOpen(reported.status.state)) {
        if (this.store.read(isFollowed)) await this.store.commit(() => this.#rows.remove(key));
        return;
      }
      const task: SentTask = {
        ...key,
        contextId: reported.contextId ?? "",
        state: reported.status.state,
        seen: fingerprint(reported.status, result),
        token: grant?.text ?? null,
        seals: grant?.seals ?? "",
        expiresAt: grant ? expiryOf(grant.limits) * 1000 : now + MAX_CHAIN_SECONDS * 1000,
        cancelAt: cancelTime(destination, reported.status),
        dueAt: now + FIRST_DELAY_MS,
        delayMs: FIRST_DELAY_MS,
        bytes: 0,
      };
      await this.store.commit(() => {
        if (isFollowed() || this.#rows.count() < MAX_FOLLOWED) this.#rows.put(task);
        else this.#endNow(task, "too_many_followed");
      });
    } catch (error) {
      this.#warn(error);
    }
  }

  /** The agent is answering this task, so its deadline cancels it only if a later poll finds it still waiting. */
  answering({ name }: Destination, taskId: string | undefined): void {
    if (!taskId) return;
    this.store
      .commit(() => {
        const task = this.#rows.get({ destination: name, taskId });
        if (task?.cancelAt) this.#rows.put({ ...task, cancelAt: null, dueAt: this.deps.clock.now() + ANSWER_MS });
      })
      .catch((error: unknown) => this.#warn(error));
  }

  /** Starts the polls that are due. */
  tick(): void {
    if (this.#stopped) return;
    for (const destination of this.store.read(() => [...this.#rows.destinations()])) this.#pollDue(destination);
  }

  stop(): void {
    this.#stopped = true;
    for (const polls of this.#polling.values())
      for (const lifetime of polls.values()) lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
  }

  #pollDue(destination: string): void {
    const polls = this.#polling.get(destination) ?? new Map<string, Lifetime>();
    this.#polling.set(destination, polls);
    if (this.#stopped || polls.size >= POLLS_AT_ONCE) return;
    const now = this.deps.clock.now();
    const due = this.store.read(() => this.#rows.due(destination, now, now + 2 * LONGEST_DELAY_MS, POLLS_AT_ONCE));
    for (const task of due) {
      if (polls.size >= POLLS_AT_ONCE || polls.has(task.taskId)) continue;
      const lifetime = new Lifetime().endAfter(POLL_TIMEOUT_MS, () => timedOut("the time for a poll"));
      polls.set(task.taskId, lifetime);
      void this.#poll(task, lifetime)
        .finally(() => {
          lifetime.release();
          polls.delete(task.taskId);
        })
        .then(() => this.#pollDue(destination))
        .catch((error: unknown) => this.#warn(error));
    }
  }

  async #poll(task: SentTask, lifetime: Lifetime): Promise<void> {
    const { destinations, authorizer, peers } = this.current();
    const destination = destinations.get(task.destination);
    const now = this.deps.clock.now();
    if (now >= task.expiresAt) return this.#ifUnchanged(task, () => this.#endNow(task, "authority_expired"));
    if (!authorizer.hasPolicy) return this.#ifUnchanged(task, () => this.#postponeNow(task));
    if (!destination || !authorizer.verdict("outbound", authorizer.destinationParty(destination)).allowed) {
      return this.#ifUnchanged(task, () => this.#endNow(task, "access_withdrawn"));
    }
    const isOverdue = task.cancelAt !== null && now >= task.cancelAt;
    const request = taskRequest(isOverdue ? "CancelTask" : "GetTask", {
      id: task.taskId,
      historyLength: isOverdue ? undefined : 0,
    });
    const grant = task.token === null ? undefined : { text: task.token, seals: task.seals };
    const change = await peers.call({ destination, grant, ...request, lifetime }).then(
      ({ reply }) =>
        () =>
          this.#applyNow(task, destination, reply, isOverdue),
      (error: unknown) => () => (isShutOut(error) ? this.#endNow(task, "access_withdrawn") : this.#postponeNow(task)),
    );
    if (!this.#stopped) await this.#ifUnchanged(task, change);
  }

  #applyNow(task: SentTask, destination: Destination, reply: Reply | undefined, wasOverdue: boolean): void {
    const status = reply?.result.task?.status;
    if (reply?.errorCode === RPC_CODES.TASK_NOT_FOUND) this.#endNow(task, "task_not_found");
    else if (!reply || !status) this.#postponeNow(reply ? { ...task, cancelAt: null } : task);
    else if (fingerprint(status, reply.result) === task.seen)
      this.#postponeNow({ ...task, cancelAt: wasOverdue ? null : cancelTime(destination, status) });
    else {
      const seen = fingerprint(status, reply.result);
      const bytes = task.bytes + reply.bytes.length;
      const isKept = bytes <= MAX_EVENT_BYTES_PER_SEND || !isOpen(status.state);
      const [cancelAt, delayMs] = [cancelTime(destination, status), isKept ? 0 : task.delayMs];
      const changed = { ...task, state: status.state, seen, cancelAt, delayMs, bytes };
      this.#emitNow(changed, {
        task: isKept ? reply.written : undefined,
        reason: wasOverdue ? "approval_deadline" : undefined,
      });
      if (isOpen(status.state)) this.#postponeNow(changed);
      else this.#rows.remove(task);
    }
  }

  /** A send that came during the poll knows better than the poll does. */
  #ifUnchanged(task: SentTask, change: () => void): Promise<void> {
    return this.store.commit(() => {
      if (Bun.deepEquals(this.#rows.get(task), task)) change();
    });
  }

  #postponeNow(task: SentTask): void {
    const now = this.deps.clock.now();
    const delayMs = Math.round(Math.min(Math.max(task.delayMs * 1.5, FIRST_DELAY_MS), LONGEST_DELAY_MS));
    const deadline = task.cancelAt !== null && task.cancelAt > now ? task.cancelAt : Number.POSITIVE_INFINITY;
    this.#rows.put({ ...task, delayMs, dueAt: Math.min(now + delayMs, task.expiresAt, deadline) });
  }

  #endNow(task: SentTask, reason: Reason): void {
    this.#rows.remove(task);
    this.#emitNow(task, { reason });
  }

  #emitNow({ destination, taskId, contextId, state }: SentTask, more: { task?: unknown; reason?: Reason }): void {
    this.events.appendNow("a2a.sent_task.updated", { destination, taskId, contextId, state, ...more });
  }

  #warn(error: unknown): void {
    this.deps.log.warn("a sent task could not be followed", { cause: messageOf(Refusal.from(error).cause ?? error) });
  }
}
