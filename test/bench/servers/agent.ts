// An agent that costs as little as possible. Arguments: PORT, then CERT and KEY to serve TLS.
import { PACE_MS, PACED_EVENTS, SLOW_MS } from "./behaviours.ts";

const [port, cert, key] = process.argv.slice(2);
const MESSAGE = { messageId: "reply", role: "ROLE_AGENT", parts: [{ text: "Quoted." }] };
const DECISION = JSON.stringify({ action: "refuse", reason: "Nothing to do." });
/** The request's id chooses the behaviour, and stands near the start, so no large body needs parsing. */
const HEAD = /"id":(\d+|"[^"]*"),"method":"(\w+)"(?:,"params":\{"id":"([^"]+)")?/;

function answer(id: string, result: unknown): string {
  return `{"jsonrpc":"2.0","id":${id},"result":${JSON.stringify(result)}}`;
}

function task(id: string, state: string): object {
  return { id, contextId: id, status: { state, message: MESSAGE } };
}

/** A task that starts, and that ends only if its events are paced. */
function stream(rpcId: string): Response {
  const id = crypto.randomUUID();
  const body = new ReadableStream({
    async start(controller) {
      const send = (result: unknown): void => controller.enqueue(`data: ${answer(rpcId, result)}\n\n`);
      send({ task: task(id, "TASK_STATE_WORKING") });
      if (rpcId !== '"paced"') return;
      for (let left = PACED_EVENTS; left > 0; left--) {
        await Bun.sleep(PACE_MS);
        const state = left > 1 ? "TASK_STATE_WORKING" : "TASK_STATE_COMPLETED";
        send({ statusUpdate: { taskId: id, contextId: id, status: { state, message: MESSAGE } } });
      }
      controller.close();
    },
  });
  return new Response(body, { headers: { "content-type": "text/event-stream" } });
}

function result(rpcId: string, taskId: string | undefined): object {
  if (taskId) return task(taskId, "TASK_STATE_COMPLETED");
  return rpcId === '"task"' ? { task: task(crypto.randomUUID(), "TASK_STATE_COMPLETED") } : { message: MESSAGE };
}

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(port),
  idleTimeout: 0,
  tls: cert && key ? { cert: Bun.file(cert), key: Bun.file(key) } : undefined,
  async fetch(request) {
    const head = Buffer.from(await request.arrayBuffer()).toString("latin1", 0, 160);
    const [, rpcId = "1", , taskId] = HEAD.exec(head) ?? [];
    if (request.headers.get("accept") === "text/event-stream") return stream(rpcId);
    if (rpcId === '"slow"') await Bun.sleep(SLOW_MS);
    const body = request.url.endsWith("/invoke") ? DECISION : answer(rpcId, result(rpcId, taskId));
    return new Response(body, { headers: { "content-type": "application/json" } });
  },
});
