import { type ErrorCode, Refusal } from "../lib/errors.ts";

// The audit events and their fields, which docs/guides/monitoring.md explains. A field that is undefined is left out.

/** This agent, as events name it. */
export interface Actor {
  tenant_id: string;
  actor_spiffe_id: string;
}

interface Common {
  root_token_id?: string;
  token_id?: string;
  task_ref?: string;
  destination?: string;
  latency_ms?: number;
  trace_id?: string;
  request_id?: string;
  failure_code?: ErrorCode;
  failure_detail?: string;
}

/** What happened to a chain here. */
export interface ChainEvent extends Actor, Common {
  event_type: "mint" | "dispatch" | "forward" | "receive" | "respond";
  result: "success" | "failure";
  parent_token_id?: string;
  hop_index?: number;
  creator_svid_hash?: string;
  audience_hash?: string;
  caveat_audience?: string;
  caveat_predicates?: string;
  originator_issuer?: string;
  /** Only the originator's own `mint` event names the person. */
  originator_subject?: string;
  originator_status?: "verified" | "claimed";
  originator_tenant_id?: string;
  /** Every predicate in force at a receiver. */
  limits?: Record<string, string>;
  /** What the message reserved, as a decimal string. */
  amount_reserved?: string;
  presenter_spiffe_id?: string;
  chain?: string;
  agent_decision_action?: string;
  /** After a native forward has failed: whether the peer's agent provably did not get it, or may have. */
  delivery?: "undelivered" | "uncertain";
  terminal_attestation?: string;
  terminal_attestation_verification?: string;
}

/** How one A2A call ended. */
export interface CallEvent extends Actor, Common, Record<`egress_${string}`, number> {
  event_type: "a2a_ingress" | "a2a_egress";
  result: "accepted" | "rejected" | "failed" | "canceled";
  caller?: string;
  method?: string;
  protocol_version?: string;
  result_kind?: string;
  task_id?: string;
  dispatch_id?: string;
  retained?: boolean;
  request_body_bytes?: number;
  configured_body_limit_bytes?: number;
  http_status?: number;
  error_category?: string;
}

/** A change to who may call, or what followed from one. */
export interface AccessEvent {
  event_type: "access";
  result: "success" | "failure";
  change: string;
  subject: string;
  direction?: string;
  /** The ids of the agents that it is for, or that it leaves out, with commas between. */
  agents?: string;
  except?: string;
  task_ids?: string[];
  still_open_task_ids?: string[];
  sends_without_task_id?: number;
}

export interface InvitationEvent extends Common {
  event_type: "invitation";
  result: "success" | "failure";
  invitation_id?: string;
  step?: string;
  subject?: string;
}

/** What became of a push notification. `destination` is the webhook's origin. */
export interface PushEvent extends Actor, Common {
  event_type: "push";
  result: "success" | "failure";
  step: "delivered" | "retrying" | "dropped";
  caller: string;
  task_id: string;
}

/** What became of an amount that this agent received or sent. Amounts are decimal strings. */
export interface BudgetEvent extends Actor, Common {
  event_type: "budget";
  result: "success";
  side: "receiver" | "sender";
  amount_reserved: string;
  /** The part of `amount_spent` that went to other agents. Only a receiver knows it. */
  amount_passed_on?: string;
  amount_spent: string;
  amount_returned: string;
}

/** How an approval of a hosted task ended. */
export interface ApprovalEvent extends Actor {
  event_type: "approval";
  result: "success";
  task_id: string;
  approval_id: string;
  verdict: "approved" | "denied" | "expired";
  /** Absent when the deadline passed. */
  decider?: string;
  caller: string;
}

/** A request to the admin socket. */
export interface AdminEvent {
  event_type: "admin";
  result: "success" | "failure";
  action: string;
  /** The agent and the caller of the task that it was about. */
  actor_spiffe_id?: string;
  caller?: string;
  task_id?: string;
  approval_id?: string;
}

/** Refusals of unidentified senders with one code, which were too many to get an event each. */
export interface RefusalsEvent {
  event_type: "refusals";
  result: "rejected";
  error_category: string;
  count: number;
  since_unix_seconds: number;
}

export type AuditEvent =
  | RefusalsEvent
  | AdminEvent
  | ApprovalEvent
  | BudgetEvent
  | PushEvent
  | ChainEvent
  | CallEvent
  | AccessEvent
  | InvitationEvent;

export function failureFields(failure: Error | undefined): Pick<Common, "failure_code" | "failure_detail"> | undefined {
  return failure instanceof Refusal
    ? { failure_code: failure.code, failure_detail: failure.detail?.slice(0, 512) }
    : undefined;
}
