import type { Context } from "hono";
import type { Capabilities } from "../a2a/capabilities.ts";
import { A2A_PATH, REST_PATH } from "../a2a/card.ts";
import { negotiationOf } from "../a2a/request.ts";
import type { CallRoute, HttpCall } from "../http/call.ts";
import type { InboundAnswer } from "../pipeline/inbound.ts";
import type { Binding } from "./binding.ts";
import type { Calls } from "./calls.ts";
import { JSON_RPC } from "./jsonrpc/binding.ts";
import { restBinding } from "./rest/binding.ts";
import { newRouter, type Router, type RouterEnv } from "./router.ts";
import { v03Binding } from "./v03/binding.ts";

/** A2A 1.0 §3.6: a request that names no version is in 0.3. */
const V03 = /^(0\.3(\.\d{1,9})?)?$/;

/** Serves every dialect that the profile allows, and runs the same `steps` for all of them. */
export function a2aRoutes(
  calls: Calls,
  route: CallRoute,
  capabilities: Capabilities,
  steps: (call: HttpCall, context: Context<RouterEnv>, binding: Binding) => Promise<Response | InboundAnswer>,
): Router {
  if (capabilities.vendorContract) return newRouter().post(A2A_PATH, calls.handler(route, steps));
  const byVersion = (request: Request): Binding =>
    V03.test(negotiationOf(request, capabilities).version ?? "") ? v03Binding() : JSON_RPC;
  return newRouter()
    .post(A2A_PATH, calls.handler(route, steps, byVersion))
    .on(["GET", "POST", "DELETE"], `${REST_PATH}/*`, calls.handler(route, steps, restBinding));
}
