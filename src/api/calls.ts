import type { Context, Handler as HonoHandler } from "hono";
import { RpcError } from "../a2a/rpc.ts";
import type { AnonymousRefusals } from "../audit/anonymous-refusals.ts";
import type { Audit } from "../audit/audit.ts";
import { spanAttributesOf } from "../audit/span-attributes.ts";
import { type Call, type CallRoute, HttpCall } from "../http/call.ts";
import type { Clock } from "../lib/clock.ts";
import { CallerGone, messageOf, Refusal } from "../lib/errors.ts";
import { nextLoopIteration } from "../lib/event-loop.ts";
import { failureCode } from "../pipeline/audit-events.ts";
import type { InboundAnswer } from "../pipeline/inbound.ts";
import type { Log } from "../telemetry/log.ts";
import type { Metrics } from "../telemetry/metrics.ts";
import { type Tracer, traceIdOf } from "../telemetry/tracer.ts";
import type { Binding } from "./binding.ts";
import { JSON_RPC } from "./jsonrpc/binding.ts";
import { failureResponse, replyResponse, streamResponse } from "./responses.ts";
import type { RouterEnv } from "./router.ts";

/** Longer than the 60 s for which load balancers keep an idle connection, so that they are the ones to close it. */
export const IDLE_SECONDS = 75;

type Steps = (call: HttpCall, context: Context<RouterEnv>, binding: Binding) => Promise<Response | InboundAnswer>;

function withHeaders(response: Response, { responseHeaders }: HttpCall): Response {
  for (const [name, value] of Object.entries(responseHeaders)) response.headers.set(name, value);
  return response;
}

/** Runs calls. It is the one place where an error becomes an answer, and where audit events are written first. */
export class Calls {
  readonly active = new Set<Call>();

  constructor(
    private readonly audit: Audit,
    private readonly metrics: Metrics,
    private readonly log: Log,
    private readonly clock: Clock,
    private readonly tracer?: Tracer,
    /** Absent where every refusal gets its own events. */
    private readonly anonymous?: AnonymousRefusals,
    /** The name of the added agent whose calls these are. */
    private readonly agent?: string,
  ) {}

  /** The calls of one agent, which are listed, counted and ended apart from any other's. */
  forAgent(name: string | undefined, audit: Audit, log: Log): Calls {
    return new Calls(audit, this.metrics, log, this.clock, this.tracer, this.anonymous, name);
  }

  /** Makes a route's handler. `bindingOf` chooses the dialect that a request is read and answered in. */
  handler(
    route: CallRoute,
    steps: Steps,
    bindingOf: (request: Request) => Binding = () => JSON_RPC,
  ): HonoHandler<RouterEnv> {
    return async (context) => {
      const { raw: request } = context.req;
      const call = new HttpCall(route, this.clock, request);
      const binding = bindingOf(request);
      call.remote = () => context.env.requestIP?.(request);
      context.env.timeout(request, 0);
      const answer = await this.#run(call, () => steps(call, context, binding));
      context.env.timeout(request, IDLE_SECONDS);
      if (answer instanceof Error || answer instanceof Response || answer.reply) {
        const response =
          answer instanceof Error ? failureResponse(call, binding, answer) : replyResponse(call, binding, answer);
        this.#finish(call, !(answer instanceof Error));
        return withHeaders(response, call);
      }
      call.isOpenEnded = true;
      call.isStreaming = true;
      const stream = streamResponse(call, binding, answer, async (error) => {
        const failure = error === undefined || error instanceof CallerGone ? undefined : this.explain(call, error);
        if (failure) await this.#record(call, failure);
        if (failure) call.span?.fail(failureCode(failure));
        this.#finish(call, false);
        return failure;
      });
      return withHeaders(stream, call);
    };
  }

  /** Runs a call that nobody waits for. It never rejects. */
  async background(call: Call, steps: () => Promise<unknown>): Promise<void> {
    this.#finish(call, !((await this.#run(call, steps)) instanceof Error));
  }

  /** Turns any error into one that may be shown, and logs the part that may not. */
  explain(call: Call, error: unknown): Error {
    if (error instanceof RpcError || error instanceof CallerGone) return error;
    const refusal = call.refusal(error);
    const { code, detail } = refusal;
    const fields = { route: call.route, request_id: call.id, code, detail };
    const cause = refusal.cause === undefined ? undefined : messageOf(refusal.cause);
    if (cause === undefined) this.log.debug("a call was refused", fields);
    else this.log.warn("a call failed", { ...fields, cause: cause === detail ? undefined : cause });
    return refusal;
  }

  /** Gives the result of `steps`, or why there is none, once the audit has recorded that. */
  async #run<T>(call: Call, steps: () => Promise<T>): Promise<T | Error> {
    this.active.add(call);
    this.#startSpan(call);
    // Calls that arrive together then take each step together, which keeps the processor's caches warm.
    await nextLoopIteration();
    let result: T | Error;
    try {
      result = await steps();
    } catch (error) {
      result = this.explain(call, error);
    }
    const failure = result instanceof Error ? result : undefined;
    if (!(await this.#record(call, failure)) && !failure)
      result = new Refusal(call.acted ? "ERR_OUTCOME_WITHHELD" : "ERR_AUDIT_UNAVAILABLE");
    const code = result instanceof Error ? failureCode(result) : (call.code ?? "ok");
    if (call.route !== "control")
      this.metrics.observe(call.route, code, this.clock.elapsed() - call.started, this.agent);
    if (result instanceof Error) call.span?.fail(code);
    return result;
  }

  /** Whatever the call sends then names this span as its parent. */
  #startSpan(call: Call): void {
    if (!this.tracer || call.route === "control") return;
    call.span = this.tracer.start(call.route, call.trace.traceparent);
    call.trace = { traceparent: call.span.traceparent };
  }

  #record(call: Call, failure: Error | undefined): Promise<boolean> | boolean {
    const events = call.events.splice(0).concat(call.report?.(failure) ?? []);
    const traceId = traceIdOf(call.trace.traceparent);
    if (traceId) for (const event of events) Object.assign(event, { trace_id: traceId });
    call.span?.describe(spanAttributesOf(events));
    if (events.length === 0) return true;
    if (failure && call.isAnonymous && this.anonymous?.absorbs(failureCode(failure))) return true;
    return this.audit.record(...events);
  }

  #finish(call: Call, clean: boolean): void {
    call.finish(clean);
    call.span?.end();
    this.active.delete(call);
  }
}
