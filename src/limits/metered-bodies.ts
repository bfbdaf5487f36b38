import type { HttpCall } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import { isEventStream } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import { FREE_BYTES, type MemoryLimit, type MemoryReservation, overloaded } from "./memory.ts";
import type { MemoryQueue } from "./memory-queue.ts";

/** How much is handed to a socket at once, and so what stays in memory uncounted for a reader that has stopped. */
export const PIECE_BYTES = 64 * 1024;
const LINE_FEED = 0x0a;

/** The same body, each chunk of which is passed on once `onChunk` has returned. */
function metered(
  body: ReadableStream<Uint8Array>,
  onChunk: (chunk: Uint8Array) => unknown,
): ReadableStream<Uint8Array> {
  const reader = body.getReader();
  return new ReadableStream(
    {
      async pull(output) {
        const { value } = await reader.read();
        if (!value) return output.close();
        await onChunk(value);
        output.enqueue(value);
      },
      cancel: (reason) => reader.cancel(reason),
    },
    { highWaterMark: 0 },
  );
}

/** Counts a request's body, or throws. One of no stated length is counted as it comes, and ends the call instead. */
export function meterRequest(call: HttpCall, memory: MemoryReservation): void {
  const { request, lifetime } = call;
  call.reserveMemory = (bytes) => {
    // A call that ended while its body waited for a turn must not have it parsed.
    lifetime.throwIfEnded();
    memory.take(bytes);
  };
  const declared = request.headers.get("content-length");
  // One that no route takes is left to be refused for its size.
  if (declared !== null && Number(declared) <= memory.bodyBytes) memory.take(Number(declared));
  if (declared !== null || !request.body) return;
  let total = 0;
  const body = metered(request.body, (chunk) => {
    total += chunk.length;
    try {
      memory.take(total);
    } catch (error) {
      lifetime.end(error as Error);
      throw error;
    }
  });
  const { url, method, headers, signal } = request;
  call.request = new Request(url, { method, headers, signal, body });
}

/** Runs `read` once there is room for a large body of the agent's own, and counts that body until the call ends. */
export async function readWhenRoom<T>(
  call: HttpCall,
  { ownRequests, memory }: { ownRequests: MemoryQueue; memory: MemoryLimit },
  read: () => Promise<T>,
): Promise<T> {
  const { headers } = call.request;
  const bytes = headers.has("transfer-encoding") ? memory.bodyBytes() : Number(headers.get("content-length"));
  // One that no route takes is left to be refused for its size.
  if (bytes <= FREE_BYTES || bytes > memory.bodyBytes()) return read();
  const room = await ownRequests.acquire(call.route, bytes, call.lifetime).catch((error: unknown) => {
    throw error instanceof Refusal && error.status === 408 ? overloaded() : error;
  });
  call.defer(() => room.release());
  const result = await read();
  // A body of no stated length has been counted as one of the largest size until now.
  room.shrinkTo(call.bodyBytes ?? 0);
  return result;
}

function reserveReply(memory: MemoryReservation, lifetime: Lifetime, bytes: number): Promise<void> {
  return memory.whenRoom(memory.replyBytes + bytes, lifetime, () => memory.reply(memory.replyBytes + bytes));
}

/** Makes sure that `total` bytes are counted for a reply that is put together from pieces, once there is room for them. */
export async function growReply(memory: MemoryReservation, lifetime: Lifetime, total: number): Promise<void> {
  if (total > Math.max(FREE_BYTES, memory.replyBytes)) await reserveReply(memory, lifetime, total - memory.replyBytes);
}

/** Makes a function that counts each chunk of the agent's response. It gives a promise if the chunk needs room first. */
export function chunkMeter(
  { headers }: Response,
  memory: MemoryReservation,
  lifetime: Lifetime,
): (chunk: Uint8Array) => Promise<void> | undefined {
  const isStream = isEventStream(headers);
  let uncounted = 0;
  return (chunk) => {
    uncounted += chunk.length;
    const room = uncounted + memory.replyBytes > FREE_BYTES ? reserveReply(memory, lifetime, uncounted) : undefined;
    // A stream's small events do not add up, as each has left before the next is read.
    if (room || (isStream && chunk.at(-1) === LINE_FEED)) uncounted = 0;
    return room;
  };
}

/** The agent's response, of which no large part is read before there is room for it. */
export async function meteredResponse(
  response: Response,
  memory: MemoryReservation,
  lifetime: Lifetime,
): Promise<Response> {
  const declared = response.headers.get("content-length");
  if (declared !== null || !response.body) {
    const bytes = Number(declared);
    if (bytes > FREE_BYTES && bytes <= memory.bodyBytes) await reserveReply(memory, lifetime, bytes);
    return response;
  }
  const body = metered(response.body, chunkMeter(response, memory, lifetime));
  return new Response(body, { status: response.status, headers: response.headers });
}

/** A reply's body. A large one is written as fast as it is read, and is counted until then. */
export function meteredReply(
  bytes: Uint8Array,
  memory: MemoryReservation | undefined,
  request: Pick<Request, "signal">,
): Uint8Array | ReadableStream<Uint8Array> {
  if (!memory || bytes.length <= PIECE_BYTES || request.signal.aborted) return bytes;
  memory.keep().reply(bytes.length);
  let rest: Uint8Array | undefined = bytes;
  const end = (): void => {
    if (rest) memory.release();
    rest = undefined;
  };
  // A stream that the server never began to read is not canceled.
  request.signal.addEventListener("abort", end);
  return new ReadableStream(
    {
      pull(output) {
        if (!rest) return;
        output.enqueue(rest.subarray(0, PIECE_BYTES));
        rest = rest.subarray(PIECE_BYTES);
        if (rest.length > 0) return;
        end();
        output.close();
      },
      cancel: end,
    },
    { highWaterMark: 0 },
  );
}
