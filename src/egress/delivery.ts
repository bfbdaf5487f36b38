import type { Answer } from "../a2a/answer.ts";
import { REPEAT_HEADER } from "../a2a/duplicate.ts";
import { busyOf } from "../http/busy.ts";
import {
  type ConnectOptions,
  type HttpClient,
  isServerDown,
  networkErrorName,
  provesNothingSent,
} from "../http/client.ts";
import { ERRORS, type ErrorCode, Refusal, UNDELIVERED_DETAIL, UNDELIVERED_HEADER } from "../lib/errors.ts";
import { isObject, readJson } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";

const ERROR_LIMITS = { maxBytes: 16_384, maxDepth: 8, maxNodes: 256 };

/** Codes that a sidecar gives before it has called its agent, unless its `AAC-Undelivered` header says otherwise. */
const BEFORE_THE_AGENT =
  /^ERR_(A2A_OVERLOADED|A2A_AUTHORITY_REGISTRATION_FAILED|AGENT_UNAVAILABLE|AUDIT_UNAVAILABLE|POLICY_UNAVAILABLE|RATE_LIMITED|REPLAY_AUTHORITY_\w+|DPOP_\w+|UNKNOWN_TENANT_KEY|RECIPIENT_NOT_AUTHORIZED|CHAIN_UNSEALED|REQUEST_TOO_LARGE)$/;

/** A peer chooses its own words, so only these few details are repeated to our agent and our audit file. */
const REPEATABLE_DETAIL =
  /^(worker|org\.not_verified|(its issue time is \d{1,12} s (ahead of|behind)|it is not valid yet: its issue time or valid_from is \d{1,12} s ahead of|it expired \d{1,12} s ago by) the receiver's clock)$/;

export type FailureKind = "unsent" | "rejected" | "uncertain" | "timeout";

interface FailureFacts {
  /** True only with proof that the peer's agent was not called. */
  undelivered?: boolean;
  /** Whether the peer or its agent is busy or down, which passes by itself. */
  isBusyOrDown?: boolean;
  isRepeat?: boolean;
  status?: number;
  /** The error code of a peer's sidecar. */
  code?: string;
  retryAfterSeconds?: number;
}

/** A request that got no usable answer. The message holds nothing that the peer was free to choose. */
export class DeliveryFailure extends Error {
  readonly undelivered: boolean;
  readonly isBusyOrDown: boolean;
  /** The peer's sidecar had the message before, and took nothing of this copy's amount. */
  readonly isRepeat: boolean;
  readonly status: number | undefined;
  readonly code: string | undefined;
  readonly retryAfterSeconds: number | undefined;

  constructor(
    readonly kind: FailureKind,
    message: string,
    facts: FailureFacts = {},
  ) {
    super(message);
    this.undelivered = facts.undelivered ?? kind === "unsent";
    this.isBusyOrDown = facts.isBusyOrDown ?? false;
    this.isRepeat = facts.isRepeat ?? false;
    this.status = facts.status;
    this.code = facts.code;
    this.retryAfterSeconds = facts.retryAfterSeconds;
  }

  asRefusal(code: ErrorCode, isTransient: boolean = this.isBusyOrDown): Refusal {
    const { message, undelivered, retryAfterSeconds } = this;
    return new Refusal(code, message, { cause: this, undelivered, isTransient, retryAfterSeconds });
  }
}

/** Ends a send's lifetime when its time is up. */
export function timedOut(setting: string): DeliveryFailure {
  return new DeliveryFailure("timeout", `no answer within ${setting}`);
}

/** Classifies an error from sending a request or from reading its answer. */
export function deliveryFailure(error: unknown, lifetime: Lifetime): DeliveryFailure {
  const cause = lifetime.reason ?? error;
  if (cause instanceof DeliveryFailure) return cause;
  if (lifetime.reason) return new DeliveryFailure("uncertain", "the call was stopped before the peer answered");
  if (provesNothingSent(cause))
    return new DeliveryFailure("unsent", `could not connect: ${networkErrorName(cause)}`, {
      isBusyOrDown: isServerDown(cause),
    });
  return new DeliveryFailure("uncertain", `the connection broke: ${networkErrorName(cause)}`);
}

export function statesUndelivered({ headers }: Response): boolean {
  return headers.get(UNDELIVERED_HEADER) === "true";
}

export function statesRepeat({ headers }: Response): boolean {
  return headers.get(REPEAT_HEADER) === "true";
}

/** A peer's answer, with what its sidecar says about the amount that the request carried. */
export type PeerAnswer = Answer & {
  /** The value of `AAC-Receipt`, which has not been verified. */
  receipt?: string;
  /** The peer's sidecar answered with an A2A error of its own, before its agent could get the message. */
  undelivered?: boolean;
  /** The peer's sidecar had the message before, and took nothing of this copy's amount. */
  isRepeat?: boolean;
  /** What was spent, by a receipt that has been verified. */
  spent?: bigint;
};

/** An external agent's answer with one of these HTTP statuses is a refusal, even if it holds an A2A error. */
const REFUSING_STATUSES = [401, 429, 503];

/** For an HTTP status that came without an error that we can read. */
export function statusFailure(status: number, facts: FailureFacts = {}): DeliveryFailure {
  const fromProxy = status === 502 || status === 504;
  const advice = status === 401 ? "; for an external agent, check the destination's API key or OAuth client" : "";
  return new DeliveryFailure(fromProxy ? "uncertain" : "rejected", `the peer answered HTTP ${status}${advice}`, {
    ...facts,
    status,
  });
}

async function rejection(response: Response, isSidecar: boolean): Promise<DeliveryFailure> {
  const { status } = response;
  const body = await readJson(response, ERROR_LIMITS).then(
    ({ value }) => value,
    () => undefined,
  );
  await response.body?.cancel().catch(() => {});
  const error = isSidecar && isObject(body) && isObject(body.error) ? body.error : {};
  const code = typeof error.code === "string" && /^ERR_[A-Z0-9_]{1,60}$/.test(error.code) ? error.code : undefined;
  const busy = busyOf(response);
  const stated = isSidecar && response.headers.has(UNDELIVERED_HEADER) ? statesUndelivered(response) : undefined;
  const retryAfterSeconds = busy?.retryAfterSeconds;
  if (code === undefined) {
    const isTurnedAway = busy?.isTurnedAway ?? (!isSidecar && status === 401);
    const undelivered = isTurnedAway && stated !== false;
    return statusFailure(status, { undelivered, isBusyOrDown: busy !== undefined, retryAfterSeconds });
  }
  const detail = typeof error.detail === "string" && REPEATABLE_DETAIL.test(error.detail) ? ` (${error.detail})` : "";
  const task =
    typeof error.task_id === "string" && /^[\w-]{1,64}$/.test(error.task_id) ? ` for task ${error.task_id}` : "";
  const advice = code in ERRORS ? `: ${ERRORS[code as ErrorCode][1]}` : "";
  const isBeforeTheAgent =
    BEFORE_THE_AGENT.test(code) || (code === "ERR_AGENT_UNREACHABLE" && error.detail === UNDELIVERED_DETAIL);
  const kind = code === "ERR_OUTCOME_WITHHELD" || code === "ERR_SHUTTING_DOWN" ? "uncertain" : "rejected";
  const isBusyOrDown = busy ? code !== "ERR_CONFIG_ERROR" : code === "ERR_AGENT_UNREACHABLE";
  return new DeliveryFailure(kind, `the peer answered HTTP ${status} ${code}${detail}${task}${advice}`, {
    undelivered: stated ?? isBeforeTheAgent,
    isRepeat: isSidecar && statesRepeat(response),
    isBusyOrDown,
    status,
    code,
    retryAfterSeconds,
  });
}

export interface Delivery {
  url: string;
  connect: ConnectOptions;
  headers: Record<string, string>;

  /** Without a body, the request is a GET. */
  body: Uint8Array | undefined;
  isSidecar: boolean;
  /** Returns the response under most HTTP error statuses too, for an A2A server that may have put an error there. */
  readsErrors?: boolean;
  lifetime: Lifetime;
}

/** The one way that anything is sent to a peer. It makes one attempt, and returns the response or throws `DeliveryFailure`. */
export async function deliver(
  http: HttpClient,
  { url, connect, headers, body, isSidecar, readsErrors, lifetime }: Delivery,
): Promise<Response> {
  // Calls that were signed together then leave together, which wakes the thread that writes them once for all.
  await Promise.resolve();
  if (lifetime.reason) throw new DeliveryFailure("unsent", "the call ended before it could be sent");
  let response: Response;
  try {
    response = await http.request(url, connect, { headers, body }, lifetime);
  } catch (error) {
    throw deliveryFailure(error, lifetime);
  }
  if (response.status === 200 || (readsErrors && !REFUSING_STATUSES.includes(response.status))) return response;
  throw await rejection(response, isSidecar);
}
