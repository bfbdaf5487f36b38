import type { Call } from "../http/call.ts";
import { sha256 } from "../identity/keys.ts";
import { parseExact } from "../lib/json/exact.ts";
import { replaceMember } from "../lib/json/member.ts";
import { sortedJson } from "../lib/json/text.ts";
import type { KeyedLock } from "../lib/keyed-lock.ts";
import type { Answer, BodyRules } from "./answer.ts";
import { isActive, type Message } from "./objects.ts";
import { type A2aOperation, taskOperation } from "./operation.ts";
import { checkReply, ownReply, type Reply, reportedTask } from "./reply.ts";
import type { SendRequest, TaskRequest } from "./request.ts";

/** The status under which the first event of a stream is retained. */
const STREAM_BEGUN = 206;
const LONG_CONTENT = 1024;
export const SENT_FOR_HEADER = "aac-sent-for";
/** A response header with which a sidecar states that a repeat took nothing of the amount that its token carried. */
export const REPEAT_HEADER = "aac-repeat";

type Ask = (request: A2aOperation) => Promise<Answer>;

/** The retained reply under the repeat's own JSON-RPC id. */
function underNewId({ body }: Outcome, request: SendRequest, { capabilities }: BodyRules): Reply {
  const bytes = replaceMember(body, "id", request.id);
  const value = parseExact(Buffer.from(bytes).toString());
  return checkReply({ bytes, value }, { ...request, method: "SendStreamingMessage" }, capabilities);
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

  const about = (method: TaskRequest["method"]): Promise<Answer> => ask(taskOperation(method, { id }, request.id));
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

/** An HTTP answer, exactly as it was first given. */
export interface Outcome {
  status: number;
  body: Uint8Array;
}

/** Stands for the party for whom the caller's sidecar sent a message, if it names one. Its length is fixed. */
export function sentForIn(headers: Headers): string | undefined {
  const sentFor = headers.get(SENT_FOR_HEADER);
  return sentFor ? sha256(sentFor).slice(0, 32) : undefined;
}

/** Whose messages can be repeats of each other: one caller's, and of a sidecar's only those sent for the same party. */
export function repeatScope(owner: string, headers: Headers): unknown {
  const sentFor = headers.get(SENT_FOR_HEADER);
  return sentFor ? [owner, sentFor] : owner;
}

/** Equal for repeats of one message within `scope`: the same message id and the same content. */
export function idempotencyKey(scope: unknown, sent: Message): Buffer {
  return Buffer.from(sha256(sortedJson([scope, sent])), "hex");
}

/** Like `idempotencyKey`, and much quicker for a large message. A weak hash of its content can mislead only its sender. */
export function repeatKey(scope: unknown, sent: Message): Buffer {
  const parts = sent.parts.map((part) => {
    const name = part.raw === undefined ? "text" : "raw";
    const content = part[name] ?? "";
    return content.length > LONG_CONTENT ? { ...part, [name]: [content.length, String(Bun.hash(content))] } : part;
  });
  const content = String(Bun.hash(sortedJson({ ...sent, parts })));
  return Bun.CryptoHasher.hash("sha256", JSON.stringify([scope, sent.messageId, content])).subarray(0, 16);
}

/** The first reply of an answer, in the form that `answerDuplicate` takes. */
export function firstReply({ bytes }: Reply, { events }: Answer): Outcome {
  return { status: events ? STREAM_BEGUN : 200, body: bytes };
}

/** Waits until no other copy of a message is in progress. Returns the function that lets the next copy go on. */
export async function waitForCopies(copies: Pick<KeyedLock, "acquire">, key: Buffer, call: Call): Promise<() => void> {
  const release = await copies.acquire(`message ${key.toString("hex")}`, call.lifetime);
  call.defer(release);
  return release;
}
