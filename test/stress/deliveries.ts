import type { RequestListener } from "node:http";
import { json } from "node:stream/consumers";
import { agentMessage, type Json, resultFor } from "../support/messages.ts";

/** A message whose text begins with this is answered with 202, and so left to a worker. */
export const FOR_WORKER = "for the worker ";

/** Answers A2A sends as a peer or an agent would, and counts how often each text arrives. */
export class Deliveries {
  /** The task ids that the messages named. */
  readonly tasks = new Set<string>();
  readonly #counts = new Map<string, number>();

  /** `pause` gives the milliseconds to work on a message. */
  constructor(private readonly pause: () => number = () => 0) {}

  readonly listener: RequestListener = async (request, response) => {
    const body: Json = await json(request).catch(() => undefined);
    if (!body) return;
    const { text } = body.params.message.parts[0];
    this.tasks.add(body.params.message.taskId);
    this.#counts.set(text, this.of(text) + 1);
    await Bun.sleep(this.pause());
    if (text.startsWith(FOR_WORKER)) return void response.writeHead(202).end();
    response.setHeader("content-type", "application/json");
    response.end(JSON.stringify(resultFor(body, { message: agentMessage("ok") })));
  };

  get distinct(): number {
    return this.#counts.size;
  }

  get repeated(): string[] {
    return [...this.#counts].filter(([, count]) => count > 1).map(([text]) => text);
  }

  of(text: string): number {
    return this.#counts.get(text) ?? 0;
  }
}
