import type { AuditEvent } from "../audit/events.ts";
import type { Clock } from "../lib/clock.ts";
import { CallerGone, newRequestId, Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Route } from "../telemetry/metrics.ts";
import type { CallSpan } from "../telemetry/tracer.ts";

/** W3C Trace Context §3.2. */
const TRACEPARENT = /^00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}$/;
const FINISHED = new Error("the call has finished");

/** `control` covers the routes that carry no message, which the metrics leave out. */
export type CallRoute = Route | "control";

/** One piece of work that is audited, from its start to the end of its answer. */
export class Call {
  readonly lifetime: Lifetime;
  /** A reading of `Clock.elapsed`. */
  readonly started: number;
  /** Audit events that are written before the answer leaves. */
  readonly events: AuditEvent[] = [];
  /** Gives the events that say how the call ended. A pipeline sets it, and it is called again if a stream fails later. */
  report: ((failure: Error | undefined) => AuditEvent[]) | undefined;
  /** Set by a pipeline once the agent or a peer may have acted. No later error may then say that nothing was done. */
  acted = false;
  /** Whether it may last for minutes, so that a shutdown ends it instead of waiting. */
  isOpenEnded = false;
  /** Whether it still waits for its sender to prove who they are. A stranger can hold such a call open. */
  isAnonymous = false;
  /** Gives the other end of its connection. Absent for work that has none. */
  remote: (() => Bun.SocketAddress | null | undefined) | undefined;
  /** Whether it goes on after its caller hangs up, because its answer is kept for a repeat. */
  outlastsCaller = false;
  /** Whether its response is a stream that has begun. */
  isStreaming = false;
  /** What the metrics count it as, if it has an answer that is not a plain success. */
  code: string | undefined;
  /** The caller's task that the call is about, once that is known. An error that ends the call names it. */
  taskId: string | undefined;
  /** Absent unless spans are exported. */
  span: CallSpan | undefined;
  #id: string | undefined;
  readonly #deferred: (() => void)[] = [];

  constructor(
    readonly route: CallRoute,
    clock: Clock,
    /** The trace context that is passed from one side to the other, as headers. */
    public trace: Record<string, string>,
  ) {
    this.lifetime = new Lifetime(clock);
    this.started = clock.elapsed();
  }

  get id(): string {
    this.#id ??= newRequestId();
    return this.#id;
  }

  /** Turns any error into a refusal that is true of this call. */
  refusal(error: unknown): Refusal {
    const refusal = Refusal.from(error);
    const isWithheld = this.acted && !refusal.undelivered && refusal.code === "ERR_STATE_STORE_UNAVAILABLE";
    const shown = isWithheld ? new Refusal("ERR_OUTCOME_WITHHELD", null, { cause: refusal.cause }) : refusal;
    // One error may end many calls, such as all those of a failed transaction, so the task goes on a copy.
    return this.taskId
      ? Object.assign(new Refusal(shown.code, null, { cause: shown.cause }), shown, { taskId: this.taskId })
      : shown;
  }

  /** Whether the call failed in a way that proves that nothing was done. A write that failed may still be on disk. */
  provesUndelivered(error: unknown): boolean {
    return (
      !this.acted || (error instanceof Refusal && error.undelivered && error.code !== "ERR_STATE_STORE_UNAVAILABLE")
    );
  }

  /** Runs `cleanup` when the answer, or its stream, has ended. */
  defer(cleanup: () => void): void {
    this.#deferred.push(cleanup);
  }

  finish(clean: boolean): void {
    if (clean) this.lifetime.release();
    else this.lifetime.end(FINISHED);
    for (const cleanup of this.#deferred.splice(0)) cleanup();
  }
}

/** A call that began with a request to one of our listeners. */
export class HttpCall extends Call {
  /** The JSON-RPC id to answer under, once the body has given one. */
  rpcId: string | number | null = null;
  /** The size of the body, once it has been read. */
  bodyBytes: number | undefined;
  /** Counts the parsed body against its sender's memory, or throws. */
  reserveMemory: ((bytes: number) => void) | undefined;
  /** What a pipeline adds to the response, whichever binding encodes it. */
  readonly responseHeaders: Record<string, string> = {};

  constructor(
    route: CallRoute,
    clock: Clock,
    public request: Request,
  ) {
    const traceparent = request.headers.get("traceparent");
    super(route, clock, traceparent && TRACEPARENT.test(traceparent) ? { traceparent } : {});
  }

  /** Ends the call if its caller hangs up. */
  endWithCaller(): void {
    const { signal } = this.request;
    if (signal.aborted) this.lifetime.end(new CallerGone());
    else signal.onabort = () => this.outlastsCaller || this.lifetime.end(new CallerGone());
  }
}
