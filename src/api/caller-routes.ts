import type { A2aOperation } from "../a2a/operation.ts";
import { isTaskRef, TASK_REF_RULE } from "../authority/predicates.ts";
import { Refusal } from "../lib/errors.ts";
import { type InboundRoute, receive } from "../pipeline/inbound.ts";
import { a2aRoutes } from "./a2a-routes.ts";
import type { Binding } from "./binding.ts";
import type { Router } from "./router.ts";
import type { A2aApi, Api } from "./routes.ts";

/** A2A for callers. Every dialect passes the same inbound pipeline. */
export function callerRoutes({ agent, calls }: Api, { backend, slots, maxConcurrent }: A2aApi): Router {
  const routeFor = (binding: Binding): InboundRoute<A2aOperation> => ({
    kind: "a2a",
    slots,
    maxConcurrent,
    deadlineMs: agent.timeouts.deadlineMs,
    backend,
    decode(call, { grant }) {
      if (grant && !isTaskRef(grant.limits.predicates.get("task_ref") ?? "")) {
        throw new Refusal("ERR_CHAIN_INVALID", `an A2A chain needs a task_ref of ${TASK_REF_RULE}`);
      }
      return binding.decode(call, agent.rules);
    },
  });
  return a2aRoutes(calls, "a2a", agent.rules.capabilities, (call, _, binding) => {
    call.endWithCaller();
    return receive(agent, routeFor(binding), call);
  });
}
