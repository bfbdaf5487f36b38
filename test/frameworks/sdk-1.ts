import { AgentCard, GetTaskRequest, SendMessageRequest, Task } from "a2a-sdk-1";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "a2a-sdk-1/client";
import { AgentEvent, type AgentExecutor, DefaultRequestHandler, InMemoryTaskStore } from "a2a-sdk-1/server";
import { agentCardHandler, jsonRpcHandler, restHandler, UserBuilder } from "a2a-sdk-1/server/express";
import express from "express";
import { answerTo, type Framework, fetchWith, listen } from "./framework.ts";

const executor: AgentExecutor = {
  async execute({ taskId: id, contextId, userMessage }, bus) {
    const artifacts = [{ artifactId: "answer", parts: [{ text: answerTo(userMessage.parts[0].content.value) }] }];
    bus.publish(
      AgentEvent.task(Task.fromJSON({ id, contextId, artifacts, status: { state: "TASK_STATE_COMPLETED" } })),
    );
    bus.finished();
  },
  async cancelTask() {},
};

/** The official 1.x server and client, on one binding only. */
export function sdkOver(protocolBinding: "JSONRPC" | "HTTP+JSON"): Framework {
  const [handler, Transport] =
    protocolBinding === "JSONRPC" ? [jsonRpcHandler, JsonRpcTransportFactory] : [restHandler, RestTransportFactory];
  return {
    serve(port) {
      const card = AgentCard.fromJSON({
        name: "SDK",
        description: "Repeats.",
        version: "1",
        supportedInterfaces: [{ url: `http://127.0.0.1:${port}/a2a`, protocolBinding, protocolVersion: "1.0" }],
        capabilities: { streaming: true },
      });
      const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
      const app = express()
        .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
        .use("/a2a", handler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
      return listen(app, port);
    },
    async ask(baseUrl, token, text) {
      const factory = new ClientFactory({ transports: [new Transport({ fetchImpl: fetchWith(token) })] });
      const client = await factory.createFromUrl(baseUrl);
      const request = (): SendMessageRequest =>
        SendMessageRequest.fromJSON({
          message: { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text }] },
        });
      const sent = (await client.sendMessage(request())) as Task;
      const [streamed] = await Array.fromAsync(client.sendMessageStream(request()));
      const read = await client.getTask(GetTaskRequest.fromJSON({ id: sent.id }));
      return [sent, streamed.payload.value as Task, read].map((task) => task.artifacts[0].parts[0].content.value);
    },
  };
}
