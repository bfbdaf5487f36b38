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
/** After heavy work that took longer than this, the loop rests so that light calls can finish all their steps. */
const LONG_WORK_MS = 2;
const REST_SHARE = 0.25;
/** Each large body leaves several copies of itself behind, which the runtime by itself collects too late. */
const COLLECT_AFTER_BYTES = 32 * 1024 * 1024;
const waitingForTurn: (() => void)[] = [];
let uncollectedBytes = 0;

/**
 * Resolves when it is the caller's turn for work that keeps the processor busy for a while, such as parsing a body of
 * `bytes`. One such piece runs in each iteration of the event loop, so a light call never waits for all of them.
 */
export function turnForHeavyWork(bytes: number): Promise<void> | undefined {
  if (bytes <= LIGHT_BYTES) return undefined;
  uncollectedBytes += bytes;
  return new Promise((resolve) => {
    if (waitingForTurn.push(resolve) === 1) setImmediate(giveTurn);
  });
}

function giveTurn(): void {
  const started = performance.now();
  if (uncollectedBytes > COLLECT_AFTER_BYTES) {
    uncollectedBytes = 0;
    // `Bun.gc` would also return the memory to the system, and the next body would have to fetch each page of it again.
    gcAndSweep();
  }
  waitingForTurn[0]?.();
  setImmediate(() => {
    const tookMs = performance.now() - started;
    waitingForTurn.shift();
    if (waitingForTurn.length === 0) return;
    if (tookMs > LONG_WORK_MS) setTimeout(giveTurn, tookMs * REST_SHARE);
    else giveTurn();
  });
}
