import { randomUUID } from "node:crypto";
import { once } from "node:events";
import {
  AgentCard,
  Message,
  SendMessageRequest,
  StreamResponse,
  Task,
  TaskArtifactUpdateEvent,
  TaskStatusUpdateEvent,
} from "@a2a-js/sdk";
import { type Client, ClientFactory, DefaultAgentCardResolver, JsonRpcTransportFactory } from "@a2a-js/sdk/client";
import {
  AgentEvent,
  type AgentExecutor,
  DefaultRequestHandler,
  type ExecutionEventBus,
  InMemoryTaskStore,
  type RequestContext,
} from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { onCleanUp } from "./binary.ts";
import { agentMessage, type Json, sendMessage } from "./messages.ts";
import type { Site } from "./site.ts";

/**
 * What the SDK's agent does with a message's text: `ask` asks "Which city?", `wait` works until `finish` or a cancel,
 * `say` answers with a message and no task, and anything else completes with the artifact "echo: TEXT".
 */
class Executor implements AgentExecutor {
  /** The texts that it was given, and the tasks that it was told to cancel. */
  readonly heard: string[] = [];
  readonly canceled: string[] = [];
  readonly #contexts = new Map<string, string>();
  readonly #waiting = new Map<string, (shouldComplete: boolean) => void>();

  async execute({ taskId, contextId, task, userMessage }: RequestContext, bus: ExecutionEventBus): Promise<void> {
    const text: string = (Message.toJSON(userMessage) as Json).parts[0].text ?? "";
    this.heard.push(text);
    this.#contexts.set(taskId, contextId);
    if (text === "say") return bus.publish(AgentEvent.message(Message.fromJSON(agentMessage("said", { contextId }))));

    bus.publish(AgentEvent.task(task ?? Task.fromJSON({ id: taskId, contextId, status: status("SUBMITTED") })));
    this.#move(bus, taskId, "WORKING");
    if (text === "ask") return this.#move(bus, taskId, "INPUT_REQUIRED", "Which city?");
    if (text === "wait" && !(await new Promise((resolve) => this.#waiting.set(taskId, resolve)))) return;
    const artifact = { artifactId: randomUUID(), parts: [{ text: `echo: ${text}` }] };
    bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON({ taskId, contextId, artifact })));
    this.#move(bus, taskId, "COMPLETED");
  }

  async cancelTask(taskId: string, bus: ExecutionEventBus): Promise<void> {
    this.canceled.push(taskId);
    this.#move(bus, taskId, "CANCELED");
    this.#waiting.get(taskId)?.(false);
  }

  /** Lets a waiting task complete. Without an id, every one. */
  finish(taskId?: string): void {
    for (const [id, resume] of this.#waiting) if (id === (taskId ?? id)) resume(true);
  }

  #move(bus: ExecutionEventBus, taskId: string, state: string, text?: string): void {
    const ids = { taskId, contextId: this.#contexts.get(taskId) };
    const update = { ...ids, status: { ...status(state), message: text && agentMessage(text, ids) } };
    bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
  }
}

function status(state: string): Json {
  return { state: `TASK_STATE_${state}`, timestamp: new Date().toISOString() };
}

export interface SdkAgent {
  /** Its origin, where its own card is. */
  url: string;
  executor: Executor;
  /** The headers of every JSON-RPC request that reached it. */
  requests: Json[];
}

/** The official server, as its README sets it up, at `handlerUrl` or on a free port. `card` adds or replaces members. */
export async function sdkAgent(handlerUrl = "http://127.0.0.1:0/a2a/v1", card: Json = {}): Promise<SdkAgent> {
  const { port, pathname } = new URL(handlerUrl);
  const app = express();
  const server = app.listen(Number(port), "127.0.0.1");
  onCleanUp(() => server.close().closeAllConnections());
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as { port: number }).port}`;
  const agent: SdkAgent = { url, executor: new Executor(), requests: [] };
  const ownCard = AgentCard.fromJSON({
    name: "Travel agent",
    description: "Books trips.",
    version: "2.1.0",
    supportedInterfaces: [{ url: url + pathname, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
    capabilities: { streaming: true },
    defaultInputModes: ["text/plain"],
    defaultOutputModes: ["text/plain"],
    skills: [{ id: "book", name: "Book", description: "Books a trip.", tags: ["travel"] }],
    ...card,
  });
  const requestHandler = new DefaultRequestHandler(ownCard, new InMemoryTaskStore(), agent.executor);
  app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
  app.use(pathname, (request, _, next) => {
    agent.requests.push(request.headers);
    next();
  });
  app.use(pathname, jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
  return agent;
}

function clientAt(url: string, added: Record<string, string>, ca?: string): Promise<Client> {
  const fetchImpl = ((input: string, init?: RequestInit) => {
    const headers = { ...Object.fromEntries(new Headers(init?.headers)), ...added };
    return fetch(input, { ...init, headers, tls: { ca }, proxy: false } as BunFetchRequestInit);
  }) as typeof fetch;
  const transports = [new JsonRpcTransportFactory({ fetchImpl })];
  return new ClientFactory({ transports, cardResolver: new DefaultAgentCardResolver({ fetchImpl }) }).createFromUrl(
    url,
  );
}

/** The official client of `site`'s agent, calling the destination `peer` through the mirror. */
export function mirrorClient(site: Site, peer: string, headers: Record<string, string> = {}): Promise<Client> {
  const url = `${site.made.loopback_url}/peers/${peer}/`;
  return clientAt(url, { authorization: `Bearer ${site.localToken}`, ...headers });
}

/** The official client, calling `site`'s external listener with an API key. */
export function keyClient(site: Site, key: string): Promise<Client> {
  return clientAt(site.made.url, { authorization: `Bearer ${key}` }, site.ca);
}

/** The argument of the client's `sendMessage` and `sendMessageStream`. The parameters are `sendMessage`'s. */
export function sdkMessage(...given: Parameters<typeof sendMessage>): SendMessageRequest {
  return SendMessageRequest.fromJSON(sendMessage(...given).params);
}

/** Every event of a client's stream, as wire JSON. */
export async function sdkEvents(stream: AsyncIterable<StreamResponse>): Promise<Json[]> {
  return Array.fromAsync(stream, (event) => StreamResponse.toJSON(event));
}

/** A task or message that the client returned, as wire JSON. */
export function wireJson(result: Task | Message): Json {
  return "messageId" in result ? Message.toJSON(result) : Task.toJSON(result);
}
