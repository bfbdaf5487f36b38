import { gcAndSweep } from "bun:jsc";

let pending: Promise<void> | undefined;

/** Resolves once the event loop has taken in everything that is ready now. All who wait go on together. */
export function nextLoopIteration(): Promise<void> {
  pending ??= new Promise((resolve) => {
    setImmediate(() => {
      pending = undefined;
      resolve();
    });
  });
  return pending;
}

/** Work on a body of this size takes no longer than the rest of its call. */
const LIGHT_BYTES = 8192;
/** The loop rests for as long as heavy work took beyond this, so that light calls can finish all their steps. */
const LONG_WORK_MS = 2;
const LONGEST_REST_MS = 50;
/** Each large body leaves several copies of itself behind, which the runtime by itself collects too late. */
const COLLECT_AFTER_BYTES = 32 * 1024 * 1024;
/** A process that has grown beyond this size collects sooner, and returns what it frees to the system. */
const LARGE_PROCESS_BYTES = 192 * 1024 * 1024;
const COLLECT_SOONER_AFTER_BYTES = 12 * 1024 * 1024;
const waitingForTurn: (() => void)[] = [];
/** Whether a turn, or the rest after one, is under way. */
let isBusy = false;
let uncollectedBytes = 0;

/**
 * Resolves when it is the caller's turn for work that keeps the processor busy for a while, such as parsing a body of
 * `bytes`. One such piece runs in each iteration of the event loop, so a light call never waits for all of them.
 */
export function turnForHeavyWork(bytes: number): Promise<void> | undefined {
  if (bytes <= LIGHT_BYTES) return undefined;
  uncollectedBytes += bytes;
  if (!isBusy) setImmediate(giveTurn);
  isBusy = true;
  return new Promise((resolve) => waitingForTurn.push(resolve));
}

function collectIfDue(): void {
  if (uncollectedBytes <= COLLECT_SOONER_AFTER_BYTES) return;
  if (process.memoryUsage.rss() > LARGE_PROCESS_BYTES) Bun.gc(true);
  // This one keeps the memory that it frees, so the next body need not get each page from the system again.
  else if (uncollectedBytes > COLLECT_AFTER_BYTES) gcAndSweep();
  else return;
  uncollectedBytes = 0;
}

function giveTurn(): void {
  const begin = waitingForTurn.shift();
  isBusy = begin !== undefined;
  if (!begin) return;
  const started = performance.now();
  collectIfDue();
  begin();
  setImmediate(() => {
    const restMs = Math.min(performance.now() - started - LONG_WORK_MS, LONGEST_REST_MS);
    if (restMs > 0) setTimeout(giveTurn, restMs);
    else giveTurn();
  });
}
