import { A2A_PATH } from "../../a2a/card.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { isTaskRef, TASK_REF_RULE } from "../../authority/predicates.ts";
import { Refusal } from "../../lib/errors.ts";
import { type InboundRoute, receive } from "../../pipeline/inbound.ts";
import { newRouter, type Router } from "../router.ts";
import type { A2aApi, Api } from "../routes.ts";
import { decodeJsonRpc } from "./decode.ts";

/** A2A 1.0 over JSON-RPC, for callers. */
export function jsonRpcRoutes({ agent, calls }: Api, { backend, slots, maxConcurrent }: A2aApi): Router {
  const route: InboundRoute<A2aOperation> = {
    kind: "a2a",
    slots,
    maxConcurrent,
    deadlineMs: agent.timeouts.deadlineMs,
    backend,
    decode(call, { grant }) {
      if (grant && !isTaskRef(grant.limits.predicates.get("task_ref") ?? "")) {
        throw new Refusal("ERR_CHAIN_INVALID", `an A2A chain needs a task_ref of ${TASK_REF_RULE}`);
      }
      return decodeJsonRpc(call, agent.rules);
    },
  };
  return newRouter().post(
    A2A_PATH,
    calls.handler("a2a", (call) => {
      call.endWithCaller();
      return receive(agent, route, call);
    }),
  );
}
