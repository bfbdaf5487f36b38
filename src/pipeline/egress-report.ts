import type { Answer } from "../a2a/answer.ts";
import { resultKind } from "../a2a/reply.ts";
import type { Audit } from "../audit/audit.ts";
import type { Grant } from "../authority/grant.ts";
import { type Call, diagnosticFailure, diagnosticResult, type Failure, failureCode } from "../http/call.ts";
import type { IdempotencyStore, Outcome } from "../store/idempotency.ts";
import type { Actor } from "./audit-events.ts";
import type { Sending, Trail } from "./outbound.ts";

export interface EgressReportOptions {
  actor: Actor;
  audit: Audit;
  outcomes: IdempotencyStore;
}

/** The `a2a_egress` event of one dispatch or mirror call. Each step fills in what it learned. */
export class EgressReport implements Trail {
  sending: (Sending & { dispatchId?: string }) | undefined;
  grant: Grant | undefined;
  answer: Answer | undefined;
  #failure: Failure | undefined;
  #repeated: Outcome | undefined;

  constructor(
    private readonly call: Call,
    private readonly options: EgressReportOptions,
  ) {
    call.report = (failure) => this.#write(failure ?? this.#failure);
  }

  /** A failure that is answered as a retained outcome, instead of being thrown. */
  failed(failure: Failure): void {
    this.#failure = failure;
    this.call.code = failureCode(failure);
  }

  repeated(outcome: Outcome): void {
    this.#repeated = outcome;
    this.call.code = "retained";
    // The first attempt may have been delivered, so no later fault may say that nothing was done.
    this.call.acted = true;
  }

  #write(failure: Failure | undefined): void {
    const { call, sending, grant, answer } = this;
    const { actor, audit, outcomes } = this.options;
    const repeatsFailure = this.#repeated !== undefined && this.#repeated.status >= 400;
    call.events.push({
      event_type: "a2a_egress",
      result: repeatsFailure ? "failed" : diagnosticResult(failure),
      ...actor,
      destination: sending?.destination,
      dispatch_id: sending?.dispatchId,
      root_token_id: grant?.rootTokenId,
      token_id: grant?.tokenId,
      task_ref: sending?.taskRef,
      method: sending?.request.method,
      result_kind: answer && (answer.reply ? resultKind(answer.reply) : "stream"),
      retained: this.#repeated && true,
      http_status: repeatsFailure ? this.#repeated?.status : 200,
      latency_ms: audit.latencySince(call.started),
      request_id: failure && call.id,
      ...diagnosticFailure(failure),
      ...outcomes.gauges(),
    });
  }
}
