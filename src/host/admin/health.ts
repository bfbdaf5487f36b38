import type { Config } from "../../config/load.ts";
import { connectionFault } from "../../http/connectable.ts";
import type { Clock } from "../../lib/clock.ts";
import type { AgentStatus } from "./documents.ts";

const CONNECT_MS = 2000;
const PROBE_EVERY_MS = 5000;
const PROBES_AT_ONCE = 64;

export type Health = Pick<AgentStatus, "health" | "detail">;

/** What is known about the worker of a hosted agent that has no handler. */
export interface WorkerSigns {
  /** Whether a worker has asked for events lately. Undefined where it may have asked another replica. */
  isListening: boolean | undefined;
  /** How many tasks no worker has replied to yet. */
  submitted: number;
}

export function handlerUrlOf({ a2a, sidecar }: Config): string | undefined {
  return a2a?.local_handler_url ?? sidecar.agent_invoke_url;
}

export function workerHealth({ isListening, submitted }: WorkerSigns): Health {
  if (isListening) return { health: "ok", detail: "its worker reads events" };
  if (isListening === undefined) return { health: "ok", detail: "its worker does not read events from this replica" };
  if (submitted === 0) return { health: "ok", detail: "no worker reads its events, and no new task waits" };
  return { health: "unreachable", detail: "no worker reads its events, and new tasks wait" };
}

async function connectTo(url: URL): Promise<Health> {
  const fault = await connectionFault(url, CONNECT_MS);
  const detail = `its handler at ${url.host} takes ${fault ? `no connection (${fault})` : "connections"}`;
  return { health: fault ? "unreachable" : "ok", detail };
}

/** Finds out whether handlers are up. It only connects and hangs up, so an agent gets no request that it might act on. */
export class HandlerProbes {
  readonly #known = new Map<string, Health>();
  #dueAt = 0;

  constructor(private readonly clock: Clock) {}

  /** Probes these handlers, unless that was done a moment ago. */
  async update(urls: readonly string[]): Promise<void> {
    if (this.clock.elapsed() >= this.#dueAt) {
      this.#known.clear();
      this.#dueAt = this.clock.elapsed() + PROBE_EVERY_MS;
    }
    const waiting = [...new Set(urls.map((url) => new URL(url).origin))].filter((origin) => !this.#known.has(origin));
    const work = async (): Promise<void> => {
      for (let origin = waiting.pop(); origin; origin = waiting.pop())
        this.#known.set(origin, await connectTo(new URL(origin)));
    };
    await Promise.all(Array.from({ length: PROBES_AT_ONCE }, work));
  }

  of(url: string): Health | undefined {
    return this.#known.get(new URL(url).origin);
  }
}
