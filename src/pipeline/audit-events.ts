import type { Answer } from "../a2a/answer.ts";
import type { Outcome } from "../a2a/duplicate.ts";
import type { Operation } from "../a2a/operation.ts";
import { resultKind } from "../a2a/reply.ts";
import { taskIdOf } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import {
  type Actor,
  type ApprovalEvent,
  type AuditEvent,
  type BudgetEvent,
  type CallEvent,
  type ChainEvent,
  failureFields,
} from "../audit/events.ts";
import type { Grant } from "../authority/grant.ts";
import { tokenId } from "../authority/token.ts";
import { PresenterRefused } from "../authority/verifier.ts";
import { type Principal, workloadPrincipal } from "../authz/principal.ts";
import type { BackendAnswer } from "../backends/backend.ts";
import type { EndedApproval } from "../backends/hosted/task-change.ts";
import { verdictWord } from "../backends/hosted/waiting.ts";
import type { Handled } from "../backends/native/backend.ts";
import type { PeerAnswer } from "../egress/delivery.ts";
import type { NativeAnswer } from "../egress/native-client.ts";
import { provesNotServed } from "../egress/peer-client.ts";
import type { Call, HttpCall } from "../http/call.ts";
import { sha256 } from "../identity/keys.ts";
import type { Clock } from "../lib/clock.ts";
import { CallerGone, Refusal } from "../lib/errors.ts";
import type { IdempotencyStore } from "../store/idempotency.ts";
import type { Admitted, LedgerSettlement } from "../store/ledger-change.ts";
import type { OutboundRequest } from "./outbound.ts";

/** Refusals that are given before any token has been looked at. */
const NO_CHAIN =
  /^ERR_(MISSING_|API_KEY_|ACCESS_TOKEN_|IDENTITY_PROVIDER_|INVALID_REQUEST|CONFIG_ERROR|AUDIT_UNAVAILABLE|POLICY_UNAVAILABLE)/;

/** What the inbound pipeline has learned about a call so far. */
export interface InboundFacts {
  kind: Operation["kind"];
  bodyLimit: number;
  principal?: Principal;
  operation?: Operation;
  admitted?: Admitted;
  answer?: BackendAnswer;
}

/** What the outbound pipeline has learned about a call so far. */
export interface OutboundFacts {
  request?: OutboundRequest;
  /** The newest authority that the send has reached: what it received, and then what it signed. */
  grant?: Grant;
  answer?: PeerAnswer;
  retained?: Outcome;
}

export function failureCode(failure: Error): string {
  return failure instanceof Refusal ? failure.code : failure instanceof RpcError ? failure.reason : "CALLER_GONE";
}

/** Builds the audit events of one agent's calls. */
export class AuditEvents {
  constructor(
    readonly actor: Actor,
    private readonly clock: Clock,
  ) {}

  /** Without a grant, no chain was verified or made. */
  chain(
    type: ChainEvent["event_type"],
    call: Call,
    grant: Grant | undefined,
    fields: Partial<ChainEvent>,
    failure?: Error,
  ): ChainEvent {
    const hop = grant?.token.caveats.length;
    const caveat = grant?.token.caveats.at(-1);
    return {
      event_type: type,
      result: failure ? "failure" : "success",
      root_token_id: grant?.rootTokenId,
      token_id: grant?.tokenId,
      parent_token_id: grant && tokenId(grant.token, grant.token.caveats.length - 1),
      hop_index: hop,
      creator_svid_hash: caveat?.creatorHash,
      audience_hash: caveat && sha256(caveat.audience),
      caveat_audience: caveat?.audience,
      caveat_predicates: caveat?.predicates,
      task_ref: grant?.limits.predicates.get("task_ref"),
      ...this.actor,
      latency_ms: this.#latency(call),
      ...fields,
      ...failureFields(failure),
    };
  }

  budget(settlement: LedgerSettlement): BudgetEvent {
    const { side } = settlement;
    const { rootTokenId, amount, final = amount } = side === "sender" ? settlement.send : settlement.reservation;
    return {
      event_type: "budget",
      result: "success",
      ...this.actor,
      side,
      root_token_id: rootTokenId,
      token_id: side === "sender" ? settlement.send.tokenId : settlement.reservation.callerId,
      amount_reserved: String(amount),
      amount_passed_on:
        side === "receiver" ? String(settlement.reservation.outstanding + settlement.reservation.settled) : undefined,
      amount_spent: String(final),
      amount_returned: String(amount - final),
    };
  }

  approval({ taskId, requester, settled }: EndedApproval): ApprovalEvent {
    return {
      event_type: "approval",
      result: "success",
      ...this.actor,
      task_id: taskId,
      approval_id: settled.id,
      verdict: verdictWord(settled),
      decider: settled.by,
      caller: requester,
    };
  }

  /** The record of a native settlement, if the agent made one. */
  respond(
    call: Call,
    grant: Grant | undefined,
    taskRef: string | undefined,
    handled: Handled | undefined,
  ): ChainEvent[] {
    if (!grant || !handled?.attestation) return [];
    return [
      this.chain("respond", call, undefined, {
        root_token_id: grant.rootTokenId,
        token_id: grant.tokenId,
        hop_index: grant.token.caveats.length,
        creator_svid_hash: sha256(this.actor.actor_spiffe_id),
        task_ref: taskRef,
        terminal_attestation: handled.attestation,
        agent_decision_action: "settle",
        latency_ms: undefined,
      }),
    ];
  }

  inbound(
    call: HttpCall,
    { kind, bodyLimit, principal: verified, operation, admitted, answer }: InboundFacts,
    failure: Error | undefined,
  ): AuditEvent[] {
    const principal = verified ?? (failure instanceof PresenterRefused ? workloadPrincipal(failure.grant) : undefined);
    const grant = principal?.grant;
    const refusal = failure instanceof Refusal ? failure : undefined;
    const events: AuditEvent[] = [];
    const fields: Partial<ChainEvent> = {
      presenter_spiffe_id: grant?.presenter,
      chain: grant?.provenance,
      originator_tenant_id: grant?.token.root.tenantId,
      limits: grant && Object.fromEntries(grant.limits.predicates),
      amount_reserved: admitted?.budgetId && String(admitted.reserved),
    };
    if (grant?.humanIssuer)
      Object.assign(fields, { originator_issuer: grant.humanIssuer, originator_status: "verified" });
    if (kind === "native") {
      const task_ref = operation?.kind === "native" ? operation.taskRef : grant?.limits.predicates.get("task_ref");
      Object.assign(fields, {
        task_ref,
        agent_decision_action: answer?.handled?.decision.action,
        request_id: failure && call.id,
      });
      if (refusal || !failure) events.push(this.chain("receive", call, grant, fields, refusal));
      return events.concat(this.respond(call, grant, task_ref, answer?.handled));
    }
    if (grant ? refusal || !failure : !principal && refusal && !NO_CHAIN.test(refusal.code)) {
      events.push(this.chain("receive", call, grant, fields, refusal));
    }
    const event = this.#call("a2a_ingress", call, grant, operation, answer, failure);
    event.caller = principal?.name;
    event.protocol_version = operation && ((operation.kind === "a2a" && operation.protocol) || "1.0");
    event.task_id =
      answer?.reply?.result.task?.id ?? (operation?.kind === "a2a" ? taskIdOf(operation.request) : undefined);
    event.request_body_bytes = call.bodyBytes ?? (Number(call.request.headers.get("content-length")) || undefined);
    event.configured_body_limit_bytes = bodyLimit;
    return [...events, event];
  }

  /** The end of one branch of a native forward. */
  forwarded(
    call: Call,
    grant: Grant | undefined,
    fields: Partial<ChainEvent>,
    answer: NativeAnswer | undefined,
    failure: Error | undefined,
  ): ChainEvent {
    const isUndelivered = !call.acted || (failure instanceof Refusal && provesNotServed(failure));
    const outcome: Partial<ChainEvent> = {
      terminal_attestation_verification: answer?.verdict,
      agent_decision_action: "forward",
      delivery: failure && (isUndelivered ? "undelivered" : "uncertain"),
    };
    return this.chain("dispatch", call, grant, { ...fields, ...outcome }, failure);
  }

  outbound(
    call: Call,
    { request, grant, answer, retained }: OutboundFacts,
    store: IdempotencyStore | undefined,
    failure: Error | undefined,
  ): AuditEvent[] {
    const [destination, task_ref] = [request?.destination, request?.taskRef];
    if (request?.authority.mode === "forward") {
      const parent = request.authority.grant;
      const fields = { destination, task_ref };
      if (grant && grant !== parent) return [this.forwarded(call, grant, fields, undefined, failure)];
      const unsigned = {
        root_token_id: parent.rootTokenId,
        parent_token_id: parent.tokenId,
        caveat_audience: request.authority.audience,
      };
      return [this.forwarded(call, undefined, { ...unsigned, ...fields }, undefined, failure)];
    }
    const event = this.#call("a2a_egress", call, grant, request?.operation, answer, failure);
    const status = retained && retained.status >= 400 ? retained.status : undefined;
    if (status) event.result = "failed";
    event.http_status ??= status ?? 200;
    return [
      Object.assign(
        event,
        { destination, task_ref, dispatch_id: request?.dispatchId, retained: retained && true },
        store?.gauges(),
      ),
    ];
  }

  #call(
    type: CallEvent["event_type"],
    call: Call,
    grant: Grant | undefined,
    operation: Operation | undefined,
    answer: Answer | undefined,
    failure: Error | undefined,
  ): CallEvent {
    return {
      event_type: type,
      result: resultOf(failure),
      ...this.actor,
      root_token_id: grant?.rootTokenId,
      token_id: grant?.tokenId,
      task_ref: grant?.limits.predicates.get("task_ref"),
      method: operation?.kind === "a2a" ? operation.request.method : undefined,
      result_kind: answer && (answer.reply ? resultKind(answer.reply) : "stream"),
      latency_ms: this.#latency(call),
      request_id: failure && call.id,
      error_category: failure && failureCode(failure),
      http_status: failure instanceof Refusal ? failure.status : undefined,
      ...failureFields(failure),
    };
  }

  #latency({ started }: Call): number {
    return Math.round((this.clock.elapsed() - started) * 1000) / 1000;
  }
}

function resultOf(failure: Error | undefined): CallEvent["result"] {
  if (!failure) return "accepted";
  if (failure instanceof CallerGone) return "canceled";
  return failure instanceof Refusal && failure.status >= 500 && failure.status !== 503 ? "failed" : "rejected";
}
