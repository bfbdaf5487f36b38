/** Reads what an agent or a peer answers, in any protocol, as checked 1.0 JSON-RPC replies. */
import { createParser, type EventSourceMessage } from "eventsource-parser";
import {
  type AdmittedJson,
  admitJson,
  isEventStream,
  isPlainJson,
  isUncompressed,
  readJson,
} from "../lib/json/admit.ts";
import { JsonFault, type JsonLimits } from "../lib/json/counter.ts";
import { readOutline } from "../lib/json/outline.ts";
import type { Answer, BodyRules } from "./answer.ts";
import { decodeReply } from "./dialects/client.ts";
import { V03_EXTENSIONS_HEADER } from "./dialects/v03-names.ts";
import type { A2aOperation } from "./operation.ts";
import type { Protocol } from "./protocol.ts";
import { checkReply, InvalidReply, type Reply, reportedTask } from "./reply.ts";
import { isStreaming } from "./request.ts";

const OUTLINE_BYTES = 16_384;
const ERROR_BYTES = 65_536;
/** A JSON-RPC response or an HTTP+JSON event names one of these members, even if it has been damaged. */
const A2A_MEMBER = /"(jsonrpc|result|error|task|task_?id|message_?id)"/i;

/** What was asked, and in which protocol. */
export interface Asked extends Pick<A2aOperation, "request" | "wantsOutline"> {
  protocol: Protocol;
  /** Is told of each chunk of an event stream before it is parsed, and may hold it back. */
  meter?(chunk: Uint8Array): Promise<void> | undefined;
}

function asInvalid(error: unknown): unknown {
  return error instanceof JsonFault ? new InvalidReply(error.message) : error;
}

function checked(json: AdmittedJson, { request, protocol }: Asked, rules: BodyRules): Reply {
  const response = decodeReply(json, request, protocol, rules.limits);
  return checkReply(response, request, rules.capabilities);
}

/**
 * Makes a function that takes each chunk of a stream, and then `undefined`, and gives the events that are complete.
 * Only the event that is being read is held in memory.
 */
function eventParser(maxBytes: number): (chunk: Uint8Array | undefined) => Iterable<EventSourceMessage> {
  const ready: EventSourceMessage[] = [];
  const utf8 = new TextDecoder("utf-8", { fatal: true });
  let overflowed = false;
  const parser = createParser({
    maxBufferSize: maxBytes + 1024,
    onEvent: (event) => void (event.data && ready.push(event)),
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
  return function* (chunk) {
    // An event that the stream left unfinished is checked too, so that one cut short fails visibly.
    parser.feed(chunk ? decode(chunk) : `${decode()}\n\n`);
    yield* ready.splice(0);
    if (overflowed) throw new JsonFault("size");
  };
}

/** An event of the server's own, such as `ping`, has another type and holds no A2A. */
function isServersOwn({ event = "message", data }: EventSourceMessage): boolean {
  return event !== "message" && event !== "error" && !A2A_MEMBER.test(data);
}

async function* checkedEvents(body: ReadableStream<Uint8Array>, asked: Asked, rules: BodyRules): AsyncGenerator<Reply> {
  let taskId: string | undefined;
  let count = 0;
  const [reader, eventsIn] = [body.getReader(), eventParser(rules.limits.maxBytes)];
  try {
    for (let isOpen = true; isOpen; ) {
      const { value: chunk } = await reader.read();
      isOpen = chunk !== undefined;
      const held = chunk && asked.meter?.(chunk);
      if (held) await held;
      for (const event of eventsIn(chunk)) {
        if (isServersOwn(event)) continue;
        const reply = checked(admitJson(Buffer.from(event.data), rules.limits), asked, rules);
        const named = reportedTask(reply.result)?.id ?? reply.result.artifactUpdate?.taskId;
        taskId ??= named;
        if (named !== undefined && named !== taskId) throw new InvalidReply("an event is about another task");
        count++;
        yield reply;
        if (reply.errorCode !== undefined) return;
      }
    }
  } catch (error) {
    throw asInvalid(error);
  } finally {
    await reader.cancel().catch(() => {});
  }
  if (count === 0) throw new InvalidReply("the stream ended without an event");
}

async function wholeJson(response: Response, asked: Asked, limits: JsonLimits): Promise<AdmittedJson> {
  if (!asked.wantsOutline) return readJson(response, limits);
  // This is the depth of a task's status. JSON-RPC has one more object around it.
  const depth = asked.protocol === "1.0-rest" ? 2 : 3;
  return admitJson(await readOutline(response.body ?? [], { depth, maxBytes: OUTLINE_BYTES }), limits);
}

/** Whether a response holds a result. The vendor's contract allows only 200. */
export function isSuccess({ status, ok }: Response, { capabilities }: BodyRules): boolean {
  return capabilities.vendorContract ? status === 200 : ok;
}

/** Reads a successful response. It, or its stream, throws `InvalidReply` or a network error. */
export async function readAnswer(response: Response, asked: Asked, rules: BodyRules): Promise<Answer> {
  const { headers, body } = response;
  const { vendorContract } = rules.capabilities;
  const extensions = vendorContract ? null : (headers.get("a2a-extensions") ?? headers.get(V03_EXTENSIONS_HEADER));
  const wantsStream = isStreaming(asked.request);
  // The official clients read any other body as JSON, whatever its Content-Type says.
  const isReadable = vendorContract ? isPlainJson(headers) : wantsStream || !isEventStream(headers);
  if (!isReadable || !isUncompressed(headers))
    throw new InvalidReply("it is compressed, or its Content-Type is not application/json");
  if (isEventStream(headers) && body) return { extensions, events: checkedEvents(body, asked, rules) };
  try {
    const reply = checked(await wholeJson(response, asked, rules.limits), asked, rules);
    return wantsStream && reply.errorCode === undefined ? { extensions, events: [reply] } : { extensions, reply };
  } catch (error) {
    throw asInvalid(error);
  }
}

/** The A2A error that a response with an HTTP error status holds, if it holds one. Servers disagree on that status. */
export async function readErrorAnswer(response: Response, asked: Asked, rules: BodyRules): Promise<Answer | undefined> {
  try {
    if (rules.capabilities.vendorContract || response.status < 400) return undefined;
    const json = await readJson(response, { ...rules.limits, maxBytes: ERROR_BYTES });
    const reply = checked(json, asked, rules);
    return reply.errorCode === undefined ? undefined : { reply };
  } catch {
    return undefined;
  } finally {
    await response.body?.cancel().catch(() => {});
  }
}
