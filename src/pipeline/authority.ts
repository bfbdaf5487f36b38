import type { ChainEvent } from "../audit/events.ts";
import type { Grant } from "../authority/grant.ts";
import type { ActionClass, Human, Terms } from "../authority/issuer.ts";
import { NO_LIMITS } from "../authority/limits.ts";
import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import type { Destination } from "../peers/destination.ts";
import type { AgentContext } from "./context.ts";
import type { OutboundRequest } from "./outbound.ts";

/** A new chain, under the destination's class if none is named. */
export interface Origination {
  mode: "originate";
  classOfAction?: string;
  human: Human;
}

/** The authority that a send asks for: a new chain, one that the agent names by its token id, or one that is at hand. */
export type AuthorityRequest =
  Origination | { mode: "continue"; presenterTokenId: string } | { mode: "forward"; grant: Grant; audience: string };

export function classOf({ classes }: AgentContext, name: string | undefined): ActionClass {
  if (name === undefined) {
    throw new Refusal(
      "ERR_CONFIG_ERROR",
      "the destination needs a class_of_action, or there must be a class called default",
    );
  }
  const terms = classes.get(name);
  if (!terms) throw new Refusal("ERR_CLASS_OF_ACTION_NOT_FOUND");
  return terms;
}

/** Starts a chain. Returns it with its `mint` event. */
export function mint(
  agent: AgentContext,
  call: Call,
  terms: Terms,
  human: Human,
  taskRef: string | undefined,
): [Grant, ChainEvent] {
  const grant = agent.issuer.mint(terms, human);
  return [grant, agent.auditEvents.chain("mint", call, grant, { task_ref: taskRef, originator_issuer: human.iss })];
}

/** The live authority that the agent asks to continue. */
export async function continuedGrant(agent: AgentContext, presenterTokenId: string, taskRef: string): Promise<Grant> {
  const grant = await agent.sending?.continuations.find(presenterTokenId, taskRef);
  if (!grant) throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
  agent.authorizer.permitContinuing(grant);
  await agent.verifier.checkBeforeContinuing(grant).catch((error: unknown) => {
    const { code, detail } = Refusal.from(error);
    throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", `it can no longer be passed on: ${detail ?? code}`);
  });
  return grant;
}

/** The authority that a send passes on, if it does not start a chain. */
export async function receivedGrant(
  agent: AgentContext,
  { authority, taskRef = "" }: OutboundRequest,
): Promise<Grant | undefined> {
  if (authority.mode === "originate") return undefined;
  if (authority.mode === "continue") return continuedGrant(agent, authority.presenterTokenId, taskRef);
  if (authority.grant.token.caveats.length > 1) await agent.verifier.checkBeforeContinuing(authority.grant);
  return authority.grant;
}

/** The token for one send: `received` or a new chain, narrowed to the destination. An external agent gets none. */
export function delegate(
  agent: AgentContext,
  call: Call,
  request: OutboundRequest,
  destination: Destination,
  received: Grant | undefined,
): Grant | undefined {
  const { authority, predicates, taskRef = "", operation } = request;
  if (destination.kind === "outside") {
    if ([...predicates.keys()].every((name) => name === "task_ref")) return undefined;
    throw new Refusal("ERR_INVALID_REQUEST", "additional_predicates: cannot limit an agent that has no AAC");
  }
  const [parent, minted] =
    authority.mode === "originate"
      ? mint(
          agent,
          call,
          classOf(agent, authority.classOfAction ?? destination.classOfAction),
          authority.human,
          taskRef,
        )
      : [received as Grant];
  if (operation.kind === "native") return agent.issuer.delegate(parent, destination.terms, predicates);
  try {
    const grant = agent.issuer.delegate(parent, destination.terms, new Map(predicates).set("task_ref", taskRef));
    if (minted) call.events.push(minted);
    return grant;
  } catch (error) {
    if (!(error instanceof Refusal && error.code === "ERR_CHAIN_INVALID")) throw error;
    try {
      if (minted) agent.issuer.delegate(parent, destination.terms, NO_LIMITS.predicates);
    } catch {
      // It fails without the agent's predicates too, so the mistake is the operator's.
      throw new Refusal("ERR_CONFIG_ERROR", `the destination's predicates do not fit the class; ${error.detail}`);
    }
    throw new Refusal("ERR_INVALID_REQUEST", error.detail);
  }
}
