import { randomUUID } from "node:crypto";
import type { CallContext } from "../../src/client/context.ts";

/** A JSON value that a test reaches into freely, and lets `expect` judge. */
export type Json = ReturnType<typeof JSON.parse>;

export function rpc(method: string, params: unknown, id: string | number = 1): Json {
  return { jsonrpc: "2.0", id, method, params };
}

/** A `SendMessage` request with a new message id. `message` and `params` add or replace members. */
export function sendMessage(text = "hello", message: Json = {}, params: Json = {}): Json {
  return rpc("SendMessage", {
    message: { messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }], ...message },
    ...params,
  });
}

export function agentMessage(text: string, more: Json = {}): Json {
  return { messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }], ...more };
}

export function resultFor(request: Json, result: unknown): Json {
  return { jsonrpc: "2.0", id: request.id, result };
}

/** A dispatch envelope that originates under the class that `init` writes. */
export function envelope(destination: string, more: Json = {}): Json {
  return {
    schema_version: "aac.a2a.egress.v1",
    dispatch_id: randomUUID(),
    destination_profile: destination,
    task_ref: `task-${randomUUID()}`,
    authority: {
      mode: "originate",
      class_of_action: "default",
      human_originator: { iss: "https://login.example", sub: "ada", auth_time_unix_seconds: 1_700_000_000 },
    },
    additional_predicates: {},
    a2a_request: sendMessage(),
    ...more,
  };
}

/** Strings and bytes go as they are. */
export function asBytes(body: unknown): Buffer {
  return Buffer.from(typeof body === "string" || body instanceof Uint8Array ? body : JSON.stringify(body));
}

export interface Answered {
  status: number;
  headers: Headers;
  text: string;
  json: Json;
  /** The code of an error envelope or of a JSON-RPC error. */
  code: string | number | undefined;
}

export async function answered(pending: Response | Promise<Response>): Promise<Answered> {
  const response = await pending;
  const text = await response.text();
  const json = response.headers.get("content-type")?.startsWith("application/json") ? JSON.parse(text) : undefined;
  return { status: response.status, headers: response.headers, text, json, code: json?.error?.code };
}

/** The status and the error code, such as `403 ERR_DPOP_REPLAY` or `200 -32602`. With no error, the status alone. */
export function verdict({ status, code }: Answered): string {
  return code === undefined ? `${status}` : `${status} ${code}`;
}

/** A dispatch envelope that continues the authority with which a call reached the agent. */
export function continuing({ context }: { context: CallContext }, destination: string, more: Json = {}): Json {
  const authority = { mode: "continue", presenter_token_id: context.chain?.presenterTokenId };
  return envelope(destination, { task_ref: context.chain?.taskRef, authority, ...more });
}

/** The JSON of each event of a stream from the sidecar, as it arrives. */
export async function* eventsOf(response: Response): AsyncGenerator<Json> {
  let pending = "";
  for await (const chunk of response.body?.pipeThrough(new TextDecoderStream()) ?? []) {
    const lines = (pending + chunk).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}
