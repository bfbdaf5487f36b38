import { BODY_DEADLINE_MS, NATIVE_BODY } from "../../a2a/native.ts";
import type { NativeOperation } from "../../a2a/operation.ts";
import { grantedAmount } from "../../authority/amounts.ts";
import type { Grant } from "../../authority/grant.ts";
import { expiryOf } from "../../authority/limits.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import { workloadPrincipal } from "../../authz/principal.ts";
import { type Handled, provenanceOf } from "../../backends/native/backend.ts";
import { readPairedBody, slowBody } from "../../http/body.ts";
import type { Call, HttpCall } from "../../http/call.ts";
import { jsonResponse } from "../../http/responses.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { exactNumber } from "../../lib/json/exact.ts";
import { classOf, mint } from "../../pipeline/authority.ts";
import { InboundAuthority } from "../../pipeline/inbound-authority.ts";
import { classPeriod } from "../../pipeline/outbound-budget.ts";
import type { Funding } from "../../store/ledger-change.ts";
import type { Account } from "../../store/ledger-rows.ts";
import type { Api } from "../routes.ts";
import { mergePredicates, readMintRequest, workflowReference } from "./mint-request.ts";

export const CHAIN_START_PATHS = ["/v1/agent/mint-root", "/v1/agent/delegations"];

/** Mints a root for the paired agent and, given a payload, hands that to the agent for its first decision. */
export async function startChain(api: Api, call: HttpCall): Promise<Response> {
  const { agent, secret, preAuthBodies, native } = api;
  const { audit, auditEvents, clock } = agent;
  if (!secret) throw new Refusal("ERR_CONFIG_ERROR", "starting a chain needs sidecar.agent_invoke_auth.secret_file");
  call.lifetime.endAfter(BODY_DEADLINE_MS, slowBody);
  const body = await preAuthBodies.during(call, () => readPairedBody(call, NATIVE_BODY, { secret, clock }));

  call.report = (failure) =>
    failure instanceof Refusal ? [auditEvents.chain("mint", call, undefined, {}, failure)] : [];
  audit.assertWritable();
  agent.authorizer.assertNotSuspended();
  agent.storage.admitChainStart();
  const request = readMintRequest(body);
  const terms = classOf(agent, request.classOfAction);
  const predicates = mergePredicates(terms.predicates, request.obligations);
  const taskRef = workflowReference(request.taskRef, predicates);
  const [root, minted] = mint(agent, call, { ...terms, predicates }, request.human, taskRef);
  const grant: VerifiedGrant = { ...root, presenter: agent.self, provenance: "direct" };
  const operation = request.payload && ({ kind: "native", bytes: request.payload, taskRef } as const);
  const authority = operation && new InboundAuthority(agent, call, workloadPrincipal(grant), operation);
  if (operation) native.backend.ready();
  // The agent's own forwards divide the root's amount, as they would a caller's.
  await authority?.reserve({ own: ownFunding(grant, classPeriod(request.classOfAction, terms, clock.now())) });
  call.report = undefined;
  if (!(await audit.record(minted))) throw new Refusal("ERR_AUDIT_UNAVAILABLE");

  const delivery =
    operation && authority
      ? await deliverToAgent(api, call, grant, operation, authority)
      : { delivery_status: "not_attempted" };
  const applied = [...grant.limits.predicates].map(([name, value]) => [
    name,
    name === "valid_until" || terms.integers.has(name) ? exactNumber(value) : value,
  ]);
  const answer = {
    agent_response: null,
    applied_predicates: Object.fromEntries(applied),
    audience: terms.audience,
    expires_at_unix_seconds: expiryOf(grant.limits),
    root_token_id: grant.rootTokenId,
    task_ref: taskRef,
    ...delivery,
  };
  return jsonResponse(JSON.stringify(answer), delivery.delivery_status === "failed" ? 207 : 200);
}

function ownFunding({ limits, rootTokenId }: Grant, period: Account | undefined): Funding | undefined {
  const amount = grantedAmount(limits);
  return amount
    ? { rootTokenId, requestHash: "", ceiling: amount, exact: amount, accounts: period ? [period] : [] }
    : undefined;
}

/** The root exists whatever the agent does, so a failure here is reported beside it. */
async function deliverToAgent(
  { agent, calls, native }: Api,
  call: Call,
  grant: VerifiedGrant,
  operation: NativeOperation,
  authority: InboundAuthority,
): Promise<JsonObject> {
  try {
    const reply = { bytes: operation.bytes, result: {} };
    const answer = await authority.run(async (headers) => ({
      reply,
      handled: await native.backend.handle(call, grant, operation, headers),
    }));
    const handled = answer.handled as Handled;
    call.events.push(...agent.auditEvents.respond(call, grant, operation.taskRef, handled));
    return { delivery_status: "delivered", agent_response: handled.written, terminal_attestation: handled.attestation };
  } catch (error) {
    const refusal = Refusal.from(calls.explain(call, error));
    call.code = refusal.code;
    call.lifetime.end(refusal);
    call.events.push(
      agent.auditEvents.chain("receive", call, grant, { task_ref: operation.taskRef, request_id: call.id }, refusal),
    );
    return {
      delivery_status: "failed",
      chain_provenance: provenanceOf(grant),
      ...JSON.parse(refusal.envelope(call.id)),
    };
  }
}
