import type { Answer } from "../a2a/answer.ts";
import { RpcError, type RpcId, refusalAsRpcError } from "../a2a/rpc.ts";
import { eventStream, SSE_HEADERS } from "../api/jsonrpc/sse.ts";
import { type Audit, type AuditEvent, type AuditFields, failureFields } from "../audit/audit.ts";
import type { Clock } from "../lib/clock.ts";
import { CallerGone, messageOf, newRequestId, Refusal } from "../lib/errors.ts";
import { nextLoopIteration } from "../lib/event-loop.ts";
import { Lifetime } from "../lib/lifetime.ts";
import { type MemoryLimit, MemoryReservation } from "../limits/memory.ts";
import { meteredReply, meteredRequest } from "../limits/metered-bodies.ts";
import type { Log } from "../telemetry/log.ts";
import type { Metrics, Route } from "../telemetry/metrics.ts";

/** Longer than the 60 s for which load balancers keep an idle connection, so that they are the ones to close it. */
export const IDLE_SECONDS = 75;

const TRACEPARENT = /^00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}$/;
const FINISHED = new Error("the call has finished");

/** `control` covers the routes that carry no message, which the metrics leave out. */
export type CallRoute = Route | "control";

export type Failure = Refusal | RpcError | CallerGone;

/** The part of Bun's server that a call needs. */
export interface Connection {
  /** The address that it is bound to. */
  readonly hostname?: string;
  timeout(request: Request, seconds: number): void;
}

/** One request to either listener, from its arrival to the end of its answer. */
export class Call {
  readonly lifetime = new Lifetime();
  /** Audit events that are written before the answer leaves. */
  readonly events: AuditEvent[] = [];
  /** Adds the events that say how the call ended. It is called again if a stream fails later. */
  report: ((failure: Failure | undefined) => void) | undefined;
  /** Whether the agent or a peer may have acted, after which nothing may be answered as if it had not. */
  acted = false;
  /** Whether it may last for minutes, so that a shutdown ends it instead of waiting. */
  isOpenEnded = false;
  rpcId: RpcId = null;
  /** The error code of an answer that is not a failure of this call, such as a retained one. */
  code: string | undefined;
  /** What it holds of the byte budget, once it is known whose call it is. */
  hold: MemoryReservation | undefined;
  #id: string | undefined;
  readonly #deferred: (() => void)[] = [];

  constructor(
    readonly route: CallRoute,
    public request: Request,
    /** A reading of `Clock.elapsed`. */
    readonly started: number,
    private readonly budget: MemoryLimit,
  ) {}

  get id(): string {
    this.#id ??= newRequestId();
    return this.#id;
  }

  /** The headers that pass from one side to the other: a valid `traceparent`, and `A2A-Extensions` if given here. */
  passedHeaders(extensions?: string | null): Record<string, string> {
    const headers: Record<string, string> = {};
    const traceparent = this.request.headers.get("traceparent");
    if (traceparent && TRACEPARENT.test(traceparent)) headers.traceparent = traceparent;
    if (extensions) headers["a2a-extensions"] = extensions;
    return headers;
  }

  endWithCaller(): void {
    const { signal } = this.request;
    if (signal.aborted) this.lifetime.end(new CallerGone());
    else signal.onabort = () => this.lifetime.end(new CallerGone());
  }

  countReplyAs(holder: string): MemoryReservation {
    this.hold = new MemoryReservation(this.budget, holder);
    return this.hold;
  }

  /** Counts its request too as `holder`'s, and throws if that does not fit. */
  chargeTo(holder: string): MemoryReservation {
    const hold = this.countReplyAs(holder);
    this.request = meteredRequest(this.request, hold, this.lifetime);
    return hold;
  }

  /** Runs `cleanup` when the answer, or its stream, has ended. */
  defer(cleanup: () => void): void {
    this.#deferred.push(cleanup);
  }

  finish(clean: boolean): void {
    if (clean) this.lifetime.release();
    else this.lifetime.end(FINISHED);
    for (const cleanup of this.#deferred.splice(0)) cleanup();
    this.hold?.release();
  }
}

export function jsonResponse(
  body: Uint8Array | string | ReadableStream<Uint8Array>,
  status = 200,
  headers?: Record<string, string>,
): Response {
  return new Response(body, { status, headers: { "content-type": "application/json", ...headers } });
}

export function refusalResponse(refusal: Refusal, requestId: string = newRequestId()): Response {
  const headers: Record<string, string> = {};
  if (refusal.retryAfterSeconds !== undefined) headers["retry-after"] = String(refusal.retryAfterSeconds);
  if (/^ERR_(MISSING_|API_KEY_INVALID)/.test(refusal.code)) headers["www-authenticate"] = "AAC-Macaroon, Bearer";
  return jsonResponse(refusal.envelope(requestId), refusal.status, headers);
}

/** The `result` of an `a2a_ingress` or `a2a_egress` event. */
export function diagnosticResult(failure: Failure | undefined): AuditEvent["result"] {
  if (!failure) return "accepted";
  if (failure instanceof CallerGone) return "canceled";
  return failure instanceof Refusal && failure.status >= 500 && failure.status !== 503 ? "failed" : "rejected";
}

export function failureCode(failure: Failure): string {
  return failure instanceof Refusal ? failure.code : failure instanceof RpcError ? failure.reason : "CALLER_GONE";
}

/** The fields in which an `a2a_ingress` or `a2a_egress` event says why a call failed. */
export function diagnosticFailure(failure: Failure | undefined): AuditFields | undefined {
  if (failure instanceof Refusal) {
    return { error_category: failure.code, http_status: failure.status, ...failureFields(failure) };
  }
  return failure && { error_category: failureCode(failure) };
}

/** Runs calls, and is the one place where an error becomes an answer and where audit events are written first. */
export class Calls {
  readonly active = new Set<Call>();

  constructor(private readonly deps: { audit: Audit; metrics: Metrics; log: Log; clock: Clock; budget: MemoryLimit }) {}

  /** A large reply is still being written for a while after its call has left `active`. */
  get isBusy(): boolean {
    return this.active.size > 0 || this.deps.budget.used > 0;
  }

  async serve(
    route: CallRoute,
    request: Request,
    connection: Connection,
    steps: (call: Call) => Promise<Response | Answer>,
  ): Promise<Response> {
    const call = new Call(route, request, this.deps.clock.elapsed(), this.deps.budget);
    this.active.add(call);
    connection.timeout(request, 0);
    // Calls that arrive together then take each step together, which keeps the processor's caches warm.
    await nextLoopIteration();
    let answer: Response | Answer | undefined;
    let failure: Failure | undefined;
    try {
      answer = await steps(call);
    } catch (error) {
      failure = this.explain(call, error);
    }
    if (!(await this.#record(call, failure)) && !failure) {
      failure = new Refusal(call.acted ? "ERR_OUTCOME_WITHHELD" : "ERR_AUDIT_UNAVAILABLE");
    }
    if (route !== "control") {
      const code = failure ? failureCode(failure) : (call.code ?? "ok");
      this.deps.metrics.observe(route, code, this.deps.clock.elapsed() - call.started);
    }
    connection.timeout(request, IDLE_SECONDS);
    if (failure || !answer) {
      this.#finish(call, false);
      return this.#refuse(call, failure);
    }
    return this.#respond(call, answer);
  }

  /** Turns any error into one that may be shown, and logs the part that may not. */
  explain(call: Call, error: unknown): Failure {
    if (error instanceof RpcError || error instanceof CallerGone) return error;
    let refusal = Refusal.from(error);
    if (call.acted && refusal.code === "ERR_STATE_STORE_UNAVAILABLE") {
      refusal = new Refusal("ERR_OUTCOME_WITHHELD", null, { cause: refusal.cause });
    }
    const { code, detail, cause } = refusal;
    const fields = { route: call.route, request_id: call.id, code, detail };
    if (cause === undefined) this.deps.log.debug("a call was refused", fields);
    else
      this.deps.log.warn("a call failed", {
        ...fields,
        cause: messageOf(cause) === detail ? undefined : messageOf(cause),
      });
    return refusal;
  }

  #record(call: Call, failure: Failure | undefined): Promise<boolean> | boolean {
    call.report?.(failure);
    return call.events.length === 0 || this.deps.audit.record(...call.events.splice(0));
  }

  #finish(call: Call, clean: boolean): void {
    call.finish(clean);
    this.active.delete(call);
  }

  #refuse(call: Call, failure: Failure | undefined): Response {
    if (failure instanceof RpcError) return jsonResponse(failure.body(call.rpcId), call.route === "a2a" ? 200 : 400);
    if (!(failure instanceof Refusal)) return new Response(null, { status: 499 });
    const response = refusalResponse(failure, call.id);
    // A body with no end in sight is not worth reading to keep the connection.
    const endless = failure.status === 413 && !call.request.headers.has("content-length");
    if (endless || failure.status === 408) response.headers.set("connection", "close");
    return response;
  }

  #respond(call: Call, answer: Response | Answer): Response {
    if (answer instanceof Response) {
      this.#finish(call, true);
      return answer;
    }
    const headers = answer.extensions ? { "a2a-extensions": answer.extensions } : undefined;
    if (answer.reply) {
      const body = meteredReply(answer.reply.bytes, call.hold, call.request);
      this.#finish(call, true);
      return jsonResponse(body, 200, headers);
    }
    call.isOpenEnded = true;
    const body = eventStream(answer.events, call, async (error) => {
      const failure = error === undefined || error instanceof CallerGone ? undefined : this.explain(call, error);
      if (failure) await this.#record(call, failure);
      this.#finish(call, false);
      if (failure instanceof RpcError) return failure.body(call.rpcId);
      return failure instanceof Refusal ? refusalAsRpcError(failure, call.rpcId, call.id) : undefined;
    });
    return new Response(body, { headers: { ...SSE_HEADERS, ...headers } });
  }
}
