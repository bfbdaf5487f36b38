// An agent that costs as little as possible. Arguments: PORT, then CERT and KEY to serve TLS.
const [port, cert, key] = process.argv.slice(2);

const answer = (result: unknown): string => JSON.stringify({ jsonrpc: "2.0", id: 1, result });
const REPLY = answer({ message: { messageId: "reply", role: "ROLE_AGENT", parts: [{ text: "Quoted." }] } });
const DECISION = JSON.stringify({ action: "refuse", reason: "Nothing to do." });

/** A task that starts and never ends. */
function openStream(): Response {
  const id = crypto.randomUUID();
  const first = `data: ${answer({ task: { id, contextId: id, status: { state: "TASK_STATE_WORKING" } } })}\n\n`;
  const body = new ReadableStream({ start: (controller) => controller.enqueue(first) });
  return new Response(body, { headers: { "content-type": "text/event-stream" } });
}

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(port),
  idleTimeout: 0,
  tls: cert && key ? { cert: Bun.file(cert), key: Bun.file(key) } : undefined,
  async fetch(request) {
    await request.bytes();
    if (request.headers.get("accept") === "text/event-stream") return openStream();
    const body = request.url.endsWith("/invoke") ? DECISION : REPLY;
    return new Response(body, { headers: { "content-type": "application/json" } });
  },
});
