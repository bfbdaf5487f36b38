import { METHOD_NAMES, V03_EXTENSIONS_HEADER } from "../../a2a/dialects/v03-names.ts";
import { V03_PARAMS } from "../../a2a/dialects/v03-read.ts";
import { v03Result } from "../../a2a/dialects/v03-write.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { readRpcEnvelope } from "../../a2a/request.ts";
import { RpcError } from "../../a2a/rpc.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { firstIssue, jsonBytes } from "../../lib/json/text.ts";
import { type Binding, translatedOperation } from "../binding.ts";
import { JSON_RPC } from "../jsonrpc/binding.ts";
import { readA2aBody } from "../jsonrpc/decode.ts";

const CURRENT_NAMES = new Map(Object.entries(METHOD_NAMES).map(([current, old]) => [old, current]));

function unknownMethod(method: string): RpcError {
  return Object.hasOwn(METHOD_NAMES, method) || method === "ListTasks"
    ? new RpcError("VERSION_NOT_SUPPORTED", "This is an A2A 1.0 method; send it with the header A2A-Version: 1.0")
    : new RpcError("METHOD_NOT_FOUND", "A2A 0.3 has no such method");
}

function translateRequest(value: unknown): JsonObject {
  const { id, method: given, params } = readRpcEnvelope(value);
  const method = CURRENT_NAMES.get(given);
  const translated = V03_PARAMS[method ?? ""]?.safeParse(params);
  if (!translated) throw unknownMethod(given);
  if (!translated.success) throw new RpcError("INVALID_PARAMS", firstIssue(translated.error, ["params"]));
  return { jsonrpc: "2.0", id, method, params: translated.data };
}

/** A2A 0.3 over JSON-RPC, for one call. Its errors are written as in 1.0. */
export function v03Binding(): Binding {
  let operation: A2aOperation | undefined;
  return {
    ...JSON_RPC,
    extensionsHeader: V03_EXTENSIONS_HEADER,
    async decode(call, rules) {
      const { headers } = call.request;
      const { value, bytes } = await readA2aBody(call, rules);
      const extensions = headers.get(V03_EXTENSIONS_HEADER) || headers.get("a2a-extensions") || null;
      operation = translatedOperation(translateRequest(value), bytes, "0.3", rules, { version: "1.0", extensions });
      return operation;
    },
    encode(reply) {
      if (reply.errorCode !== undefined || !operation) return reply.bytes;
      const { id, method } = operation.request;
      return jsonBytes({ jsonrpc: "2.0", id, result: v03Result(method, reply) });
    },
  };
}
