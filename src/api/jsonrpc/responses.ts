import type { Answer } from "../../a2a/answer.ts";
import type { Reply } from "../../a2a/reply.ts";
import { RpcError, refusalAsRpcError } from "../../a2a/rpc.ts";
import type { HttpCall } from "../../http/call.ts";
import { jsonResponse, refusalResponse } from "../../http/responses.ts";
import { Refusal } from "../../lib/errors.ts";
import { meteredReply } from "../../limits/metered-bodies.ts";
import type { InboundAnswer } from "../../pipeline/inbound.ts";
import { eventStream, SSE_HEADERS } from "./sse.ts";

export function failureResponse(call: HttpCall, failure: Error): Response {
  if (failure instanceof RpcError) return jsonResponse(failure.body(call.rpcId), call.route === "a2a" ? 200 : 400);
  if (!(failure instanceof Refusal)) return new Response(null, { status: 499 });
  const response = refusalResponse(failure, call.id);
  // The connection could be kept only by reading the rest of the body, which may never end.
  const isEndless = failure.status === 413 && !call.request.headers.has("content-length");
  if (isEndless || failure.status === 408) response.headers.set("connection", "close");
  return response;
}

function extensionHeaders({ extensions }: Answer): Record<string, string> | undefined {
  return extensions ? { "a2a-extensions": extensions } : undefined;
}

export function replyResponse(call: HttpCall, answer: Response | InboundAnswer): Response {
  if (answer instanceof Response) return answer;
  return jsonResponse(
    meteredReply((answer.reply as Reply).bytes, answer.memory, call.request),
    200,
    extensionHeaders(answer),
  );
}

/** `finish` is called once, with the error that ended the stream if one did, and gives what to tell the caller. */
export function streamResponse(
  call: HttpCall,
  answer: InboundAnswer,
  finish: (error: unknown) => Promise<Error | undefined>,
): Response {
  const body = eventStream(answer.events ?? [], { lifetime: call.lifetime, memory: answer.memory }, async (error) => {
    const failure = await finish(error);
    if (failure instanceof RpcError) return failure.body(call.rpcId);
    return failure instanceof Refusal ? refusalAsRpcError(failure, call.rpcId, call.id) : undefined;
  });
  return new Response(body, { headers: { ...SSE_HEADERS, ...extensionHeaders(answer) } });
}
