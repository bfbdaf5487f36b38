import { randomUUID } from "node:crypto";
import type { BodyRules } from "../../a2a/answer.ts";
import { type EncodedRequest, encodeRequest } from "../../a2a/dialects/client.ts";
import { taskOperation } from "../../a2a/operation.ts";
import type { Protocol } from "../../a2a/protocol.ts";
import { isSuccess, readAnswer, readErrorAnswer } from "../../a2a/read-answer.ts";
import type { A2aRequest } from "../../a2a/request.ts";
import { RPC_CODES } from "../../a2a/rpc.ts";
import { messageOf } from "../../lib/errors.ts";
import { readBytes } from "../../lib/json/admit.ts";

/** With these errors a server says that it could not read the request as A2A of this version. */
const NOT_UNDERSTOOD: readonly number[] = [
  RPC_CODES.PARSE_ERROR,
  RPC_CODES.INVALID_REQUEST,
  RPC_CODES.METHOD_NOT_FOUND,
  RPC_CODES.VERSION_NOT_SUPPORTED,
];

/** A harmless request, and a way to judge its answer. */
export interface Question extends EncodedRequest {
  /** Says what is wrong with the answer, or gives undefined if the sidecar could use it. */
  faultOf?(response: Response): Promise<string | undefined>;
}

/** Asks for a task that cannot exist, exactly as the sidecar would ask in this protocol. */
export function taskQuestion(url: string, protocol: Protocol, rules: BodyRules): Question {
  const operation = taskOperation("GetTask", { id: randomUUID() }, `doctor-${randomUUID()}`);
  const faultOf = async (response: Response): Promise<string | undefined> => {
    const { status, headers } = response;
    const body = await readBytes(response, rules.limits.maxBytes).catch(() => null);
    const read = isSuccess(response, rules) ? readAnswer : readErrorAnswer;
    const readAs = (request: A2aRequest): ReturnType<typeof read> =>
      read(new Response(body, { status, headers }), { request, protocol }, rules);
    // A plain handler answers every request as if it were a message, which shows its protocol just as well.
    const asSend = { id: operation.request.id, method: "SendMessage", params: { message: {} } } as A2aRequest;
    try {
      const answer = await readAs(asSend).catch(() => readAs(operation.request));
      if (!answer) return `HTTP ${status}`;
      const code = answer.reply?.errorCode ?? 0;
      return NOT_UNDERSTOOD.includes(code) ? `the error ${code}` : undefined;
    } catch (error) {
      return `an invalid reply (${messageOf(error)})`;
    }
  };
  return { ...encodeRequest(operation, { url, protocol }), faultOf };
}
