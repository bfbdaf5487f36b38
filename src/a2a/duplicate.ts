import { parseExact } from "../lib/json/exact.ts";
import { replaceMember } from "../lib/json/member.ts";
import type { Outcome } from "../store/idempotency.ts";
import type { Answer, BodyRules } from "./answer.ts";
import { isActive } from "./objects.ts";
import { checkReply, ownReply, type Reply, reportedTask } from "./reply.ts";
import { type SendRequest, type TaskRequest, taskRequest } from "./request.ts";

/** The status under which the first event of a stream is retained. */
export const STREAM_BEGUN = 206;

type Ask = (request: ReturnType<typeof taskRequest>) => Promise<Answer>;

/** The retained reply under the repeat's own JSON-RPC id. */
function underNewId({ body }: Outcome, request: SendRequest, { profile }: BodyRules): Reply {
  const bytes = replaceMember(body, "id", request.id);
  const value = parseExact(Buffer.from(bytes).toString());
  return checkReply({ bytes, value }, { ...request, method: "SendStreamingMessage" }, profile);
}

/** Answers a message that was already delivered, without sending it again. `ask` reads its task at the peer. */
export async function answerDuplicate(
  retained: Outcome,
  request: SendRequest,
  rules: BodyRules,
  ask: Ask,
): Promise<Answer> {
  const first = underNewId(retained, request, rules);
  const wantsStream = request.method === "SendStreamingMessage";
  const single = (reply: Reply): Answer =>
    wantsStream && reply.errorCode === undefined ? { events: [reply] } : { reply };
  const id = reportedTask(first.result)?.id ?? first.result.artifactUpdate?.taskId;
  if (id === undefined || (!wantsStream && retained.status !== STREAM_BEGUN)) return single(first);

  const about = (method: TaskRequest["method"]): Promise<Answer> => ask(taskRequest(method, { id }, request.id));
  const current = async (): Promise<Reply> => {
    const { reply = first } = await about("GetTask");
    return reply.errorCode === undefined ? ownReply(request.id, reply.result, { task: reply.written }) : reply;
  };
  const now = await current();
  if (!wantsStream || !now.result.task || !isActive(now.result.task.status.state)) return single(now);
  const { events } = await about("SubscribeToTask");
  // Without events, the task finished between the two requests.
  return events ? { events: whileActive(events) } : single(await current());
}

/** A send's stream ends when its task needs the caller, where a subscription would go on. */
async function* whileActive(events: AsyncIterable<Reply> | Iterable<Reply>): AsyncGenerator<Reply> {
  for await (const reply of events) {
    yield reply;
    const state = reportedTask(reply.result)?.status.state;
    if (state && !isActive(state)) return;
  }
}
