import { onOneLine } from "../a2a/answer.ts";
import type { Reply } from "../a2a/reply.ts";
import { CallerGone } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import { PIECE_BYTES } from "../limits/metered-bodies.ts";

/** Below the five seconds of silence after which Python's default HTTP client gives up. */
const KEEP_ALIVE_MS = 3000;
const KEEP_ALIVE = Buffer.from(": keep-alive\n\n");
const DATA = Buffer.from("data: ");
const ERROR_DATA = Buffer.from("event: error\ndata: ");
const END = Buffer.from("\n\n");

export const SSE_HEADERS = {
  "content-type": "text/event-stream",
  "cache-control": "no-cache",
  "x-accel-buffering": "no",
};

export function sseFrame(json: Uint8Array, isError: boolean): Buffer {
  return Buffer.concat([isError ? ERROR_DATA : DATA, onOneLine(json), END]);
}

/**
 * Sends each event as one `data` line, taking the next only when the reader has room. `finish` is called exactly once,
 * with the error that ended the stream if one did, and may return an error to send as the last event.
 */
export function eventStream(
  events: AsyncIterable<Reply> | Iterable<Reply>,
  {
    encode,
    lifetime,
    memory,
  }: { encode: (reply: Reply) => Uint8Array; lifetime: Lifetime; memory: MemoryReservation | undefined },
  finish: (error: unknown) => Promise<Reply | undefined>,
): ReadableStream<Uint8Array> {
  let wake: (() => void) | undefined;
  let canceled = false;

  async function pump(output: ReadableStreamDefaultController<Uint8Array>): Promise<void> {
    const hasRoom = (): boolean => !canceled && (output.desiredSize ?? 0) > 0;
    let isInEvent = false;
    const keepAlive = setInterval(() => hasRoom() && !isInEvent && output.enqueue(KEEP_ALIVE), KEEP_ALIVE_MS);
    let failure: unknown;
    try {
      for await (const reply of events) {
        lifetime.throwIfEnded();
        const bytes = encode(reply);
        memory?.reply(bytes.length);
        const event = sseFrame(bytes, reply.errorCode !== undefined);
        for (let at = 0; at < event.length; at += PIECE_BYTES) {
          output.enqueue(event.subarray(at, at + PIECE_BYTES));
          isInEvent = at + PIECE_BYTES < event.length;
          if (!hasRoom()) await lifetime.race(new Promise<void>((resolve) => (wake = resolve)));
        }
        memory?.reply(0);
      }
    } catch (error) {
      failure = lifetime.reason instanceof CallerGone ? lifetime.reason : error;
    }
    clearInterval(keepAlive);
    const last = await finish(failure);
    if (canceled) return;
    // The rest of an event is not kept for a reader that may never come, and half of one must not pass as whole.
    if (isInEvent) return output.error();
    if (last) output.enqueue(sseFrame(encode(last), true));
    output.close();
  }

  return new ReadableStream(
    {
      start: (output) => void pump(output),
      pull: () => wake?.(),
      cancel: () => {
        canceled = true;
        lifetime.end(new CallerGone());
      },
    },
    { highWaterMark: 2 },
  );
}
