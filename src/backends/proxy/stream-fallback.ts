import type { Answer, BodyRules } from "../../a2a/answer.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { errorOf, type Reply } from "../../a2a/reply.ts";
import { RPC_CODES } from "../../a2a/rpc.ts";
import { replaceMember } from "../../lib/json/member.ts";
import type { Handler, HandlerCall } from "../handler.ts";

/** The whole message, as the official SDKs word it. One that merely quotes it may come from an agent that has acted. */
const NO_STREAMING =
  /^(?:Unsupported operation: )?(?:Streaming is not supported(?: by the agent)?|Method (?:SendStreamingMessage|message\/stream) requires streaming capability)\.?$/;

/** Whether the agent refused a stream as such, and so has not seen the message. -32004 also has other meanings. */
function cannotStream(reply: Reply): boolean {
  const { errorCode } = reply;
  if (errorCode !== RPC_CODES.UNSUPPORTED_OPERATION) return errorCode === RPC_CODES.METHOD_NOT_FOUND;
  return NO_STREAMING.test(errorOf(reply).message);
}

/** Our card offers streams, so an agent that has none gets a blocking send, whose reply is the only event. */
export async function answerWithFallback(
  handler: Handler,
  operation: A2aOperation,
  rules: BodyRules,
  call: HandlerCall,
): Promise<Answer> {
  const { request } = operation;
  const answer = await handler.answer(operation, rules, call);
  if (request.method !== "SendStreamingMessage" || !answer.reply || !cannotStream(answer.reply)) return answer;

  const method = "SendMessage";
  const blocking: A2aOperation = {
    ...operation,
    request: { ...request, method },
    bytes: replaceMember(operation.bytes, "method", method),
  };
  // Sent from inside the stream, so that the caller gets keep-alives meanwhile.
  async function* events(): AsyncGenerator<Reply> {
    const { reply } = await handler.answer(blocking, rules, call);
    if (reply) yield reply;
  }
  return { events: events() };
}
