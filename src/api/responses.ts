import type { Answer } from "../a2a/answer.ts";
import type { Outcome } from "../a2a/duplicate.ts";
import { errorReply, type Reply } from "../a2a/reply.ts";
import { RpcError, refusalAsRpcError } from "../a2a/rpc.ts";
import type { HttpCall } from "../http/call.ts";
import { jsonResponse, refusalHeaders } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";
import { meteredReply } from "../limits/metered-bodies.ts";
import type { InboundAnswer } from "../pipeline/inbound.ts";
import { type Binding, isFromSidecar } from "./binding.ts";
import { JSON_RPC } from "./jsonrpc/binding.ts";
import { eventStream, SSE_HEADERS, sseFrame } from "./sse.ts";

/**
 * Some clients, such as Go's, read every 200 as a stream, so that a JSON error would look like a stream without events.
 * The official TCK sends the same `Accept` but takes any stream for a success, and only its `User-Agent` tells it apart.
 * It shares that header with Python's clients. Those of A2A 1.0 read an error in either form, but those of 0.3 read
 * only an event, so the exception is for 1.0 alone.
 */
function acceptsOnlyStream(call: HttpCall, binding: Binding): boolean {
  const { headers } = call.request;
  const mayBeTck = binding === JSON_RPC && headers.get("user-agent")?.startsWith("python-httpx/");
  const readsJsonErrors = isFromSidecar(call) || mayBeTck;
  return /^\s*text\/event-stream\s*(;[^,]*)?$/i.test(headers.get("accept") ?? "") && !readsJsonErrors;
}

function errorResponse(call: HttpCall, binding: Binding, error: Reply, headers?: Record<string, string>): Response {
  const [body, status] = [binding.encode(error), binding.errorStatus(error.errorCode as number)];
  if (status === 200 && acceptsOnlyStream(call, binding))
    return new Response(sseFrame(body, true), { headers: { ...SSE_HEADERS, ...headers } });
  return jsonResponse(body, status, { "content-type": binding.contentType, ...headers });
}

function asErrorReply(call: HttpCall, failure: RpcError | Refusal, requestId: string = call.id): Reply {
  return errorReply(call.rpcId, failure instanceof RpcError ? failure.object : refusalAsRpcError(failure, requestId));
}

/** A2A has an error of its own for an invalid reply, which a stock client reads and a sidecar does not expect. */
function isA2aError(call: HttpCall, { code }: Refusal): boolean {
  const isA2aRoute = call.route === "a2a" || call.route === "mirror";
  return code === "ERR_INVALID_AGENT_RESPONSE" && isA2aRoute && !isFromSidecar(call);
}

/** `requestId` is given for a refusal that an earlier call was answered with. */
export function failureResponse(call: HttpCall, binding: Binding, failure: Error, requestId?: string): Response {
  if (failure instanceof RpcError) return errorResponse(call, binding, asErrorReply(call, failure));
  if (!(failure instanceof Refusal)) return new Response(null, { status: 499 });
  if (isA2aError(call, failure)) return errorResponse(call, binding, asErrorReply(call, failure, requestId));
  const body = binding.refusalBody(failure, requestId ?? call.id);
  const response = jsonResponse(body, failure.status, refusalHeaders(failure));
  // The connection could be kept only by reading the rest of the body, which may never end.
  const isEndless = failure.status === 413 && !call.request.headers.has("content-length");
  if (isEndless || failure.status === 408) response.headers.set("connection", "close");
  return response;
}

/** Answers again with a refusal that was retained as its error envelope. */
export function retainedRefusalResponse(call: HttpCall, binding: Binding, { status, body }: Outcome): Response {
  const { error } = JSON.parse(Buffer.from(body).toString());
  return failureResponse(call, binding, new Refusal(error.code, error.detail, { status }), error.request_id);
}

function answerHeaders(binding: Binding, { extensions }: Answer): Record<string, string> | undefined {
  return extensions ? { [binding.extensionsHeader]: extensions } : undefined;
}

export function replyResponse(call: HttpCall, binding: Binding, answer: Response | InboundAnswer): Response {
  if (answer instanceof Response) return answer;
  const [reply, headers] = [answer.reply as Reply, answerHeaders(binding, answer)];
  if (reply.errorCode !== undefined) return errorResponse(call, binding, reply, headers);
  const body = meteredReply(binding.encode(reply), answer.memory, call.request);
  return jsonResponse(body, 200, { "content-type": binding.contentType, ...headers });
}

/** `finish` is called once, with the error that ended the stream if one did, and gives what to tell the caller. */
export function streamResponse(
  call: HttpCall,
  binding: Binding,
  answer: InboundAnswer,
  finish: (error: unknown) => Promise<Error | undefined>,
): Response {
  const writing = { encode: binding.encode, lifetime: call.lifetime, memory: answer.memory };
  const body = eventStream(answer.events ?? [], writing, async (error) => {
    const failure = await finish(error);
    return failure instanceof RpcError || failure instanceof Refusal ? asErrorReply(call, failure) : undefined;
  });
  return new Response(body, { headers: { ...SSE_HEADERS, ...answerHeaders(binding, answer) } });
}
