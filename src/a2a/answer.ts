import { createParser } from "eventsource-parser";
import { Refusal } from "../lib/errors.ts";
import { admitJson, isPlainJson, isUncompressed, readJson } from "../lib/json/admit.ts";
import { JsonFault, type JsonLimits } from "../lib/json/counter.ts";
import type { Capabilities } from "./capabilities.ts";
import { checkReply, InvalidReply, type Reply, reportedTask } from "./reply.ts";
import { type A2aRequest, isStreaming } from "./request.ts";

/** The profile and the size limits that both requests and replies must satisfy. */
export interface BodyRules {
  capabilities: Capabilities;
  limits: JsonLimits;
}

/** One checked reply, or a stream of checked events. `extensions` is the `A2A-Extensions` header that came with it. */
export type Answer = { extensions?: string | null } & (
  | { reply: Reply; events?: undefined }
  | { events: AsyncIterable<Reply> | Iterable<Reply>; reply?: undefined }
);

/** The same JSON as the `data` of one event. In valid JSON a line break can only be whitespace, so it may become a space. */
export function onOneLine(json: Uint8Array): Uint8Array {
  if (!json.includes(0x0a) && !json.includes(0x0d)) return json;
  return json.map((byte) => (byte === 0x0a || byte === 0x0d ? 0x20 : byte));
}

function asInvalid(error: unknown): unknown {
  return error instanceof JsonFault ? new InvalidReply(error.message) : error;
}

/** The `data` of each event. Only the event that is being read is held in memory. */
async function* eventData(body: ReadableStream<Uint8Array>, maxBytes: number): AsyncGenerator<string> {
  const ready: string[] = [];
  const utf8 = new TextDecoder("utf-8", { fatal: true });
  let overflowed = false;
  const parser = createParser({
    maxBufferSize: maxBytes + 1024,
    onEvent: ({ data }) => void (data && ready.push(data)),
    onError: ({ type }) => {
      overflowed ||= type === "max-buffer-size-exceeded";
    },
  });
  const decode = (chunk?: Uint8Array): string => {
    try {
      return utf8.decode(chunk, { stream: chunk !== undefined });
    } catch {
      throw new JsonFault("encoding");
    }
  };
  for await (const chunk of body) {
    parser.feed(decode(chunk));
    yield* ready.splice(0);
    if (overflowed) throw new JsonFault("size");
  }
  // An event that the stream left unfinished is checked too, so that one cut short fails visibly.
  parser.feed(`${decode()}\n\n`);
  yield* ready;
}

async function* checkedEvents(
  body: ReadableStream<Uint8Array>,
  request: A2aRequest,
  rules: BodyRules,
): AsyncGenerator<Reply> {
  let taskId: string | undefined;
  let count = 0;
  try {
    for await (const data of eventData(body, rules.limits.maxBytes)) {
      const reply = checkReply(admitJson(Buffer.from(data), rules.limits), request, rules.capabilities);
      const named = reportedTask(reply.result)?.id ?? reply.result.artifactUpdate?.taskId;
      taskId ??= named;
      if (named !== undefined && named !== taskId) throw new InvalidReply("an event is about another task");
      count++;
      yield reply;
      if (reply.errorCode !== undefined) return;
    }
  } catch (error) {
    throw asInvalid(error);
  }
  if (count === 0) throw new InvalidReply("the stream ended without an event");
}

/** Reads a 200 response as the answer to `request`. It, or its stream, throws `InvalidReply` or a network error. */
export async function readAnswer(response: Response, request: A2aRequest, rules: BodyRules): Promise<Answer> {
  const { headers } = response;
  const extensions = rules.capabilities.vendorContract ? null : headers.get("a2a-extensions");
  if (!isPlainJson(headers)) {
    const isStream = /^text\/event-stream(\s*;\s*charset="?utf-?8"?)?$/i.test(headers.get("content-type") ?? "");
    if (!isStream || !isUncompressed(headers) || !isStreaming(request) || !response.body) {
      throw new InvalidReply("it is compressed, or its Content-Type is not application/json");
    }
    return { extensions, events: checkedEvents(response.body, request, rules) };
  }
  try {
    const reply = checkReply(await readJson(response, rules.limits), request, rules.capabilities);
    return isStreaming(request) && reply.errorCode === undefined
      ? { extensions, events: [reply] }
      : { extensions, reply };
  } catch (error) {
    throw asInvalid(error);
  }
}

/** Runs `inspect` on the reply, or on each event before it is passed on. `explain` may replace what either throws. */
export async function inspectAnswer(
  answer: Answer,
  inspect: (reply: Reply) => void | Promise<void>,
  explain: (error: unknown) => unknown = (error) => error,
): Promise<Answer> {
  const { events } = answer;
  if (!events) {
    await inspect(answer.reply);
    return answer;
  }
  async function* inspected(source: AsyncIterable<Reply> | Iterable<Reply>): AsyncGenerator<Reply> {
    try {
      for await (const reply of source) {
        await inspect(reply);
        yield reply;
      }
    } catch (error) {
      throw explain(error);
    }
  }
  return { ...answer, events: inspected(events) };
}

/** Returns the first reply of an answer, and an answer that can still be read from its start. */
export async function peek(answer: Answer): Promise<[Reply, Answer]> {
  if (answer.reply) return [answer.reply, answer];
  const { events } = answer;
  const rest = (async function* () {
    yield* events;
  })();
  const { value: first } = await rest.next();
  if (!first) throw new Refusal("ERR_INVALID_AGENT_RESPONSE", "the peer's stream ended without an event");
  async function* all(head: Reply): AsyncGenerator<Reply> {
    yield head;
    yield* rest;
  }
  return [first, { ...answer, events: all(first) }];
}
