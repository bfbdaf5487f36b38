import { type Answer, inspectAnswer } from "../a2a/answer.ts";
import type { Profile } from "../a2a/objects.ts";
import { type Reply, reportedTask } from "../a2a/reply.ts";
import { type A2aRequest, isSend, isWait, taskIdOf } from "../a2a/request.ts";
import type { Audit } from "../audit/audit.ts";
import type { Grant } from "../authority/grant.ts";
import type { Human, Issuer, Terms } from "../authority/issuer.ts";
import { NO_LIMITS } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { Verifier } from "../authority/verifier.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import type { Revocation } from "../authz/revocation.ts";
import { timedOut } from "../egress/delivery.ts";
import type { PeerClient } from "../egress/peer-client.ts";
import type { RemoteTaskPoller } from "../egress/task-poller.ts";
import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import { type AacDestination, type Destination, findDestination } from "../peers/destination.ts";
import type { Continuations } from "../store/continuations.ts";
import { type Actor, chainEvent } from "./audit-events.ts";

/** A new chain, under the destination's class if none is named, or one that came with a call to the agent. */
export type AuthorityRequest = Origination | { presenterTokenId: string };

interface Origination {
  classOfAction?: string;
  human: Human;
  presenterTokenId?: undefined;
}

/** One request of the agent's, already checked against the profile. */
export interface Sending {
  destination: string;
  authority: AuthorityRequest;
  taskRef: string;
  predicates: Predicates;
  request: A2aRequest;
  bytes: Uint8Array;
  extensions?: string | null;
}

/** The authority that a send used, for its audit event. */
export interface Trail {
  grant?: Grant;
}

export interface SenderOptions {
  destinations: ReadonlyMap<string, Destination>;
  classes: ReadonlyMap<string, Terms>;
  authorizer: Authorizer;
  revocation: Revocation;
  issuer: Issuer;
  verifier: Verifier;
  continuations: Continuations;
  peers: PeerClient;
  /** Absent in the unary profile, where no task stays open. */
  poller: RemoteTaskPoller | undefined;
  profile: Profile;
  timeouts: { defaultMs: number; deadlineMs: number; maxWaitMs: number };
  actor: Actor;
  audit: Audit;
}

/** Obtains authority for an A2A request and sends it. Dispatch and the peer mirror both go through here. */
export class Sender {
  constructor(private readonly options: SenderOptions) {}

  /** Throws if we may not call the destination. That an unknown one is unknown is `send`'s to say. */
  permit(call: Call, name: string): void {
    const { destinations, authorizer, revocation, audit } = this.options;
    audit.assertWritable();
    authorizer.assertNotSuspended();
    const destination = destinations.get(name);
    if (!destination) return;
    authorizer.permit(destination);
    revocation.watch(call, authorizer, (current) => current.permit(destination));
  }

  /** How long a request may wait for its answer, and the setting that says so. */
  timeoutOf({ destination, request }: Sending): [ms: number, setting: string] {
    const { destinations, profile, timeouts } = this.options;
    const own = destinations.get(destination)?.timeoutMs;
    const mayWait = profile !== "unary" && isWait(request);
    const limit: [number, string] = mayWait
      ? [timeouts.maxWaitMs, "a2a.max_wait_seconds"]
      : [timeouts.deadlineMs, "a2a.deadline_seconds"];
    if (own !== undefined) return own <= limit[0] ? [own, "the destination's timeout_ms"] : limit;
    return mayWait || limit[0] < timeouts.defaultMs
      ? limit
      : [timeouts.defaultMs, "timeouts.cross_org_dispatch_timeout_seconds"];
  }

  /** The live authority that the agent asks to continue. */
  async continued(presenterTokenId: string, taskRef: string): Promise<Grant> {
    const { continuations, verifier, authorizer } = this.options;
    const grant = continuations.find(presenterTokenId, taskRef);
    if (!grant) throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
    authorizer.permitContinuing(grant);
    await verifier.checkBeforeContinuing(grant).catch((error: unknown) => {
      const { code, detail } = Refusal.from(error);
      throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", `it can no longer be passed on: ${detail ?? code}`);
    });
    return grant;
  }

  /** `call.acted` is set once anything may have left. */
  async send(call: Call, sending: Sending, trail: Trail): Promise<Answer> {
    const { destinations, peers, actor, audit, poller } = this.options;
    const { request, bytes, taskRef } = sending;
    const destination = findDestination(destinations, sending.destination);
    const grant = await this.#authorize(call, destination, sending, trail);
    const [timeoutMs, setting] = this.timeoutOf(sending);
    const wait = (): unknown => call.lifetime.endAfter(timeoutMs, () => timedOut(setting));
    const record = (refusal?: Refusal): void => {
      const fields = { destination: destination.name, task_ref: taskRef, latency_ms: audit.latencySince(call.started) };
      if (grant) call.events.push(chainEvent("dispatch", actor, grant, fields, refusal));
    };
    const follow = (reply: Reply): Promise<void> | undefined =>
      isSend(request) && reportedTask(reply.result) ? poller?.saw(destination, grant, reply.result) : undefined;

    wait();
    call.acted = true;
    if (isSend(request)) poller?.answering(destination, taskIdOf(request));
    let answer: Answer;
    try {
      const headers = call.passedHeaders(sending.extensions);
      answer = await peers.call({ destination, grant, request, bytes, headers, lifetime: call.lifetime });
    } catch (error) {
      record(Refusal.from(error));
      throw error;
    }
    record();
    if (answer.reply) return inspectAnswer(answer, follow);
    return inspectAnswer(
      answer,
      (reply) => {
        wait();
        return follow(reply);
      },
      (error) => (call.lifetime.reason instanceof Refusal ? call.lifetime.reason : error),
    );
  }

  async #authorize(call: Call, destination: Destination, sending: Sending, trail: Trail): Promise<Grant | undefined> {
    const { authority, taskRef, predicates } = sending;
    const { issuer, actor, audit } = this.options;
    const { presenterTokenId: handle } = authority;
    // One call may make several sends, and none starts from the grant of the one before.
    trail.grant = handle === undefined ? undefined : await this.continued(handle, taskRef);
    const { grant: received } = trail;
    if (received) {
      // This replaces the check that `permit` left for the call.
      this.options.revocation.watch(call, this.options.authorizer, (current) => {
        current.permit(destination);
        current.permitContinuing(received);
      });
    }
    if (destination.kind === "outside") {
      if ([...predicates.keys()].every((name) => name === "task_ref")) return undefined;
      throw new Refusal("ERR_INVALID_REQUEST", "additional_predicates: cannot limit an agent that has no AAC");
    }
    const parent = trail.grant ?? this.#originate(destination, authority as Origination);
    try {
      trail.grant = issuer.delegate(parent, destination.terms, new Map(predicates).set("task_ref", taskRef));
    } catch (error) {
      throw this.#blame(Refusal.from(error), parent, destination, authority);
    }
    if (authority.presenterTokenId === undefined) {
      const fields = {
        task_ref: taskRef,
        originator_issuer: authority.human.iss,
        latency_ms: audit.latencySince(call.started),
      };
      call.events.push(chainEvent("mint", actor, parent, fields));
    }
    return trail.grant;
  }

  #originate(destination: AacDestination, authority: Origination): Grant {
    const { classes, issuer } = this.options;
    const name = authority.classOfAction ?? destination.classOfAction;
    if (name === undefined) {
      throw new Refusal(
        "ERR_CONFIG_ERROR",
        "the destination needs a class_of_action, or there must be a class called default",
      );
    }
    const terms = classes.get(name);
    if (!terms) throw new Refusal("ERR_CLASS_OF_ACTION_NOT_FOUND");
    return issuer.mint(terms, authority.human);
  }

  /** A destination that widens its own class is the operator's mistake. Every other conflict is the agent's. */
  #blame(refusal: Refusal, parent: Grant, { terms }: AacDestination, { presenterTokenId }: AuthorityRequest): Refusal {
    if (refusal.code !== "ERR_CHAIN_INVALID") return refusal;
    try {
      if (presenterTokenId === undefined) this.options.issuer.delegate(parent, terms, NO_LIMITS.predicates);
    } catch {
      return new Refusal("ERR_CONFIG_ERROR", `the destination's predicates do not fit the class; ${refusal.detail}`);
    }
    return new Refusal("ERR_INVALID_REQUEST", refusal.detail);
  }
}
