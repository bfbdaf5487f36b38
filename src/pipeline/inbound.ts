import { type Answer, type BodyRules, inspectAnswer } from "../a2a/answer.ts";
import { type A2aRequest, isSend, isStreaming, isWait } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import type { Authenticator } from "../authn/authenticator.ts";
import { isLoop } from "../authority/grant.ts";
import { isTaskRef, TASK_REF_RULE } from "../authority/predicates.ts";
import { checkOwnership } from "../authz/ownership.ts";
import { assertUnexpired, contextHeaders, type Principal } from "../authz/principal.ts";
import type { Agent } from "../backends/backend.ts";
import { readA2aBody, slowBody } from "../http/body.ts";
import type { Call } from "../http/call.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Continuations } from "../store/continuations.ts";
import type { OwnershipStore } from "../store/ownership.ts";
import type { Admission } from "./admission.ts";
import { IngressReport, type ReportOptions } from "./ingress-report.ts";

/** A hosted task is handed back this much early, so that a sender with the same limit still learns its id. */
const HOSTED_MARGIN_MS = 1000;

export interface IngressOptions extends ReportOptions {
  authenticator: Authenticator;
  admission: Admission;
  records: OwnershipStore;
  agent: Agent;
  /** Absent on a sidecar that only receives. */
  continuation: { store: Continuations; retentionMs: number } | undefined;
  rules: BodyRules;
  deadlineMs: number;
  maxWaitMs: number;
  maxDelegationDepth: number;
  clock: Clock;
}

/** An A2A call's way from the external listener to the agent. */
export class Ingress {
  constructor(private readonly options: IngressOptions) {}

  async serve(call: Call): Promise<Answer> {
    const { authenticator, admission, records, agent, rules, deadlineMs } = this.options;
    const report = new IngressReport(call, this.options);
    call.lifetime.endAfter(deadlineMs, () =>
      report.request ? new Refusal("ERR_AGENT_TIMEOUT", "a2a.deadline_seconds") : slowBody(),
    );
    call.endWithCaller();

    admission.assertOpen();
    const caller = await (rules.profile === "unary"
      ? authenticator.workload(call.request)
      : authenticator.workloadOrKey(call.request));
    report.caller = caller;
    const hold = admission.admit(call, caller);
    checkTaskRef(caller);

    const { request, bytes, extensions } = await readA2aBody(call, rules, report.sawBody);
    report.request = request;
    checkScope(caller, request);
    this.#checkLoop(caller, request);
    // Canceling is how a caller makes room.
    if (request.method !== "CancelTask") hold.assertMayReply();
    await checkOwnership(records, caller.owner, request, rules.profile);
    assertUnexpired(caller, this.options.clock.now());

    if (rules.profile !== "unary" && isWait(request)) this.#allowWait(call, caller, request);
    const headers = { ...contextHeaders(caller), ...call.passedHeaders(extensions), "a2a-version": "1.0" };
    if (isStreaming(request)) Object.assign(headers, { accept: "text/event-stream" });
    const admitMessage = (): Promise<void> => this.#admitMessage(caller);
    const answer = await agent.answer({ call, hold, caller, request, bytes, headers, admitMessage });
    report.answer = answer;
    return answer.events ? inspectAnswer(answer, () => this.#allowWait(call, caller, request)) : answer;
  }

  #checkLoop({ grant }: Principal, request: A2aRequest): void {
    const { rules, maxDelegationDepth } = this.options;
    if (grant && rules.profile !== "unary" && isSend(request) && isLoop(grant, maxDelegationDepth)) {
      throw new RpcError(
        "UNSUPPORTED_OPERATION",
        "This is a delegation loop: the chain repeats a step, or is deeper than a2a.max_delegation_depth",
      );
    }
  }

  async #admitMessage(caller: Principal): Promise<void> {
    const { admission, continuation } = this.options;
    await admission.countMessage(caller);
    assertUnexpired(caller, this.options.clock.now());
    if (caller.grant) continuation?.store.keep(caller.grant, continuation.retentionMs);
  }

  /** Gives the agent `max_wait_seconds` from now, but no longer than the caller's credential lasts. */
  #allowWait(call: Call, caller: Principal, request: A2aRequest): void {
    const { maxWaitMs, rules, clock } = this.options;
    const isHostedSend = rules.profile === "hosted" && !isStreaming(request);
    const waitMs = isHostedSend ? Math.max(maxWaitMs - HOSTED_MARGIN_MS, maxWaitMs / 2) : maxWaitMs;
    const credentialMs = caller.expiresAt - clock.now();
    call.isOpenEnded ||= isHostedSend;
    call.lifetime.endAfter(Math.min(waitMs, credentialMs), () => {
      if (waitMs < credentialMs) return new Refusal("ERR_AGENT_TIMEOUT", "a2a.max_wait_seconds");
      const code = caller.key ? "ERR_API_KEY_INVALID" : "ERR_TOKEN_EXPIRED";
      return new Refusal(code, "it expired during the call, so the agent may have acted");
    });
  }
}

function checkTaskRef({ grant }: Principal): void {
  if (grant && !isTaskRef(grant.limits.predicates.get("task_ref") ?? "")) {
    throw new Refusal("ERR_CHAIN_INVALID", `an A2A chain needs a task_ref of ${TASK_REF_RULE}`);
  }
}

function checkScope({ key }: Principal, request: A2aRequest): void {
  const scope = isSend(request) || request.method === "CancelTask" ? "send" : "read";
  if (key && !key.scopes.includes(scope)) {
    throw new Refusal("ERR_API_KEY_SCOPE", `${request.method} needs the ${scope} scope`);
  }
}
