import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import { type Clock, DAY_MS } from "../lib/clock.ts";
import { batched } from "./batch.ts";
import { type Budget, type Ending, sum } from "./budget.ts";
import { CallerRows, type KeptCaller } from "./callers.ts";
import type { Database, Transaction } from "./database.ts";
import { type Admission, type Admitted, LedgerChange, type LedgerSettlement } from "./ledger-change.ts";
import { type Account, LedgerRows } from "./ledger-rows.ts";
import type { RetentionClock } from "./retention-clock.ts";

/** What a peer's verified receipt says about one token. */
export interface ReceiptEntry {
  tokenId: string;
  rootTokenId: string;
  requestHash: string;
  spent: bigint;
}

/**
 * One agent's record of money: what callers reserved here, what the agent spent and passed on, and the callers that it
 * may act for. A change that lets anyone spend, or that a receipt states, is on disk before it is reported.
 */
export class Ledger {
  /** Keeps a caller that has neither money nor other limits, so that the agent can continue its chain. */
  readonly keep = batched(
    (work) => this.database.commit(work),
    (tx, callers: KeptCaller[]) => this.within(tx).callers.addClosed(callers),
  );
  constructor(
    private readonly database: Database,
    private readonly time: RetentionClock,
    private readonly clock: Clock,
    /** `a2a.tasks.retention`. */
    private readonly retentionMs: () => number,
    /** Told of each amount whose fate has become known, once that is committed. */
    readonly onSettled: (settlements: readonly LedgerSettlement[]) => void,
  ) {}

  /** For a change that shares its transaction with others. Pass its `settlements` to `onSettled` after the commit. */
  within(tx: Transaction): LedgerChange {
    const now = this.clock.now();
    const keepUntil = this.time.latest() + Math.max(this.retentionMs(), MAX_CHAIN_SECONDS * 1000);
    return new LedgerChange(new LedgerRows(tx, keepUntil), new CallerRows(tx, now), now);
  }

  /** What `alsoStore` writes is committed with the admission, or not at all. */
  admit(admission: Admission, alsoStore?: (tx: Transaction) => Promise<void> | undefined): Promise<Admitted> {
    return this.#change(admission.funding ? "commitDurably" : "commit", async (change, tx) => {
      const admitted = await change.admit(admission);
      await alsoStore?.(tx);
      return admitted;
    });
  }

  undo(caller: KeptCaller, admitted: Admitted): Promise<boolean> {
    return this.#change("commitDurably", (change) => change.undo(caller, admitted));
  }

  bindTask(caller: KeptCaller, taskId: string): Promise<void> {
    return this.#change("commit", (change) => change.bindTask(caller, taskId));
  }

  endCall(caller: KeptCaller, ending: Ending, taskId?: string): Promise<Budget[]> {
    return this.#change(caller.budgetId ? "commitDurably" : "commit", (change) =>
      change.endCall(caller, ending, taskId),
    );
  }

  /** For a call that ended with no word from the agent. Its money stays reserved. */
  closeCall(handle: string): Promise<void> {
    return this.#change("commit", (change) => change.callers.closeCall(handle));
  }

  /** For a call that was cut off while the agent may still be working on it. */
  keepOpen(caller: KeptCaller, openUntil: number): Promise<void> {
    return this.#change("commit", (change) => change.callers.put(caller, openUntil));
  }

  /** Records the total that an agent reports for a task that is still open. */
  async reportSoFar(taskId: string, total: bigint): Promise<void> {
    // Every read of the task may repeat the report, and only news is worth a sync.
    const budgets = await this.#read(({ rows }) => rows.budgetsOfTask(taskId));
    if (budgets.some(({ reservations }) => sum(reservations, ({ spent }) => spent) < total))
      await this.#change("commitDurably", (change) => change.reportSoFar(taskId, total));
  }

  /** Gives the task's budgets. Most tasks have nothing here, and cost only a read. */
  async endTask(taskId: string, ending: Ending): Promise<Budget[]> {
    const isKnown = await this.#read(
      async ({ rows, callers }) => (await rows.budgetsOfTask(taskId)).length > 0 || callers.hasOpen(taskId),
    );
    return isKnown ? this.#change("commitDurably", (change) => change.endTask(taskId, ending)) : [];
  }

  spend(callerId: string, id: string, amount: bigint): Promise<bigint> {
    return this.#change("commitDurably", (change) => change.spend(callerId, id, amount));
  }

  /** Releases the whole of a send that provably was not delivered. */
  takeBack(tokenId: string): Promise<void> {
    return this.#change("commit", async (change) => {
      const send = await change.rows.send(tokenId);
      if (send) await change.settleSend(send, 0n);
    });
  }

  /** Settles the sends to `signer` that a receipt covers. Gives what they cost, or nothing if it covers none. */
  applyReceipt(signer: string, entries: readonly ReceiptEntry[]): Promise<bigint | undefined> {
    return this.#change("commit", async (change) => {
      let total: bigint | undefined;
      for (const { tokenId, rootTokenId, requestHash, spent } of entries) {
        const send = await change.rows.send(tokenId);
        const isCovered =
          send?.audience === signer && send.rootTokenId === rootTokenId && send.requestHash === requestHash;
        if (isCovered) total = (total ?? 0n) + (await change.settleSend(send, spent));
      }
      return total;
    });
  }

  budget(id: string): Promise<Budget | undefined> {
    return this.#read(({ rows }) => rows.budget(id));
  }

  /** Of the budgets that came under one token, the one with the most left. */
  async budgetOfToken(tokenId: string): Promise<Budget | undefined> {
    return (await this.#read((change) => change.budgetsOf(tokenId)))[0];
  }

  /** What is reserved or spent in an account. */
  async usedIn({ name }: Account): Promise<bigint> {
    const { reserved, spent } = await this.#read(({ rows }) => rows.balance(name));
    return reserved + spent;
  }

  callerByHandle(handle: string): Promise<KeptCaller | undefined> {
    return this.#read(({ callers }) => callers.byHandle(handle));
  }

  callerById(id: string): Promise<KeptCaller | undefined> {
    return this.#read(({ callers }) => callers.byId(id));
  }

  hasOpenLimits(): Promise<boolean> {
    return this.#read(({ callers }) => callers.anyWithLimits());
  }

  /** Rows stay for a day after they expire, so that a clock that is set back cannot make a spent amount new again. */
  async sweep(longestPeriodMs: number): Promise<void> {
    const chainMs = MAX_CHAIN_SECONDS * 1000;
    const lifeMs = Math.max(this.retentionMs(), chainMs, longestPeriodMs) + DAY_MS;
    while (await this.#change("commit", ({ rows }) => rows.sweep(this.time.earliest(lifeMs) - DAY_MS)));
    while (await this.#change("commit", ({ callers }) => callers.sweep(this.time.earliest(chainMs))));
  }

  #read<T>(work: (change: LedgerChange) => Promise<T>): Promise<T> {
    return this.database.read((tx) => work(this.within(tx)));
  }

  async #change<T>(
    mode: "commit" | "commitDurably",
    work: (change: LedgerChange, tx: Transaction) => Promise<T>,
  ): Promise<T> {
    const [result, { settlements }] = await this.database[mode](async (tx) => {
      const change = this.within(tx);
      return [await work(change, tx), change] as const;
    });
    if (settlements.length > 0) this.onSettled(settlements);
    return result;
  }
}
