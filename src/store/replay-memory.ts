import type { Proof } from "../authority/proof.ts";
import { CLAIM_RETENTION_MS, type ReplayGuard } from "../authority/replay.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { type Clock, unixSeconds } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { withinShare } from "../lib/fair-share.ts";
import { FORGOTTEN_DETAIL, type ForgottenProofs, isForgotten, withForgotten } from "./forgotten-proofs.ts";
import type { ReplayJournal } from "./replay-journal.ts";

const WINDOW_MS = 10_000;

/** The claims of ten seconds, which are forgotten together. */
interface Window {
  closesAt: number;
  keys: Set<number>;
  byOrganization: Map<string, number>;
  expiries: Set<number>;
  firstEntry: number;
  lastEntry: number;
}

export interface MemoryReplayOptions {
  maxEntries: number;
  /** Whether one organization is kept from filling the store. */
  isShared(): boolean;
  journal: ReplayJournal | undefined;
  /** Whether a crash of the machine may have lost the claim of a proof with this date. */
  mayHaveLost?(issuedAtMs: number): boolean;
  clock: Clock;
}

/** 53 bits, so that a key is a plain number. A collision, one in nine billion when full, can only refuse a call. */
export function proofKey({ presenter, jti }: Proof): number {
  const digest = Bun.CryptoHasher.hash("sha256", `${presenter} ${jti}`);
  return digest.readUInt32BE(0) * 2 ** 21 + (digest.readUInt32BE(4) >>> 11);
}

/** Claims in this process's memory, journalled so that they outlive it. A live claim is never evicted. */
export class MemoryReplay implements ReplayGuard {
  #windows: Window[] = [];
  /** We have no record of proofs issued before this second, by the clock as it was set at the start. */
  readonly #knownSince: number;
  /** The wall clock less the elapsed time, at the start. That difference changes only when the clock is stepped. */
  readonly #clockOffset: number;
  #forgotten: ForgottenProofs;

  constructor(readonly options: MemoryReplayOptions) {
    const recovered = options.journal?.recovered;
    // Proofs are dated in whole seconds, so one from the second that has begun could be the last run's.
    this.#knownSince = recovered?.knownSince ?? Math.ceil(options.clock.now() / 1000);
    this.#clockOffset = options.clock.now() - options.clock.elapsed();
    this.#forgotten = recovered?.forgotten ?? [];
    if (recovered) Object.assign(this.#current(), recovered.claims);
  }

  get size(): number {
    return this.#windows.reduce((total, window) => total + window.keys.size, 0);
  }

  async ready(): Promise<boolean> {
    return true;
  }

  async claim(proof: Proof): Promise<void> {
    // First, because it may forget the very claim that this proof repeats.
    const current = this.#current();
    this.#assertRecorded(proof);
    const key = proofKey(proof);
    const organization = trustDomainOf(proof.presenter);
    let [free, held] = [this.options.maxEntries, 0];
    for (const window of this.#windows) {
      if (window.keys.has(key)) throw new Refusal("ERR_DPOP_REPLAY");
      free -= window.keys.size;
      held += window.byOrganization.get(organization) ?? 0;
    }
    if (!withinShare(this.options.isShared() ? held : 0, free)) {
      throw new Refusal("ERR_REPLAY_AUTHORITY_SATURATED", "replay_protection.memory_max_entries");
    }
    current.keys.add(key);
    current.byOrganization.set(organization, (current.byOrganization.get(organization) ?? 0) + 1);
    current.expiries.add(proof.expiresAt);
    await this.options.journal?.append(++current.lastEntry, key, proof.expiresAt);
  }

  /** Throws unless we would have the claim of this proof, had it been used. */
  #assertRecorded({ issuedAt, expiresAt }: Proof): void {
    const { clock, mayHaveLost } = this.options;
    // The record began at one moment, whose date changes when the clock is corrected.
    const steppedSeconds = Math.round((clock.now() - clock.elapsed() - this.#clockOffset) / 1000);
    const behind = this.#knownSince + steppedSeconds - issuedAt;
    if (behind > 0)
      throw new Refusal("ERR_DPOP_REPLAY", `it was issued ${behind} s before the receiver's record of proofs begins`);
    if (mayHaveLost?.(issuedAt * 1000))
      throw new Refusal("ERR_DPOP_REPLAY", "it is dated when the receiver's machine crashed; check both clocks");
    if (isForgotten(this.#forgotten, expiresAt)) throw new Refusal("ERR_DPOP_REPLAY", FORGOTTEN_DETAIL);
  }

  #current(): Window {
    const now = this.options.clock.elapsed();
    const last = this.#windows.at(-1);
    if (last && now < last.closesAt) return last;
    this.#windows = this.#windows.filter((window) => !this.#forget(window, now));
    const lastEntry = last?.lastEntry ?? 0;
    const window: Window = {
      closesAt: now + WINDOW_MS,
      keys: new Set(),
      byOrganization: new Map(),
      expiries: new Set(),
      firstEntry: lastEntry + 1,
      lastEntry,
    };
    this.#windows.push(window);
    return window;
  }

  #forget(window: Window, now: number): boolean {
    if (now < window.closesAt + CLAIM_RETENTION_MS) return false;
    const nowSeconds = unixSeconds(this.options.clock);
    if (window.expiries.values().some((expiry) => expiry >= nowSeconds)) return false;
    this.#forgotten = withForgotten(this.#forgotten, window.expiries);
    this.options.journal?.forget(window.firstEntry, window.lastEntry, this.#forgotten);
    return true;
  }
}
