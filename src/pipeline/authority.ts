import type { Operation } from "../a2a/operation.ts";
import type { ChainEvent } from "../audit/events.ts";
import { amountIn, grantedAmount } from "../authority/amounts.ts";
import type { Grant } from "../authority/grant.ts";
import { agentAsHuman, isPerson } from "../authority/human.ts";
import type { ActionClass, Human, Terms } from "../authority/issuer.ts";
import { conflict, NO_LIMITS } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import { splitOwner } from "../authz/principal.ts";
import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import type { Destination } from "../peers/destination.ts";
import { grantOf, type KeptCaller } from "../store/callers.ts";
import type { AgentContext } from "./context.ts";
import type { OutboundRequest } from "./outbound.ts";
import { type Draw, originatedAmount, planDraw } from "./outbound-budget.ts";

/** A new chain, under the destination's class if none is named. */
export interface Origination {
  mode: "originate";
  classOfAction?: string;
  human: Human;
  /** A person's access token, which is verified and then takes the place of `human`. */
  humanToken?: string;
}

/** The authority that a send asks for. */
export type AuthorityRequest =
  | Origination
  /** That of the caller with this token id or call id. */
  | { mode: "continue"; presenterTokenId: string }
  /** That of the caller whom a `tracestate` handle named. If it has no chain, `otherwise` starts one within its limits. */
  | { mode: "caller"; caller: KeptCaller; otherwise: Origination }
  /** That of the native delivery which the agent has decided to forward. */
  | { mode: "forward"; grant: Grant; audience: string };

/** What a send's token is made from: a chain that was received, or else a new one. */
export interface Basis {
  received?: Grant;
  origination?: { className: string; terms: ActionClass; human: Human };
  /** The caller that the send is made for, if there is one. */
  caller?: KeptCaller;
  taskRef: string | undefined;
  predicates: Predicates;
  draw?: Draw;
}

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
  const fields: Partial<ChainEvent> = { task_ref: taskRef, originator_issuer: human.iss };
  // The vendor's events never name the person.
  if (isPerson(human) && !agent.rules.capabilities.vendorContract) {
    fields.originator_subject = human.sub;
    fields.originator_status = human.verified ? "verified" : "claimed";
  }
  return [grant, agent.auditEvents.chain("mint", call, grant, fields)];
}

/** A chain names its person for good, so a token that comes with a continued send would be passed over in silence. */
export function humanTokenMisplaced(): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", "X-AAC-Human-Token goes only with a send that starts a chain");
}

/** The live caller that the agent names by its id. A chain must also be named by its `task_ref`. */
export async function callerNamed(
  { callers }: AgentContext,
  id: string,
  taskRef: string | undefined,
): Promise<KeptCaller> {
  const caller = await callers.byId(id);
  const signed = caller && grantOf(caller)?.limits.predicates.get("task_ref");
  if (!caller || (signed ?? taskRef) !== taskRef) throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
  return caller;
}

/** A caller's chain, if it has one. Throws unless the agent may still act for that caller. */
export async function liveGrantOf(agent: AgentContext, caller: KeptCaller): Promise<Grant | undefined> {
  const grant = grantOf(caller);
  agent.authorizer.permitActingFor(caller.owner, grant);
  // A thief can leave out its seal, and the chain itself then shows nothing of the key that presented it.
  if (caller.workloadKey && agent.authorizer.isKeyWithdrawn(splitOwner(caller.owner)[0], caller.workloadKey))
    throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", "the caller's key was withdrawn by its CA");
  await (grant && agent.verifier.checkBeforeContinuing(grant))?.catch((error: unknown) => {
    const { code, detail } = Refusal.from(error);
    throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", `it can no longer be passed on: ${detail ?? code}`);
  });
  return grant;
}

/** Finds the authority for a send, and plans its amount. The chain goes in `facts` first, so that a refusal is audited with it. */
export async function findBasis(
  agent: AgentContext,
  request: OutboundRequest,
  destination: Destination,
  facts: { grant?: Grant },
): Promise<Basis> {
  const { authority, taskRef, predicates } = request;
  if (authority.mode === "originate") return originate(agent, request, destination, authority);
  if (authority.mode === "forward") {
    const { grant } = authority;
    if (grant.token.caveats.length > 1) await agent.verifier.checkBeforeContinuing(grant);
    const draw = await drawOnChain(agent, request, destination, grant, undefined);
    return { received: grant, taskRef, predicates, draw };
  }

  const caller =
    authority.mode === "caller" ? authority.caller : await callerNamed(agent, authority.presenterTokenId, taskRef);
  const received = await liveGrantOf(agent, caller);
  facts.grant = received;
  if (destination.kind === "outside") {
    if (!agent.rules.capabilities.budgets || !caller.isLimited || destination.ownAuthority)
      return { received, caller, taskRef, predicates };
    const detail =
      "the caller set limits, which an agent that has no AAC cannot enforce; if it may be called all the same, give the destination own_authority: true";
    throw new Refusal("ERR_INVALID_REQUEST", detail);
  }
  if (!received) {
    const otherwise: Origination =
      authority.mode === "caller" ? authority.otherwise : { mode: "originate", human: agentAsHuman(agent.self) };
    return originate(agent, request, destination, otherwise, caller);
  }
  const draw = await drawOnChain(
    agent,
    request,
    destination,
    received,
    authority.mode === "caller" || !grantedAmount(received.limits) ? caller : undefined,
  );
  const funder = draw?.callerId && draw.callerId !== caller.id ? await agent.callers.byId(draw.callerId) : caller;
  const grant = funder === caller ? received : funder && (await liveGrantOf(agent, funder));
  if (!grant) throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
  return { received: grant, caller, taskRef: grant.limits.predicates.get("task_ref") ?? taskRef, predicates, draw };
}

/** Without `caller`, the token alone says whose budget it is. */
async function drawOnChain(
  { rules, ledger, clock }: AgentContext,
  request: OutboundRequest,
  destination: Destination,
  grant: Grant,
  caller: KeptCaller | undefined,
): Promise<Draw | undefined> {
  const hasAmount = grantedAmount(grant.limits) !== undefined || caller?.budgetId !== undefined;
  if (!rules.capabilities.budgets || !hasAmount || destination.kind !== "aac") return undefined;
  const budget = await (caller
    ? caller.budgetId
      ? ledger.budget(caller.budgetId)
      : undefined
    : ledger.budgetOfToken(grant.tokenId));
  return planDraw(request, budget, grant.tokenId, [amountIn(destination.terms.predicates)], clock.now());
}

/** A new chain. One that is made for a caller stays within that caller's limits. */
async function originate(
  agent: AgentContext,
  request: OutboundRequest,
  destination: Destination,
  { classOfAction, human: stated, humanToken }: Origination,
  caller?: KeptCaller,
): Promise<Basis> {
  const { taskRef } = request;
  const given = humanToken === undefined ? stated : await agent.providers.person(humanToken);
  const human = given.verified ? given : (caller?.person ?? given);
  if (human.verified) agent.authorizer.permitPerson(human);
  if (destination.kind === "outside") return { taskRef, predicates: request.predicates };
  const className = classOfAction ?? destination.classOfAction;
  const terms = classOf(agent, className);
  const predicates = new Map(Object.entries(caller?.predicates ?? {}));
  const callerHasAmount = predicates.delete("amount_max") || caller?.budgetId !== undefined;
  for (const [name, value] of request.predicates) {
    const problem = conflict(name, predicates.get(name), value);
    if (problem)
      throw new Refusal("ERR_INVALID_REQUEST", `the agent's predicates try to ${problem}, which its caller set`);
    predicates.set(name, value);
  }
  const basis: Basis = { origination: { className: className as string, terms, human }, caller, taskRef, predicates };
  if (!agent.rules.capabilities.budgets) return basis;
  const limits = [amountIn(destination.terms.predicates), amountIn(terms.predicates)];
  if (caller && callerHasAmount) {
    const budget = caller.budgetId ? await agent.ledger.budget(caller.budgetId) : undefined;
    return { ...basis, draw: planDraw(request, budget, caller.id, limits, agent.clock.now()) };
  }
  const amount = originatedAmount(request, limits);
  return amount === undefined ? basis : { ...basis, draw: { amount } };
}

/** Signs the token for one send, narrowed to the destination. An external agent gets none. */
export function delegate(
  agent: AgentContext,
  call: Call,
  { kind }: Operation,
  destination: Destination,
  basis: Basis,
): Grant | undefined {
  const { origination, received, taskRef = "", draw } = basis;
  if (destination.kind === "outside") {
    if ([...basis.predicates.keys()].every((name) => name === "task_ref")) return undefined;
    throw new Refusal("ERR_INVALID_REQUEST", "additional_predicates: cannot limit an agent that has no AAC");
  }
  const predicates = new Map(basis.predicates);
  if (draw) predicates.set("amount_max", String(draw.amount));
  const [parent, minted] = origination
    ? mint(agent, call, origination.terms, origination.human, taskRef)
    : [received as Grant];
  if (kind === "native") return agent.issuer.delegate(parent, destination.terms, predicates);
  try {
    const grant = agent.issuer.delegate(parent, destination.terms, predicates.set("task_ref", taskRef));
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
