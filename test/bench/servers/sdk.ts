// The official SDK's server, for Node. It answers by itself, so it makes no request to an agent.
import { createHash, createPublicKey, randomUUID, timingSafeEqual } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { AgentCard, Message, Task, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, type AgentExecutor, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { jsonRpcHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { jwtVerify } from "jose";
import { PACE_MS, PACED_EVENTS } from "./behaviours.ts";

const [port, cert = "", key = "", publicKeyFile = "", apiKey = ""] = process.argv.slice(2);
const publicKey = createPublicKey(readFileSync(publicKeyFile));
const hashOf = (text: string): Buffer => createHash("sha256").update(text).digest();
const keyHash = hashOf(apiKey);

async function authenticate(request: express.Request): Promise<void> {
  const [token, proof] = [request.get("authorization")?.slice(7) ?? "", request.get("dpop")];
  if (proof) await jwtVerify(token, publicKey).then(() => jwtVerify(proof, publicKey));
  else if (!apiKey) await jwtVerify(token, publicKey);
  else if (!timingSafeEqual(hashOf(token), keyHash)) throw new Error("wrong key");
}

const executor: AgentExecutor = {
  async execute({ contextId, taskId, userMessage }, bus) {
    const message = { messageId: randomUUID(), contextId, role: "ROLE_AGENT", parts: [{ text: "Quoted." }] };
    // An executor does not see the request's id, so the message's id starts with it.
    const [behaviour] = userMessage.messageId.split(":");
    if (behaviour !== "task" && behaviour !== "paced")
      return bus.publish(AgentEvent.message(Message.fromJSON(message)));
    const status = (isLast: boolean) => ({ state: isLast ? "TASK_STATE_COMPLETED" : "TASK_STATE_WORKING", message });
    bus.publish(AgentEvent.task(Task.fromJSON({ id: taskId, contextId, status: status(behaviour === "task") })));
    for (let left = behaviour === "paced" ? PACED_EVENTS : 0; left > 0; left--) {
      await sleep(PACE_MS);
      const update = TaskStatusUpdateEvent.fromJSON({ taskId, contextId, status: status(left === 1) });
      bus.publish(AgentEvent.statusUpdate(update));
    }
    bus.finished();
  },
  async cancelTask() {},
};
const card = AgentCard.fromJSON({
  capabilities: { streaming: true },
  supportedInterfaces: [
    { url: `https://localhost:${port}/a2a/v1`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
  ],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);

const app = express();
app.use((request, response, next) => authenticate(request).then(next, () => response.sendStatus(403)));
app.use(express.json({ limit: "8mb" }));
app.use("/a2a/v1", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
createServer({ cert: readFileSync(cert), key: readFileSync(key) }, app).listen(Number(port), "127.0.0.1");
