import { randomUUID } from "node:crypto";
import { TASK_STATES } from "../../a2a/objects.ts";
import { KeyedLock } from "../../lib/keyed-lock.ts";
import type { OwnershipStore, Retention, TaskPage, TaskQuery, TaskRecord } from "../ownership.ts";
import type { Valkey } from "./client.ts";
import {
  ANY_STATE,
  CLAIM_CONTEXT,
  FORGET_TASK,
  HOLD_LOCK,
  OPEN_OWNERS,
  PAGE_TASKS,
  READ_TASK,
  RECORD_TASK,
  TIME_DIGITS,
} from "./ownership-scripts.ts";

/** How long a task's lock outlives a holder that died. */
export const LOCK_LEASE_MS = 10_000;
const LOCK_RENEWAL_MS = 2000;
/** Times are kept within this many milliseconds of 1970, which is some 30,000 years. */
const TIME_RANGE = 1e15;

function bounded(time: number): number {
  return Math.min(Math.max(Math.ceil(time), -TIME_RANGE), TIME_RANGE);
}

/** Digits whose byte order is the order of the times. */
function sortable(time: number): string {
  return String(bounded(time) + TIME_RANGE).padStart(TIME_DIGITS, "0");
}

function toRecord(id: string, owner: string, entry: string): TaskRecord {
  return {
    id,
    owner,
    contextId: entry.slice(1 + TIME_DIGITS),
    state: TASK_STATES[Number(entry[0])] ?? "TASK_STATE_UNSPECIFIED",
    updatedAt: Number(entry.slice(1, 1 + TIME_DIGITS)) - TIME_RANGE,
  };
}

/** Ownership that the replicas of one agent share. Records expire in the server, so nothing needs sweeping. */
export class ValkeyOwnershipStore implements OwnershipStore {
  /** Serializes this replica's own messages to a task even if the server loses a lock. */
  readonly #locks = new KeyedLock();

  constructor(
    private readonly valkey: Valkey,
    private readonly retention: () => Retention,
  ) {}

  async claimContext(owner: string, contextId: string): Promise<boolean> {
    return (await this.valkey.runOnState(CLAIM_CONTEXT, [owner, contextId, ...this.#limits()])) === 1;
  }

  async task(id: string): Promise<TaskRecord | undefined> {
    const found = (await this.valkey.runOnState(READ_TASK, [id])) as [] | [owner: string, entry: string];
    return found.length === 0 ? undefined : toRecord(id, ...found);
  }

  async recordTask({ id, owner, contextId, state, updatedAt }: TaskRecord): Promise<boolean> {
    const task = [owner, id, TASK_STATES.indexOf(state), sortable(updatedAt), contextId, bounded(updatedAt)];
    return (await this.valkey.runOnState(RECORD_TASK, [...task, ...this.#limits()])) === 1;
  }

  async forgetTask(id: string): Promise<void> {
    await this.valkey.runOnState(FORGET_TASK, [id]);
  }

  async page(owner: string, { contextId = "", state, updatedSince, after, limit }: TaskQuery): Promise<TaskPage> {
    if (state === "TASK_STATE_UNSPECIFIED") return { records: [], total: 0 };
    const args = [
      owner,
      state ? TASK_STATES.indexOf(state) : ANY_STATE,
      contextId,
      updatedSince === undefined ? "" : sortable(updatedSince),
      after ? sortable(after.updatedAt) + after.id : "",
      limit,
    ];
    for (;;) {
      const page = (await this.valkey.runOnState(PAGE_TASKS, args)) as [] | [number, [id: string, entry: string][]];
      if (page.length === 0) continue;
      return { records: page[1].map(([id, entry]) => toRecord(id, owner, entry)), total: page[0] };
    }
  }

  async ownersWithOpenTasks(): Promise<string[]> {
    return (await this.valkey.runOnState(OPEN_OWNERS, [])) as string[];
  }

  /** A failed renewal is retried at the next interval. After a failed release, the lock ends with its lease. */
  async lockTask(id: string): Promise<(() => void) | undefined> {
    const releaseHere = this.#locks.tryAcquire(id);
    if (!releaseHere) return undefined;
    const token = randomUUID();
    const hold = (leaseMs: number): Promise<unknown> => this.valkey.runOnState(HOLD_LOCK, [id, token, leaseMs]);
    let renewal: ReturnType<typeof setInterval> | undefined;
    const release = (): void => {
      clearInterval(renewal);
      releaseHere();
      hold(0).catch(() => {});
    };
    const taken = await hold(LOCK_LEASE_MS).catch((error: unknown) => {
      // A command that timed out may still take the lock.
      release();
      throw error;
    });
    if (taken !== 1) {
      releaseHere();
      return undefined;
    }
    renewal = setInterval(() => hold(LOCK_LEASE_MS).catch(() => {}), LOCK_RENEWAL_MS).unref();
    return release;
  }

  #limits(): [retentionMs: number, maxPerOwner: number] {
    const { retentionMs, maxPerOwner } = this.retention();
    return [Math.ceil(retentionMs), maxPerOwner];
  }
}
