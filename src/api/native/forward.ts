import type { Grant } from "../../authority/grant.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import type { Branch } from "../../backends/native/decision.ts";
import { Call } from "../../http/call.ts";
import { Refusal } from "../../lib/errors.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { Outbound } from "../../pipeline/outbound.ts";
import type { Forward, ForwardStore, StoredChain } from "../../store/forwards.ts";
import type { Calls } from "../calls.ts";

function stored({ text, seals, holders, tokenId }: Grant): StoredChain {
  return { text, seals, holders, tokenId };
}

/**
 * Signs one branch of an agent's `forward` decision and stores it with its amount, for `ForwardSender` to deliver.
 * Resolves to false if the branch is refused, which ends it with its `dispatch` event. Throws if it cannot be stored.
 */
export async function queueForward(
  agent: AgentContext,
  calls: Calls,
  store: ForwardStore,
  received: VerifiedGrant,
  { destination: { name: destination, terms }, predicates, operation }: Branch,
  trace: Record<string, string>,
): Promise<boolean> {
  const { taskRef, bytes: payload } = operation;
  const call = new Call("forward", agent.clock, trace);
  const authority = { mode: "forward", grant: received, audience: terms.audience } as const;
  const forwardOf = (grant: Grant, isFunded: boolean): Forward => ({
    destination,
    taskRef,
    payload,
    chain: stored(grant),
    received: { ...stored(received), presenter: received.presenter, workloadKey: received.presenterKey?.fingerprint },
    isFunded,
    trace,
  });
  try {
    const { grant, isFunded } = await new Outbound(agent, call).signAhead(
      { destination, authority, taskRef, predicates, operation },
      (reservation, signed) =>
        agent.sends.reserve({ ...reservation, alsoStore: (tx) => store.addWithin(tx, forwardOf(signed, true)) }),
    );
    if (!isFunded) await store.add(forwardOf(grant as Grant, false));
    call.finish(true);
    return true;
  } catch (error) {
    const { code, detail, cause } = Refusal.from(error);
    // A write that failed may be on disk all the same, so the branch may yet be sent.
    call.acted = code === "ERR_STATE_STORE_UNAVAILABLE";
    agent.log.warn("a forward failed", { destination, root_token_id: received.rootTokenId, code, cause: detail });
    await calls.background(call, () => Promise.reject(error));
    if (call.acted) throw new Refusal("ERR_OUTCOME_WITHHELD", null, { cause });
    return false;
  }
}
