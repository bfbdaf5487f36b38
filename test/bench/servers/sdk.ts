// The official SDK's server, for Node. It answers by itself, so it makes no request to an agent.
import { createHash, createPublicKey, randomUUID, timingSafeEqual } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { AgentCard, Message } from "@a2a-js/sdk";
import { AgentEvent, type AgentExecutor, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { jsonRpcHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { jwtVerify } from "jose";

const [port, cert = "", key = "", publicKeyFile = "", apiKey = ""] = process.argv.slice(2);
const publicKey = createPublicKey(readFileSync(publicKeyFile));
const hashOf = (text: string): Buffer => createHash("sha256").update(text).digest();
const keyHash = hashOf(apiKey);

async function authenticate(request: express.Request): Promise<void> {
  const [token, proof] = [request.get("authorization")?.slice(7) ?? "", request.get("dpop")];
  if (proof) await jwtVerify(token, publicKey).then(() => jwtVerify(proof, publicKey));
  else if (!timingSafeEqual(hashOf(token), keyHash)) throw new Error("wrong key");
}

const executor: AgentExecutor = {
  async execute({ contextId }, bus) {
    const reply = { messageId: randomUUID(), contextId, role: "ROLE_AGENT", parts: [{ text: "Quoted." }] };
    bus.publish(AgentEvent.message(Message.fromJSON(reply)));
  },
  async cancelTask() {},
};
const card = AgentCard.fromJSON({
  supportedInterfaces: [
    { url: `https://localhost:${port}/a2a/v1`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
  ],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);

const app = express();
app.use((request, response, next) => authenticate(request).then(next, () => response.sendStatus(403)));
app.use("/a2a/v1", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
createServer({ cert: readFileSync(cert), key: readFileSync(key) }, app).listen(Number(port), "127.0.0.1");
