import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import { withinShare } from "../lib/fair-share.ts";
import type { Lifetime } from "../lib/lifetime.ts";

/** A body this small is not counted, as the number of calls already bounds them. */
export const FREE_BYTES = 16 * 1024;
const LEAST_BUDGET_BYTES = 64 * 1024 * 1024;
/** The limit is at least this many largest bodies, so that one holder's full share leaves a whole body for another. */
const BODIES = 8;

/** What one holder has in memory. */
export interface MemoryAccount {
  bytes: number;
  /** How many of its holds have a large reply that is not waiting for room. */
  replies: number;
  readonly waiting: Set<() => void>;
}

export function overloaded(): Refusal {
  return new Refusal("ERR_A2A_OVERLOADED", "too many bytes are in progress", { retryAfterSeconds: 1 });
}

/** Bounds the bytes that callers can make us hold at once, and keeps any one of them from holding them all. */
export class MemoryLimit {
  used = 0;
  readonly #accounts = new Map<string, MemoryAccount>();

  /** `bodyBytes` gives the largest body that any route takes. Whatever is held here also counts against `outer`. */
  constructor(
    readonly bodyBytes: () => number,
    private readonly outer?: MemoryLimit,
    /** How many times the usual budget this one is. */
    private readonly scale: number = 1,
  ) {}

  get free(): number {
    const own = this.scale * Math.max(LEAST_BUDGET_BYTES, BODIES * this.bodyBytes()) - this.used;
    return Math.min(own, this.outer?.free ?? own);
  }

  accountOf(holder: string): MemoryAccount | undefined {
    return this.#accounts.get(holder);
  }

  fits(holder: string, bytes: number): boolean {
    if (this.outer && !this.outer.fits(holder, bytes)) return false;
    const held = this.#accounts.get(holder)?.bytes ?? 0;
    return held === 0 ? bytes <= this.free : withinShare(held + bytes, this.free - bytes);
  }

  add(holder: string, bytes: number, replies: number): MemoryAccount {
    const account = this.#accounts.get(holder) ?? { bytes: 0, replies: 0, waiting: new Set() };
    this.outer?.add(holder, bytes, replies);
    this.used += bytes;
    account.bytes += bytes;
    account.replies += replies;
    if (account.bytes > 0) this.#accounts.set(holder, account);
    else this.#accounts.delete(holder);
    return account;
  }
}

/**
 * One call's part of the budget: the larger of its request and its reply. A request that does not fit is refused. A
 * reply cannot be, since the agent has acted, so a holder that has no room gets its large replies one at a time.
 */
export class MemoryReservation {
  #request = 0;
  #reply = 0;
  /** The call, and the writing of its reply. */
  #users = 1;
  #forks = 0;
  #waits = 0;
  /** What the budget was last told. */
  #counted = { bytes: 0, replies: 0 };

  constructor(
    private readonly budget: MemoryLimit,
    private readonly holder: string,
    private readonly parent?: MemoryReservation,
  ) {}

  /** What to allow for a body whose size is not known yet. */
  get bodyBytes(): number {
    return this.budget.bodyBytes();
  }

  get replyBytes(): number {
    return this.#reply;
  }

  /** Counts a request of `bytes` in all, or throws. */
  take(bytes: number): void {
    if (bytes <= FREE_BYTES) return;
    if (!this.budget.fits(this.holder, bytes - this.#request)) throw overloaded();
    this.hold(bytes);
  }

  /** Counts a request of `bytes` in all, whether or not it fits. */
  hold(bytes: number): void {
    this.#request = bytes;
    this.#count();
  }

  /** Gives back whatever is counted for the request beyond `bytes`. */
  shrinkTo(bytes: number): void {
    this.hold(Math.min(bytes, this.#request));
  }

  /** Counts a reply of `bytes` in place of any earlier one. */
  reply(bytes: number): void {
    this.#reply = bytes > FREE_BYTES ? bytes : 0;
    this.#count();
  }

  /** Whether the holder's other replies leave room for one more of the largest size. */
  get mayReply(): boolean {
    return !this.#crowdedAccount(this.bodyBytes);
  }

  assertMayReply(): void {
    if (!this.mayReply) throw overloaded();
  }

  /** Waits until a reply of `bytes` has room, and runs `work`, which counts it, before anyone else can take that. */
  async whenRoom<T>(bytes: number, lifetime: Lifetime, work: () => T): Promise<Awaited<T>> {
    for (let account = this.#crowdedAccount(bytes); account; account = this.#crowdedAccount(bytes)) {
      const { promise, resolve } = Promise.withResolvers<void>();
      this.#waits++;
      this.#count();
      account.waiting.add(resolve);
      try {
        await lifetime.race(promise);
      } finally {
        account.waiting.delete(resolve);
        this.#waits--;
        this.#count();
      }
    }
    return await work();
  }

  assertMayFork(): void {
    if (!this.#hasRoom(this.bodyBytes)) throw overloaded();
  }

  /** A hold for work that outlasts the call, and that needs `bytes` beside the request, which stays counted. */
  fork(bytes: number): MemoryReservation {
    const forked = new MemoryReservation(this.budget, this.holder, this);
    this.#forks++;
    forked.hold(bytes);
    return forked;
  }

  /** Keeps the bytes counted until one more `release`. */
  keep(): this {
    this.#users++;
    return this;
  }

  release(): void {
    if (--this.#users !== 0) return;
    this.#count();
    if (!this.parent) return;
    this.parent.#forks--;
    this.parent.#count();
  }

  /** Admits a holder that uses less than one largest body, if any memory is free. */
  #hasRoom(bytes: number): boolean {
    const { budget, holder } = this;
    const holdsLittle = (budget.accountOf(holder)?.bytes ?? 0) < this.bodyBytes;
    return bytes <= 0 || (holdsLittle && budget.free > 0) || budget.fits(holder, bytes);
  }

  /** The holder's account, if this reply must wait. It waits only while another is being written, so one always moves. */
  #crowdedAccount(bytes: number): MemoryAccount | undefined {
    const account = this.budget.accountOf(this.holder);
    const isAnotherMoving = account !== undefined && account.replies > this.#counted.replies;
    return isAnotherMoving && !this.#hasRoom(bytes - this.#counted.bytes) ? account : undefined;
  }

  #count(): void {
    const reply = this.#users > 0 ? this.#reply : 0;
    const bytes = Math.max(this.#users > 0 || this.#forks > 0 ? this.#request : 0, reply);
    const replies = reply > 0 && this.#waits === 0 ? 1 : 0;
    const before = this.#counted;
    if (bytes === before.bytes && replies === before.replies) return;
    this.#counted = { bytes, replies };
    const account = this.budget.add(this.holder, bytes - before.bytes, replies - before.replies);
    // A reply that has merely begun to wait frees no memory, so it wakes nobody.
    const madeRoom = bytes < before.bytes || (replies < before.replies && reply === 0);
    if (madeRoom) for (const wake of account.waiting) wake();
  }
}

/** Opens the reservation of one call, which is released when the call ends. */
export function reserveMemory(limit: MemoryLimit, call: Call, holder: string): MemoryReservation {
  const memory = new MemoryReservation(limit, holder);
  call.defer(() => memory.release());
  return memory;
}
