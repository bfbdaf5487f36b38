import { randomUUID } from "node:crypto";
import { type Answered, answered, type Json, resultFor } from "./messages.ts";
import type { AgentCall, Behaviour, MockAgent, Site } from "./site.ts";

export function taskIn(state: string, more: Json = {}): Json {
  return { id: randomUUID(), contextId: randomUUID(), status: { state: `TASK_STATE_${state}` }, ...more };
}

export function updateOf({ id, contextId }: Json, state: string): Json {
  return { statusUpdate: { taskId: id, contextId, status: { state: `TASK_STATE_${state}` } } };
}

/** Keeps tasks in `tasks` and checks no caller. A message's text names the state that its task takes. */
export function keepsTasks(tasks: Map<string, Json> = new Map()): Behaviour {
  return ({ json }) => {
    const { id, message } = json.params;
    if (!message) {
      const task = tasks.get(id);
      if (!task) return { jsonrpc: "2.0", id: json.id, error: { code: -32001, message: `There is no ${id} here` } };
      if (json.method === "CancelTask") task.status = { state: "TASK_STATE_CANCELED" };
      return resultFor(json, task);
    }
    const fresh = taskIn(message.parts[0].text, message.contextId && { contextId: message.contextId });
    const task = { ...(tasks.get(message.taskId) ?? fresh), status: fresh.status };
    tasks.set(task.id, task);
    return resultFor(json, { task });
  };
}

/** Keeps the polls by which a sender's sidecar follows open tasks away from `behaviour`. */
export function onSends(behaviour: Behaviour, tasks?: Map<string, Json>): Behaviour {
  return (call) => (call.json.params.message ? behaviour : keepsTasks(tasks))(call);
}

export function sendsTo({ calls }: MockAgent): AgentCall[] {
  return calls.filter(({ json }) => json.params?.message);
}

/** An agent's answer that a test writes piece by piece. */
export class EventSource {
  readonly response: Response;
  /** Whether the sidecar has hung up. */
  isCanceled = false;
  #output!: ReadableStreamDefaultController<Uint8Array>;

  constructor(private readonly request: Json) {
    const body = new ReadableStream<Uint8Array>({
      start: (output) => {
        this.#output = output;
      },
      cancel: () => {
        this.isCanceled = true;
      },
    });
    this.response = new Response(body, { headers: { "content-type": "text/event-stream" } });
  }

  write(piece: string | Uint8Array): this {
    this.#output.enqueue(Buffer.from(piece));
    return this;
  }

  send(result: Json): this {
    return this.write(`data: ${JSON.stringify(resultFor(this.request, result))}\n\n`);
  }

  close(): this {
    this.#output.close();
    return this;
  }
}

export function streaming(send: Json): Json {
  return { ...send, method: "SendStreamingMessage" };
}

/** Calls `site` with an API key. */
export function keyPrincipal(site: Site, key: string): Caller {
  return callerBy((body, init) => site.a2a(body, { authorization: `Bearer ${key}` }, init));
}

export interface Caller {
  (body: unknown): Promise<Answered>;
  open(body: unknown, init?: RequestInit): Promise<Response>;
}

export function callerBy(open: Caller["open"]): Caller {
  return Object.assign((body: unknown) => answered(open(body)), { open });
}
