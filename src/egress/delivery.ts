import type { Answer } from "../a2a/answer.ts";
import { type ConnectOptions, type HttpClient, networkErrorName, provesNothingSent } from "../http/client.ts";
import { ERRORS, type ErrorCode, UNDELIVERED_DETAIL, UNDELIVERED_HEADER } from "../lib/errors.ts";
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

/** A request that got no usable answer. The message holds nothing that the peer was free to choose. */
export class DeliveryFailure extends Error {
  constructor(
    readonly kind: FailureKind,
    message: string,
    /** True only with proof that the peer's agent was not called. */
    readonly undelivered: boolean = kind === "unsent",
    readonly status?: number,
    /** The error code of a peer's sidecar. */
    readonly code?: string,
  ) {
    super(message);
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
  if (provesNothingSent(cause)) return new DeliveryFailure("unsent", `could not connect: ${networkErrorName(cause)}`);
  return new DeliveryFailure("uncertain", `the connection broke: ${networkErrorName(cause)}`);
}

export function statesUndelivered({ headers }: Response): boolean {
  return headers.get(UNDELIVERED_HEADER) === "true";
}

/** A peer's answer, with what its sidecar says about the amount that the request carried. */
export type PeerAnswer = Answer & {
  /** The value of `AAC-Receipt`, which has not been verified. */
  receipt?: string;
  /** The peer's sidecar answered with an A2A error of its own, before its agent could get the message. */
  undelivered?: boolean;
  /** What was spent, by a receipt that has been verified. */
  spent?: bigint;
};

/** An external agent gives these HTTP statuses before it has looked at the message. */
const BEFORE_THE_MESSAGE = [401, 429];

/** For an HTTP status that came without an error that we can read. */
export function statusFailure(status: number, undelivered = false): DeliveryFailure {
  const fromProxy = status === 502 || status === 504;
  const advice = status === 401 ? "; for an external agent, check the destination's API key or OAuth client" : "";
  return new DeliveryFailure(
    fromProxy ? "uncertain" : "rejected",
    `the peer answered HTTP ${status}${advice}`,
    undelivered,
    status,
  );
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
  if (code === undefined) {
    return statusFailure(status, !isSidecar && BEFORE_THE_MESSAGE.includes(status));
  }
  const detail = typeof error.detail === "string" && REPEATABLE_DETAIL.test(error.detail) ? ` (${error.detail})` : "";
  const task =
    typeof error.task_id === "string" && /^[\w-]{1,64}$/.test(error.task_id) ? ` for task ${error.task_id}` : "";
  const advice = code in ERRORS ? `: ${ERRORS[code as ErrorCode][1]}` : "";
  const isBeforeTheAgent =
    BEFORE_THE_AGENT.test(code) || (code === "ERR_AGENT_UNREACHABLE" && error.detail === UNDELIVERED_DETAIL);
  const kind = code === "ERR_OUTCOME_WITHHELD" || code === "ERR_SHUTTING_DOWN" ? "uncertain" : "rejected";
  return new DeliveryFailure(
    kind,
    `the peer answered HTTP ${status} ${code}${detail}${task}${advice}`,
    response.headers.has(UNDELIVERED_HEADER) ? statesUndelivered(response) : isBeforeTheAgent,
    status,
    code,
  );
}

/** `Retry-After` is seconds or a date (RFC 9110 §10.2.3). Without either, the result is NaN, which fits no lifetime. */
function retryAfterMs({ headers }: Response): number {
  const given = headers.get("retry-after") ?? "";
  return Math.max(1000, /^\d+$/.test(given) ? Number(given) * 1000 : Date.parse(given) - Date.now());
}

export interface Delivery {
  url: string;
  connect: ConnectOptions;
  /** Called for each attempt, since a proof is good for one. */
  headers(): Record<string, string>;

  /** Without a body, the request is a GET. */
  body: Uint8Array | undefined;
  isSidecar: boolean;
  /** Returns the response under most HTTP error statuses too, for an A2A server that may have put an error there. */
  readsErrors?: boolean;
  lifetime: Lifetime;
}

/**
 * The one way that anything is sent to a peer. Returns the response or throws `DeliveryFailure`. It sends again only
 * when told 429, since then nothing ran, and only if the wait fits the lifetime.
 */
export async function deliver(
  http: HttpClient,
  { url, connect, headers, body, isSidecar, readsErrors, lifetime }: Delivery,
): Promise<Response> {
  for (;;) {
    if (lifetime.reason) throw new DeliveryFailure("unsent", "the call ended before it could be sent");
    let response: Response;
    try {
      response = await http.request(url, connect, { headers: headers(), body }, lifetime);
    } catch (error) {
      throw deliveryFailure(error, lifetime);
    }
    if (response.status === 200 || (readsErrors && !BEFORE_THE_MESSAGE.includes(response.status))) return response;
    const failure = await rejection(response, isSidecar);
    const waitMs = retryAfterMs(response);
    if (!(response.status === 429 && failure.undelivered && waitMs < lifetime.remainingMs - 250)) throw failure;
    await lifetime.sleep(waitMs).catch(() => Promise.reject(failure));
  }
}
