import { Refusal } from "../lib/errors.ts";
import type { JsonLimits } from "../lib/json/counter.ts";
import type { Capabilities } from "./capabilities.ts";
import type { Reply } from "./reply.ts";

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

interface Inspection {
  inspect(reply: Reply): void | Promise<void>;
  explain(error: unknown): unknown;
}

/** Events that pass each inspection in turn. One loop runs them all, as a generator for each would cost more than its work. */
class InspectedEvents implements AsyncIterable<Reply> {
  constructor(
    private readonly source: AsyncIterable<Reply> | Iterable<Reply>,
    private readonly inspections: readonly Inspection[],
  ) {}

  with(inspection: Inspection): InspectedEvents {
    return new InspectedEvents(this.source, [...this.inspections, inspection]);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Reply> {
    let passed = 0;
    try {
      for await (const reply of this.source) {
        for (const { inspect } of this.inspections) {
          const pending = inspect(reply);
          if (pending) await pending;
          passed++;
        }
        passed = 0;
        yield reply;
      }
    } catch (error) {
      // An inspection explains its own errors and those that came before it, but not those of a later one.
      throw this.inspections.slice(passed).reduce((thrown, { explain }) => explain(thrown), error);
    }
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
  const inspected = events instanceof InspectedEvents ? events : new InspectedEvents(events, []);
  return { ...answer, events: inspected.with({ inspect, explain }) };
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
