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
