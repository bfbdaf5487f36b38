import { randomUUID } from "node:crypto";

/** Every code the sidecar answers with: its usual HTTP status, then what happened and what to do next. */
export const ERRORS = {
  ERR_A2A_AUTHORITY_REGISTRATION_FAILED: [
    503,
    "The authority could not be kept for continuation. Free disk space at the receiver and send again.",
  ],
  ERR_A2A_DISPATCH_FAILED: [
    502,
    "Nothing was sent. Check the destination's URL and TLS trust, then send with a new dispatch id.",
  ],
  ERR_A2A_DISPATCH_TIMEOUT: [
    504,
    "The peer did not answer in time and may have acted. Ask the peer before sending with a new dispatch id.",
  ],
  ERR_A2A_DISPATCH_UNCERTAIN: [
    502,
    "The message may or may not have been delivered. Ask the peer before sending with a new dispatch id.",
  ],
  ERR_A2A_OVERLOADED: [
    503,
    "Too many calls (a2a.max_concurrent_requests), bytes or unfinished large bodies are in progress. Back off and send again.",
  ],
  ERR_A2A_REMOTE_REJECTED: [502, "The peer answered with an error. Look up its code, given in the detail."],
  ERR_ACCESS_DENIED: [403, "This call is not allowed. Ask the operator of the side named in the detail to allow it."],
  ERR_ACCESS_TOKEN_INVALID: [401, "The access token is not accepted. Get a new one from the identity provider."],
  ERR_ACCESS_TOKEN_SCOPE: [403, "The access token lacks the scope for this call. Ask the identity provider for it."],
  ERR_AGENT_BUSY: [
    503,
    "The agent answered 429 or 503. Send again after Retry-After, unless the detail says that it may have acted.",
  ],
  ERR_AGENT_REJECTED: [502, "The agent refused its sidecar's call. Check that both use the same pairing secret."],
  ERR_AGENT_TIMEOUT: [
    504,
    "The agent did not answer in time and may have acted. Check its state before sending again.",
  ],
  ERR_AGENT_UNAVAILABLE: [
    503,
    "This agent's settings or state cannot be used, so nothing ran. Its operator should run `aac-sidecar check`.",
  ],
  ERR_AGENT_UNREACHABLE: [502, "The agent could not be reached. Its operator should check that it is running."],
  ERR_API_KEY_INVALID: [401, "The API key is unknown, expired or revoked. Ask the operator for a new one."],
  ERR_API_KEY_SCOPE: [403, "The API key lacks the scope for this call. Ask the operator for a key that has it."],
  ERR_AUDIT_UNAVAILABLE: [
    503,
    "Audit events cannot be written, so nothing was done. Repair sidecar.telemetry.sink and send again.",
  ],
  ERR_AUTHORITY_AMBIGUOUS: [
    409,
    "The agent is serving a caller who set limits, and this send does not say for whom it is made. Pass on that call's tracestate header, or its X-AAC-Presenter-Token-Id and X-AAC-Task-Ref. To send on the agent's own authority, give X-AAC-Authority: own, or set own_authority on the destination.",
  ],
  ERR_BUDGET_EXCEEDED: [
    409,
    "The amount is more than is left, so nothing was done. Ask for less, or ask the originator for more.",
  ],
  ERR_CHAIN_INVALID: [403, "The authority chain breaks a delegation rule. Send under authority that only narrows."],
  ERR_CHAIN_UNSEALED: [
    403,
    "A relayed chain lacks a seal. Have every earlier hop seal its caveat, or list the presenter in authority.trusted_relays.",
  ],
  ERR_CLASS_OF_ACTION_NOT_FOUND: [404, "No such class of action. Name one from classes_of_action."],
  ERR_CONFIG_ERROR: [503, "The sidecar's settings do not allow this call. Correct the setting named in the detail."],
  ERR_CONTINUATION_AUTHORITY_UNAVAILABLE: [
    409,
    "No live authority matches this presenter token id and task. Ask the caller to send again, because a new chain would drop the caller's limits.",
  ],
  ERR_DESTINATION_NOT_FOUND: [
    404,
    "No such destination. Name one from destinations, or add it with `aac-sidecar peer add`.",
  ],
  ERR_DOWNSTREAM_REJECTED: [502, "The peer refused the delivery. Look up its code, given in the detail."],
  ERR_DOWNSTREAM_TIMEOUT: [
    504,
    "The delivery failed or timed out. Check the destination, and ask the peer before sending again.",
  ],
  ERR_DPOP_ATH_MISMATCH: [403, "The proof was made for another token. Sign a proof for the token that you send."],
  ERR_DPOP_BODY_MISMATCH: [403, "The proof was made for another body. Check that no proxy on the way changes bodies."],
  ERR_DPOP_CHAIN: [403, "The caller's certificate is not trusted. Renew it, or have the receiver trust its CA."],
  ERR_DPOP_HTM: [403, "The proof was made for another HTTP method. Sign it for POST."],
  ERR_DPOP_HTU: [403, "The proof was made for another URL. Send to the URL on the receiver's Agent Card."],
  ERR_DPOP_REPLAY: [403, "The proof cannot be used again. Sign a new one for every request."],
  ERR_DPOP_SIG: [403, "The proof is malformed or its signature is wrong. Sign it with the key of its certificate."],
  ERR_DPOP_TIME: [403, "The proof is outside its time window. Synchronize the clocks of both hosts."],
  ERR_DPOP_TTL_TOO_LONG: [403, "The proof lives too long. Give it at most 60 seconds."],
  ERR_EGRESS_DISPATCH_IN_PROGRESS: [
    409,
    "The first attempt is still running. Back off and retry with the same dispatch id and bytes.",
  ],
  ERR_EGRESS_IDEMPOTENCY_CONFLICT: [
    409,
    "This dispatch id was used with other bytes. Retry with the original bytes, or use a new id.",
  ],
  ERR_EGRESS_IDEMPOTENCY_SATURATED: [
    503,
    "Nothing was sent, as no more outcomes can be retained. Retry later, or raise the setting named in the detail.",
  ],
  ERR_EGRESS_RESPONSE_TOO_LARGE: [
    502,
    "The message was delivered, but its outcome is too large to retain. Raise max_cached_response_body_bytes.",
  ],
  ERR_HMAC_CHAIN_MISMATCH: [403, "The token's caveats do not match its MAC. Send the token unaltered."],
  ERR_HUMAN_TOKEN_INVALID: [403, "The person's token is not accepted, so nothing was sent. Have them sign in again."],
  ERR_IDENTITY_PROVIDER_UNAVAILABLE: [
    503,
    "The identity provider's keys cannot be fetched, so nothing ran. Send again after Retry-After.",
  ],
  ERR_INTERNAL_ERROR: [500, "The sidecar failed. Its operator can find the cause in the log by the request id."],
  ERR_INVALID_AGENT_DECISION: [
    502,
    "The agent's decision is invalid or not supported. Its operator can find the cause in the log by the request id.",
  ],
  ERR_INVALID_AGENT_RESPONSE: [
    502,
    "The agent's reply is outside the A2A profile. Its operator can find the cause in the log by the request id.",
  ],
  ERR_INVALID_MINT_INPUT: [422, "This authority cannot be minted. Correct the input named in the detail."],
  ERR_INVALID_OIDC_ISSUER: [422, "The human originator's issuer is invalid. Give an https URL."],
  ERR_INVALID_REQUEST: [400, "The request is invalid. Correct what the detail names and send it again."],
  ERR_INVALID_REQUEST_ENCODING: [400, "The body is not valid UTF-8. Encode it as UTF-8."],
  ERR_INVITATION_INVALID: [
    403,
    "The invitation is unknown, used, expired, revoked or meant for someone else. Ask for a new one.",
  ],
  ERR_INVITATION_REFUSED: [409, "The inviter cannot add this agent. Resolve what the detail names and accept again."],
  ERR_MESSAGE_ALREADY_DELIVERED: [
    502,
    "The agent was already given this message, and its reply is not known. Check what it did before sending under a new messageId.",
  ],
  ERR_MISSING_AAC_MACAROON: [
    401,
    "No usable credential was sent. Send `Authorization: AAC-Macaroon <token>` once, or an API key if the Agent Card offers that.",
  ],
  ERR_MISSING_DPOP_PROOF: [401, "No usable proof was sent. Send exactly one DPoP header."],
  ERR_NOT_A_DECIDER: [403, "This caller may not decide this approval. Ask one of the deciders that the task lists."],
  ERR_OUTCOME_WITHHELD: [
    500,
    "The agent was called, but the call could not be recorded, so its answer is withheld. Check its state before sending again.",
  ],
  ERR_PAIRING_AUTH_FAILED: [
    401,
    "The call is not from the paired agent. Check the pairing secret or local token, and the clock.",
  ],
  ERR_POLICY_UNAVAILABLE: [
    503,
    "The policy cannot be read, so every call is refused. Its operator should restore its file or its database.",
  ],
  ERR_PRESENTER_NOT_PREVIOUS_HOLDER: [
    403,
    "The caller does not hold this authority. Only the workload it was delegated to may pass it on.",
  ],
  ERR_RATE_LIMITED: [429, "Too many new messages (access.rate_limits). Nothing ran; send again after Retry-After."],
  ERR_RECIPIENT_NOT_AUTHORIZED: [
    403,
    "The authority is addressed to another agent. Set audience_pattern to the receiver's exact SPIFFE ID.",
  ],
  ERR_REPLAY_AUTHORITY_INCOMPATIBLE: [
    503,
    "The replay store does not fit its profile. Its operator should correct the Valkey server's settings.",
  ],
  ERR_REPLAY_AUTHORITY_QUARANTINED: [503, "The replay store is new and in its quarantine. Send again when it ends."],
  ERR_REPLAY_AUTHORITY_SATURATED: [
    503,
    "The replay store is full (replay_protection.memory_max_entries). Back off and send again.",
  ],
  ERR_REPLAY_AUTHORITY_TIMEOUT: [
    503,
    "The replay store answered too slowly (replay_protection.operation_timeout_ms). Send again.",
  ],
  ERR_REPLAY_AUTHORITY_UNAVAILABLE: [
    503,
    "The replay store is unavailable, so nothing ran. Send again when it is back.",
  ],
  ERR_REQUEST_TOO_LARGE: [413, "The request is too large. Send less, or raise the setting named in the detail."],
  ERR_ROOT_SIGNATURE_INVALID: [
    403,
    "The token's root signature is wrong. Check that the receiver has the tenant's current root key.",
  ],
  ERR_ROUTE_NOT_FOUND: [404, "This listener has no such route. Check the method, path and port."],
  ERR_SHUTTING_DOWN: [
    503,
    "The sidecar stopped during this call, and the agent may have acted. Reconnect and read the task.",
  ],
  ERR_STATE_STORE_UNAVAILABLE: [
    503,
    "State cannot be read or written. Free disk space or repair the store, then retry the same request.",
  ],
  ERR_T0_ON_WIRE: [403, "The token has no caveats. Delegate it to the receiver before sending."],
  ERR_T1_ON_WIRE: [403, "The token was never delegated. Delegate it to the receiver before sending."],
  ERR_TASK_NOT_FOUND: [404, "No such task. Use the id from the task's event."],
  ERR_TASK_TERMINAL: [409, "The task has finished and takes no more replies. Stop working on it."],
  ERR_TOKEN_EXPIRED: [403, "The authority has expired. Send under new authority, or check both clocks."],
  ERR_TOKEN_FORMAT: [403, "The token cannot be decoded. Send it as the sidecar minted it."],
  ERR_UNKNOWN_PREDICATE: [403, "The token has a predicate outside the registry. Use registered names only."],
  ERR_UNKNOWN_TENANT_KEY: [
    403,
    "The receiver does not trust the organization that started this chain. Have its operator add that organization with `aac-sidecar peer add`: --direction inbound if it calls the receiver itself, or else none.",
  ],
  ERR_UNSUPPORTED_MEDIA_TYPE: [415, "The body must be uncompressed JSON. Send `Content-Type: application/json`."],
} as const satisfies Record<string, readonly [status: number, message: string]>;

export type ErrorCode = keyof typeof ERRORS;

export interface RefusalOptions {
  /** For the codes whose status differs between routes. */
  status?: number;
  retryAfterSeconds?: number;
  /** Goes to our log and never to the caller. */
  cause?: unknown;
  /** True only with proof that the agent or the peer never got the message. */
  undelivered?: boolean;
  /** Whether it is undelivered for a cause that passes by itself, so that the same message is worth sending again. */
  isTransient?: boolean;
  /** What the envelope tells the agent about its own send, if that provably was not delivered. */
  resend?: { undelivered: true; retry_after_seconds?: number };
  /** The figures behind `ERR_BUDGET_EXCEEDED`, as decimal strings. */
  budget?: Record<"limit" | "spent" | "reserved" | "requested", string>;
  /** The value of `WWW-Authenticate`, where the code alone does not decide it. */
  challenge?: string;
}

/** A call that is answered with an error envelope. `detail` reaches the caller, so it holds nothing private. */
export class Refusal extends Error {
  readonly code: ErrorCode;
  readonly status: number;
  readonly detail: string | null;
  readonly retryAfterSeconds: number | undefined;
  readonly undelivered: boolean;
  readonly isTransient: boolean;
  readonly resend: RefusalOptions["resend"];
  readonly budget: RefusalOptions["budget"];
  readonly challenge: string | undefined;
  /** The task that the refused call was about, so that its caller can ask after it. */
  taskId: string | undefined;

  constructor(code: ErrorCode, detail: string | null = null, options: RefusalOptions = {}) {
    super(ERRORS[code][1], { cause: options.cause });
    this.code = code;
    this.status = options.status ?? ERRORS[code][0];
    this.detail = detail;
    this.retryAfterSeconds = options.retryAfterSeconds;
    this.undelivered = options.undelivered ?? false;
    this.isTransient = this.undelivered && options.isTransient === true;
    this.resend = options.resend;
    this.budget = options.budget;
    this.challenge = options.challenge;
  }

  /** An unexpected error becomes `ERR_INTERNAL_ERROR`, so that its message never reaches a caller. */
  static from(error: unknown): Refusal {
    return error instanceof Refusal ? error : new Refusal("ERR_INTERNAL_ERROR", null, { cause: error });
  }

  envelope(requestId: string): string {
    const { code, message, detail, budget } = this;
    return JSON.stringify({
      error: { code, message, detail, budget, ...this.resend, request_id: requestId, task_id: this.taskId },
    });
  }
}

/**
 * The `detail` of an `ERR_AGENT_UNREACHABLE` whose agent never got the message. It is part of the wire format: a sending
 * sidecar compares it to learn that sending again is safe. Inside this program, read `Refusal.undelivered` instead.
 */
export const UNDELIVERED_DETAIL = "nothing was delivered to it";

/** A response header with which a sidecar states whether it refused a call before its agent could get it. */
export const UNDELIVERED_HEADER = "aac-undelivered";

export function newRequestId(): string {
  return `req-aac-sdk-${randomUUID().slice(-12)}`;
}

/** The other end hung up, so there is nobody to answer. */
export class CallerGone extends Error {}

/** Stops a command or a start. The message is for the operator, and names the cause and the next step. */
export class OperatorError extends Error {}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The `code` of a system, SQLite or network error. */
export function codeOf(error: unknown): string | undefined {
  return error instanceof Error && "code" in error && typeof error.code === "string" ? error.code : undefined;
}
