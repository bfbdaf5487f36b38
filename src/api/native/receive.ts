import {
  BODY_DEADLINE_MS,
  invalidNative,
  NATIVE_BODY,
  NATIVE_LIMITS,
  NATIVE_TASK_REF,
  NATIVE_TASK_REF_RULE,
  nativeFault,
} from "../../a2a/native.ts";
import type { Audit } from "../../audit/audit.ts";
import type { Authenticator } from "../../authn/authenticator.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import { assertUnexpired, refusedPrincipal } from "../../authz/principal.ts";
import { type Arrival, type Handled, type Invoker, provenanceOf } from "../../backends/native/backend.ts";
import { readBody, slowBody } from "../../http/body.ts";
import { type Call, jsonResponse } from "../../http/call.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { isObject, readJson } from "../../lib/json/admit.ts";
import type { Admission } from "../../pipeline/admission.ts";
import { type Actor, chainEvent } from "../../pipeline/audit-events.ts";

export const RECEIVE_PATH = "/v1/agent/receive";
export const MAX_CONCURRENT_ARRIVALS = 1024;

const STATUS = { forward: "dispatched", settle: "settled", refuse: "refused" };

export interface ReceiverOptions {
  authenticator: Authenticator;
  admission: Admission;
  invoker: Invoker;
  actor: Actor;
  audit: Audit;
  clock: Clock;
}

/** No signature covers the header, so it may only repeat a reference that the chain has. */
function taskRefOf({ headers }: Request, grant: VerifiedGrant): string | undefined {
  const signed = grant.limits.predicates.get("task_ref");
  const taskRef = headers.get("x-aac-task-ref") || signed;
  if (signed !== undefined && taskRef !== signed) {
    throw new Refusal("ERR_INVALID_REQUEST", "X-AAC-Task-Ref differs from the chain's task_ref");
  }
  if (taskRef !== undefined && !NATIVE_TASK_REF.test(taskRef)) {
    throw new Refusal("ERR_INVALID_REQUEST", NATIVE_TASK_REF_RULE);
  }
  return taskRef;
}

function acknowledgement({ grant, taskRef }: Arrival, { decision, receipt }: Handled): string {
  return JSON.stringify({
    action: decision.action,
    chain_provenance: provenanceOf(grant),
    chain_verification: "PASSED",
    reason: decision.action === "refuse" ? decision.reason : null,
    root_token_id: grant.rootTokenId,
    settlement_id: decision.action === "settle" ? decision.settlementId : null,
    status: STATUS[decision.action],
    task_ref: taskRef ?? null,
    terminal_attestation: receipt?.jws ?? null,
  });
}

/** A native delivery's way from a peer to the agent. Once the agent is called, it goes on if the peer hangs up. */
export class Receiver {
  constructor(private readonly options: ReceiverOptions) {}

  async serve(call: Call): Promise<Response> {
    const { authenticator, admission, invoker, actor, audit, clock } = this.options;
    const seen: Partial<Arrival & Handled> = {};
    call.lifetime.endAfter(BODY_DEADLINE_MS, slowBody);
    call.report = (failure) => {
      if (failure && !(failure instanceof Refusal)) return;
      seen.grant ??= refusedPrincipal(failure)?.grant;
      const fields = {
        presenter_spiffe_id: seen.grant?.presenter,
        chain: seen.grant?.provenance,
        task_ref: seen.taskRef ?? seen.grant?.limits.predicates.get("task_ref"),
        agent_decision_action: seen.decision?.action,
        latency_ms: audit.latencySince(call.started),
        request_id: failure && call.id,
      };
      call.events.push(chainEvent("receive", actor, seen.grant, fields, failure));
      if (seen.receipt) call.events.push(seen.receipt.event);
    };

    admission.assertOpen();
    const caller = await authenticator.workload(call.request);
    seen.grant = caller.grant;
    admission.admit(call, caller);
    seen.taskRef = taskRefOf(call.request, caller.grant);
    invoker.ready();
    const body = await readBody(call, NATIVE_BODY, (request) => readJson(request, NATIVE_LIMITS)).catch(
      (error: unknown) => Promise.reject(nativeFault(error)),
    );
    if (!isObject(body.value)) throw invalidNative("the payload must be a JSON object");
    assertUnexpired(caller, clock.now());
    await admission.countMessage(caller);
    assertUnexpired(caller, clock.now());

    const arrival = { grant: caller.grant, taskRef: seen.taskRef, payload: body.bytes };
    const handled = await invoker.handle(call, arrival);
    Object.assign(seen, handled);
    return jsonResponse(acknowledgement(arrival, handled));
  }
}
