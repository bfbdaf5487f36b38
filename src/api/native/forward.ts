import type { Grant } from "../../authority/grant.ts";
import type { Branch } from "../../backends/native/decision.ts";
import { Call } from "../../http/call.ts";
import { Refusal } from "../../lib/errors.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { Outbound } from "../../pipeline/outbound.ts";
import type { Calls } from "../calls.ts";

/** Carries out one branch of an agent's `forward` decision in the background. It ends in one `dispatch` event. */
export function forward(
  agent: AgentContext,
  calls: Calls,
  grant: Grant,
  branch: Branch,
  trace: Record<string, string>,
): Promise<void> {
  const {
    destination: { name: destination, terms },
    predicates,
    operation,
  } = branch;
  const call = new Call("forward", agent.clock, trace);
  const authority = { mode: "forward", grant, audience: terms.audience } as const;
  return calls.background(call, () =>
    new Outbound(agent, call)
      .send({ destination, authority, taskRef: operation.taskRef, predicates, operation })
      .catch((error: unknown) => {
        const { code, detail } = Refusal.from(error);
        agent.log.warn("a forward failed", { destination, root_token_id: grant.rootTokenId, code, cause: detail });
        throw error;
      }),
  );
}
