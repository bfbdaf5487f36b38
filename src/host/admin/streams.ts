/** A reader that falls this far behind is cut off, so that it cannot make the sidecar hold more and more. */
const MAX_UNREAD_BYTES = 8 * 1024 * 1024;

/**
 * An answer that is a stream of lines. `start` is given the function that sends some, and a signal that aborts when the
 * reader has left. The stream ends when the promise from `start` settles.
 */
export function lineStream(
  request: Request,
  start: (send: (lines: string) => void, left: AbortSignal) => Promise<unknown>,
): Response {
  const ended = new AbortController();
  const end = (): void => ended.abort();
  if (request.signal.aborted) end();
  request.signal.addEventListener("abort", end);
  const source: Bun.UnderlyingSource<Uint8Array> = {
    start(controller) {
      const send = (lines: string): void => {
        if ((controller.desiredSize ?? 0) < 0) end();
        if (!ended.signal.aborted) controller.enqueue(Buffer.from(lines));
      };
      // The headers leave with the first bytes.
      send("\n");
      start(send, ended.signal)
        .finally(() => controller.close())
        .catch(end);
    },
    cancel: end,
  };
  const body = new ReadableStream(source, { highWaterMark: MAX_UNREAD_BYTES, size: (chunk) => chunk?.length ?? 0 });
  return new Response(body, { headers: { "content-type": "application/x-ndjson" } });
}

/** Resolves when `signal` aborts, or after `ms`. */
export function untilAborted(signal: AbortSignal, ms?: number): Promise<void> {
  return new Promise((resolve) => {
    const done = (): void => {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve();
    };
    const timer = ms === undefined ? undefined : setTimeout(done, ms);
    signal.addEventListener("abort", done);
    if (signal.aborted) done();
  });
}
