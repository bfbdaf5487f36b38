// The least that a Bun proxy can do for a verified call: TLS, two signature checks and one request to the agent.
import { createPublicKey, verify } from "node:crypto";
import { readFileSync } from "node:fs";
import { nextLoopIteration } from "../../../src/lib/event-loop.ts";

const [port, cert = "", key = "", publicKeyFile = "", agent = ""] = process.argv.slice(2);
const publicKey = createPublicKey(readFileSync(publicKeyFile));
const session = new Bun.FetchSession({ proxy: false });
const headers = { "content-type": "application/json" };

function isSigned(jwt: string): boolean {
  const dot = jwt.lastIndexOf(".");
  const [input, signature] = [Buffer.from(jwt.slice(0, dot)), Buffer.from(jwt.slice(dot + 1), "base64url")];
  return verify(null, input, publicKey, signature);
}

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(port),
  tls: { cert: Bun.file(cert), key: Bun.file(key) },
  async fetch(request) {
    // The floor gets the same batching as the sidecar.
    await nextLoopIteration();
    const [token, proof] = [request.headers.get("authorization") ?? "", request.headers.get("dpop") ?? ""];
    if (!isSigned(token.slice(7)) || !isSigned(proof)) return new Response(null, { status: 403 });
    const reply = await fetch(agent, { method: "POST", headers, body: await request.bytes(), session });
    return new Response(await reply.bytes(), { headers });
  },
});
