import { peek } from "../a2a/answer.ts";
import { type Outcome, waitForCopies } from "../a2a/duplicate.ts";
import type { A2aOperation, Operation } from "../a2a/operation.ts";
import type { Reply } from "../a2a/reply.ts";
import type { Grant } from "../authority/grant.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { PeerAnswer } from "../egress/delivery.ts";
import { provesNotServed } from "../egress/peer-client.ts";
import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import { type Destination, findDestination } from "../peers/destination.ts";
import { refusalOutcome } from "../store/idempotency.ts";
import type { OutboundFacts } from "./audit-events.ts";
import { type AuthorityRequest, type Basis, findBasis } from "./authority.ts";
import type { AgentContext } from "./context.ts";
import { deliverRequest, timeoutOf } from "./deliver.ts";
import { keepingEvidence, MessageEvidence } from "./evidence.ts";
import { type Reserve, signAndReserve, takeBack } from "./outbound-budget.ts";
import { AlreadyAnswered, OutboundClaim } from "./outbound-claim.ts";
import { refuseOutboundPush } from "./push.ts";
import { tokenFor } from "./task-tokens.ts";

/** One request of the agent's to a destination, decoded and valid. */
export interface OutboundRequest<Op extends Operation = Operation> {
  destination: string;
  authority: AuthorityRequest;
  taskRef: string | undefined;
  /** Limits that the agent adds or narrows. */
  predicates: Predicates;
  operation: Op;
  /** The owner of the caller that a mirror send is made for, if that is known. */
  madeFor?: string;
  /** Set for a request that must be sent at most once. */
  once?: Once;
  /** A dispatch id is used up by any outcome but an exceeded budget. Without one, `once.key` is free again if nothing was delivered. */
  dispatchId?: string;
}

export interface Once {
  key: Buffer;
  /** Differs if the same key comes with other content. */
  fingerprint: Buffer;

  /** What to retain of an answer, given its first reply. Undefined if the peer did not take the message. */
  outcomeOf(first: Reply, answer: PeerAnswer): Outcome | undefined;
}

/** A new answer with what was retained of it, or the retained outcome of an earlier attempt. */
export type Sent = { answer: PeerAnswer; outcome?: Outcome } | { answer?: undefined; outcome: Outcome };

/** A request's token, with what it was made from. An external agent gets no token. */
interface Signed {
  destination: Destination;
  basis: Basis;
  grant: Grant | undefined;
  /** Whether the ledger has a record of the amount that the token carries. */
  isFunded: boolean;
}

/** The outbound pipeline: the stages of every request from the agent to a destination, for the length of one call. */
export class Outbound {
  readonly #facts: OutboundFacts = {};

  /** The audit events are built when the call ends, so a request that cannot even be decoded has one too. */
  constructor(
    private readonly agent: AgentContext,
    private readonly call: Call,
  ) {
    call.report = (failure) => agent.auditEvents.outbound(call, this.#facts, agent.sending?.idempotency, failure);
  }

  async send(request: OutboundRequest<A2aOperation>): Promise<Sent> {
    const { agent, call } = this;
    const { once } = request;
    this.#facts.request = request;
    refuseOutboundPush(request.operation);
    if (!once || request.dispatchId) return this.#sendOrRecall(request);
    // A stock client cannot retry by dispatch id, so its copy waits for the first attempt instead of being refused.
    call.lifetime.endAfter(timeoutOf(agent, request)[0], () => new Refusal("ERR_EGRESS_DISPATCH_IN_PROGRESS"));
    const releaseCopies = await waitForCopies(agent.copies, once.key, call);
    return this.#sendOrRecall(request).finally(releaseCopies);
  }

  /** Runs only the stages before the delivery, for a native forward, which is stored and delivered later. */
  async signAhead(request: OutboundRequest, reserve: Reserve): Promise<Signed> {
    this.#facts.request = request;
    this.authorize(request.destination);
    return this.#sign(request, reserve);
  }

  /** An earlier attempt's outcome is returned even if a new attempt would be refused. */
  #sendOrRecall(request: OutboundRequest<A2aOperation>): Promise<Sent> {
    const { call } = this;
    return this.#stages(request).catch((error: unknown) => {
      if (!(error instanceof AlreadyAnswered)) throw error;
      this.#facts.retained = error.outcome;
      call.code = "retained";
      call.acted = true;
      return { outcome: error.outcome };
    });
  }

  async #stages(request: OutboundRequest<A2aOperation>): Promise<Sent> {
    const { agent, call } = this;
    const { once, operation } = request;
    const timeoutMs = timeoutOf(agent, request)[0];
    const claim = new OutboundClaim(agent, once && { key: once.key, fingerprint: once.fingerprint, timeoutMs });
    let isAdmitted = false;
    let answer: PeerAnswer;
    let outcome: Outcome | undefined;
    let funded: Grant | undefined;
    try {
      // Authorize.
      this.authorize(request.destination);
      agent.storage.admitSend(request);
      isAdmitted = true;

      // Mint or continue. Then claim the request, reserve the amount that its token carries, and keep its evidence.
      let evidence: MessageEvidence | undefined;
      const { destination, basis, grant, isFunded } = await this.#sign(request, (reservation, signed, terms) => {
        evidence = MessageEvidence.sent(agent, terms, signed, operation);
        return claim.reserve({ ...reservation, alsoStore: async (tx) => evidence?.keepAheadWithin(tx) });
      });
      if (isFunded) funded = grant;
      else {
        await claim.take();
        evidence = MessageEvidence.sent(agent, basis, grant, operation);
        await evidence?.keepAhead();
      }

      // Deliver, and check the reply.
      call.acted = true;
      answer = await keepingEvidence(evidence, deliverRequest(agent, call, request, destination, grant));
      if (funded && answer.undelivered) await takeBack(agent, funded);
      if (once) {
        let first: Reply;
        [first, answer] = await peek(answer);
        outcome = once.outcomeOf(first, answer);
      }
    } catch (error) {
      // Settle a failure.
      if (claim.isRefused && !(error instanceof Refusal && error.budget)) this.#forgetToken();
      if (error instanceof AlreadyAnswered) throw error;
      const refusal = call.refusal(error);
      const isUndelivered = !call.acted || refusal.undelivered;
      if (funded && (!call.acted || provesNotServed(refusal))) await takeBack(agent, funded);
      const isFree = isUndelivered && (!isAdmitted || !request.dispatchId || refusal.code === "ERR_BUDGET_EXCEEDED");
      await (isFree ? claim.release() : claim.retain(refusalOutcome(refusal, call.id)));
      throw refusal;
    }

    // Settle an answer.
    this.#facts.answer = answer;
    if (outcome) return { answer, outcome: await claim.retain(outcome) };
    await claim.release();
    return { answer };
  }

  /** A token that was signed for a request that could not be claimed has gone nowhere, so the audit does not name it. */
  #forgetToken(): void {
    this.call.events.length = 0;
    this.#facts.grant = undefined;
  }

  async #sign(request: OutboundRequest, reserve: Reserve): Promise<Signed> {
    const { agent, call } = this;
    const destination = findDestination(agent.destinations, request.destination);
    const basis = await findBasis(agent, request, destination, this.#facts);
    this.#facts.grant = basis.received;
    if (basis.received || basis.caller) this.authorize(request.destination, basis);
    const sign = (terms: Basis): Grant | undefined => tokenFor(agent, call, request.operation, destination, terms);
    const { grant, isFunded } = await signAndReserve(agent, basis, request.operation, sign, reserve);
    this.#facts.grant = grant ?? basis.received;
    return { destination, basis, grant, isFunded };
  }

  /** Throws if we may not call the destination or act for the caller behind `basis`, and ends the call if that becomes so. */
  authorize(name: string, basis?: Pick<Basis, "caller" | "received">): void {
    const { destinations, authorizer, revocation, audit } = this.agent;
    // A forward has been acknowledged already, so it goes on while its event waits for the audit sink.
    if (this.call.route !== "forward") audit.assertWritable();
    const destination = destinations.get(name);
    revocation.enforce(this.call, authorizer, (current) => {
      current.assertNotSuspended();
      if (destination) current.permit(destination);
      if (basis) current.permitActingFor(basis.caller?.owner ?? "", basis.received);
    });
  }
}
