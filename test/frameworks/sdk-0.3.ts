import type { AgentCard, MessageSendParams, Task } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory } from "@a2a-js/sdk/client";
import { type AgentExecutor, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { answerTo, fetchWith, listen } from "./framework.ts";

const executor: AgentExecutor = {
  async execute({ taskId, contextId, userMessage }, bus) {
    const artifact = { artifactId: "answer", parts: [{ kind: "text", text: answerTo(userMessage.parts[0].text) }] };
    bus.publish({ kind: "task", id: taskId, contextId, status: { state: "submitted" }, history: [userMessage] });
    bus.publish({ kind: "artifact-update", taskId, contextId, artifact });
    bus.publish({ kind: "status-update", taskId, contextId, status: { state: "completed" }, final: true });
    bus.finished();
  },
  async cancelTask() {},
};

export function serve(port: number): Promise<void> {
  const card: AgentCard = {
    name: "SDK 0.3",
    description: "Repeats.",
    version: "1",
    protocolVersion: "0.3.0",
    url: `http://127.0.0.1:${port}/a2a`,
    capabilities: { streaming: true },
    defaultInputModes: ["text/plain"],
    defaultOutputModes: ["text/plain"],
    skills: [],
  };
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
  const app = express()
    .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
    .use("/a2a", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
  return listen(app, port);
}

/** ADK and Strands take this factory to add a credential. */
export function clientFactory(token: string): ClientFactory {
  return new ClientFactory({ transports: [new JsonRpcTransportFactory({ fetchImpl: fetchWith(token) })] });
}

export async function ask(baseUrl: string, token: string, text: string): Promise<string[]> {
  const client = await clientFactory(token).createFromUrl(baseUrl);
  const request = (): MessageSendParams => ({
    message: { kind: "message", messageId: crypto.randomUUID(), role: "user", parts: [{ kind: "text", text }] },
  });
  const sent = (await client.sendMessage(request())) as Task;
  const events = await Array.fromAsync(client.sendMessageStream(request()));
  const read = await client.getTask({ id: sent.id });
  const streamed = events.at(-1).final && events.find(({ kind }) => kind === "artifact-update").artifact;
  return [sent.artifacts[0], streamed, read.artifacts[0]].map(({ parts }) => parts[0].text);
}
