import type { Answer, BodyRules } from "../a2a/answer.ts";
import { resultKind } from "../a2a/reply.ts";
import { type A2aRequest, taskIdOf } from "../a2a/request.ts";
import type { Audit } from "../audit/audit.ts";
import { type Principal, refusedPrincipal } from "../authz/principal.ts";
import { type Call, diagnosticFailure, diagnosticResult, type Failure } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import { type Actor, chainEvent } from "./audit-events.ts";

/** Refusals that are given before any token has been looked at. */
const NO_CHAIN = /^ERR_(MISSING_|API_KEY_|INVALID_REQUEST|CONFIG_ERROR|AUDIT_UNAVAILABLE|POLICY_UNAVAILABLE)/;

export interface ReportOptions {
  actor: Actor;
  audit: Audit;
  rules: BodyRules;
}

/** What the audit says about one inbound A2A call. Each step fills in what it learned. */
export class IngressReport {
  caller: Principal | undefined;
  request: A2aRequest | undefined;
  answer: Answer | undefined;
  #bodyBytes: number | undefined;

  constructor(
    private readonly call: Call,
    private readonly options: ReportOptions,
  ) {
    call.report = (failure) => this.#write(failure);
  }

  readonly sawBody = (bytes: number): void => {
    this.#bodyBytes = bytes;
  };

  #write(failure: Failure | undefined): void {
    const { call, caller = refusedPrincipal(failure), request, answer } = this;
    const { actor, audit, rules } = this.options;
    const grant = caller?.grant;
    const latency_ms = audit.latencySince(call.started);
    const refusal = failure instanceof Refusal ? failure : undefined;
    if (grant ? refusal || !failure : !caller && refusal && !NO_CHAIN.test(refusal.code)) {
      const fields = { presenter_spiffe_id: grant?.presenter, chain: grant?.provenance, latency_ms };
      call.events.push(chainEvent("receive", actor, grant, fields, refusal));
    }
    call.events.push({
      event_type: "a2a_ingress",
      result: diagnosticResult(failure),
      ...actor,
      caller: caller?.name,
      root_token_id: grant?.rootTokenId,
      token_id: grant?.tokenId,
      task_ref: grant?.limits.predicates.get("task_ref"),
      method: request?.method,
      protocol_version: request && "1.0",
      result_kind: answer && (answer.reply ? resultKind(answer.reply) : "stream"),
      task_id: answer?.reply?.result.task?.id ?? (request && taskIdOf(request)),
      request_body_bytes: this.#bodyBytes ?? (Number(call.request.headers.get("content-length")) || undefined),
      configured_body_limit_bytes: rules.limits.maxBytes,
      latency_ms,
      request_id: failure && call.id,
      ...diagnosticFailure(failure),
    });
  }
}
