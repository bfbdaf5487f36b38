import { randomUUID } from "node:crypto";
import { RpcError, rpcIdOf } from "../a2a/rpc.ts";
import { type CallContext, PairingError, verifyCall } from "../client/context.ts";
import { spent } from "../client/sidecar.ts";
import type { Message } from "../client/types.ts";
import type { Config } from "../config/load.ts";
import { jsonResponse } from "../http/responses.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { AS_OPTION, actingConfig } from "./agent-options.ts";
import { type Command, tell } from "./command.ts";
import { untilStopped } from "./context.ts";

function answerA2a(request: { method?: string; params?: { message?: Message } }, { caller }: CallContext): string {
  const id = rpcIdOf(request);
  const sent = request.params?.message;
  if (!sent) return new RpcError("TASK_NOT_FOUND", "The echo agent keeps no tasks").body(id);
  const said = sent.parts.flatMap((part) => part.text ?? []).join(" ");
  const parts = [{ text: `Echo for ${caller}: ${said}` }];
  const message = {
    messageId: randomUUID(),
    contextId: sent.contextId || randomUUID(),
    role: "ROLE_AGENT",
    parts,
    metadata: spent(0),
  };
  return JSON.stringify({ jsonrpc: "2.0", id, result: { message } });
}

function answerNative(): string {
  return JSON.stringify({
    action: "settle",
    spent: "0",
    settlement_id: `echo-${randomUUID()}`,
    action_summary: "The echo agent did nothing.",
  });
}

/** Serves the configured handlers. It answers only calls that carry the sidecar's pairing signature. */
function startEcho(config: Config, onCall: (context: CallContext) => void): { urls: string[]; stop(): void } {
  const secret = config.sidecar.agent_invoke_auth?.secret_file.content;
  const handlers = [
    { url: URL.parse(config.a2a?.local_handler_url ?? ""), answer: answerA2a },
    { url: URL.parse(config.sidecar.agent_invoke_url ?? ""), answer: answerNative },
  ].flatMap(({ url, answer }) => (url ? [{ url, answer }] : []));
  if (!secret || handlers.length === 0 || handlers.some(({ url }) => url.protocol !== "http:")) {
    throw new OperatorError("The echo agent needs a pairing secret and an http:// a2a.local_handler_url. Set them.");
  }
  const serve = async (request: Request): Promise<Response> => {
    const handler = handlers.find(({ url }) => url.pathname === new URL(request.url).pathname);
    if (!handler) return new Response(null, { status: 404 });
    try {
      const body = await request.bytes();
      const context = verifyCall(secret, { method: request.method, url: request.url, headers: request.headers, body });
      onCall(context);
      return jsonResponse(handler.answer(JSON.parse(Buffer.from(body).toString()), context));
    } catch (error) {
      return new Response(null, { status: error instanceof PairingError ? 401 : 400 });
    }
  };
  const servers = [...new Map(handlers.map(({ url }) => [url.host, url])).values()].map(({ host, hostname, port }) => {
    try {
      return Bun.serve({
        hostname: hostname.replace(/^\[|\]$/g, ""),
        port: Number(port || 80),
        development: false,
        fetch: serve,
      });
    } catch (error) {
      throw new OperatorError(
        `Cannot listen on ${host}: ${messageOf(error)} Stop what runs there, or change the handler's URL.`,
      );
    }
  });
  return {
    urls: handlers.map(({ url }) => url.href),
    stop: () => void Promise.all(servers.map((server) => server.stop(true))),
  };
}

export const echo: Command = {
  options: AS_OPTION,
  async run(input) {
    const { urls } = startEcho(actingConfig(input), ({ caller, chain, predicates }) => {
      const fields = { caller, task_ref: chain?.taskRef, predicates };
      input.result(fields, `verified call from ${caller} with ${JSON.stringify(predicates)}`);
    });
    tell(`The echo agent is ready at ${urls.join(" and ")}`);
    await untilStopped();
  },
};
