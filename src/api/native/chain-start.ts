import { BODY_DEADLINE_MS, NATIVE_BODY } from "../../a2a/native.ts";
import type { Audit } from "../../audit/audit.ts";
import type { Issuer, Terms } from "../../authority/issuer.ts";
import { expiryOf } from "../../authority/limits.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import type { Authorizer } from "../../authz/authorizer.ts";
import { type Arrival, type Invoker, provenanceOf } from "../../backends/native/backend.ts";
import { readPairedBody, slowBody } from "../../http/body.ts";
import { type Call, type Calls, jsonResponse } from "../../http/call.ts";
import type { SpiffeId } from "../../identity/spiffe.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { exactNumber } from "../../lib/json/exact.ts";
import type { PreAuthBodyLimit } from "../../limits/pre-auth-bodies.ts";
import { type Actor, chainEvent } from "../../pipeline/audit-events.ts";
import { type MintRequest, mergePredicates, readMintRequest, workflowReference } from "./mint-request.ts";

export const CHAIN_START_PATHS = ["/v1/agent/mint-root", "/v1/agent/delegations"];

export interface ActionClass extends Terms {
  /** The predicates that were written as integers, and are reported as such. */
  integers: ReadonlySet<string>;
}

export interface ChainStartOptions {
  self: SpiffeId;
  secret: Uint8Array | undefined;
  classes: ReadonlyMap<string, ActionClass>;
  authorizer: Authorizer;
  preAuthBodies: PreAuthBodyLimit;
  issuer: Issuer;
  invoker: Invoker;
  calls: Calls;
  actor: Actor;
  audit: Audit;
  clock: Clock;
}

/** Mints a root for the paired agent and, given a payload, hands that to the agent for its first decision. */
export class ChainStart {
  constructor(private readonly options: ChainStartOptions) {}

  async serve(call: Call): Promise<Response> {
    const { secret, authorizer, preAuthBodies, invoker, audit, clock } = this.options;
    if (!secret) throw new Refusal("ERR_CONFIG_ERROR", "starting a chain needs sidecar.agent_invoke_auth.secret_file");
    call.lifetime.endAfter(BODY_DEADLINE_MS, slowBody);
    const body = await preAuthBodies.during(call, () => readPairedBody(call, NATIVE_BODY, { secret, clock }));

    call.report = (failure) =>
      failure instanceof Refusal && call.events.push(this.#mintEvent(call, undefined, {}, failure));
    audit.assertWritable();
    authorizer.assertNotSuspended();
    const request = readMintRequest(body);
    const { grant, taskRef, summary } = this.#mint(request);
    if (request.payload) invoker.ready();
    call.report = undefined;
    const minted = this.#mintEvent(call, grant, { task_ref: taskRef, originator_issuer: request.human.iss });
    if (!(await audit.record(minted))) throw new Refusal("ERR_AUDIT_UNAVAILABLE");

    const { payload } = request;
    const delivery = payload
      ? await this.#deliver(call, { grant, taskRef, payload })
      : { delivery_status: "not_attempted" };
    const answer = JSON.stringify({ agent_response: null, ...summary, ...delivery });
    return jsonResponse(answer, delivery.delivery_status === "failed" ? 207 : 200);
  }

  #mint(request: MintRequest): { grant: VerifiedGrant; taskRef: string; summary: JsonObject } {
    const { classes, issuer, self } = this.options;
    const terms = classes.get(request.classOfAction);
    if (!terms) throw new Refusal("ERR_CLASS_OF_ACTION_NOT_FOUND");
    const predicates = mergePredicates(terms.predicates, request.obligations);
    const taskRef = workflowReference(request.taskRef, predicates);
    const grant = issuer.mint({ ...terms, predicates }, request.human);
    const applied = [...grant.limits.predicates].map(([name, value]) => [
      name,
      name === "valid_until" || terms.integers.has(name) ? exactNumber(value) : value,
    ]);
    const summary = {
      applied_predicates: Object.fromEntries(applied),
      audience: terms.audience,
      expires_at_unix_seconds: expiryOf(grant.limits),
      root_token_id: grant.rootTokenId,
      task_ref: taskRef,
    };
    return { grant: { ...grant, presenter: self, provenance: "direct" }, taskRef, summary };
  }

  /** The root exists whatever the agent does, so a failure here is reported beside it. */
  async #deliver(call: Call, arrival: Arrival): Promise<JsonObject> {
    const { invoker, calls, actor } = this.options;
    try {
      const { written, receipt } = await invoker.handle(call, arrival);
      if (receipt) call.events.push(receipt.event);
      return { delivery_status: "delivered", agent_response: written, terminal_attestation: receipt?.jws };
    } catch (error) {
      const refusal = Refusal.from(calls.explain(call, error));
      call.code = refusal.code;
      call.lifetime.end(refusal);
      call.events.push(
        chainEvent("receive", actor, arrival.grant, { task_ref: arrival.taskRef, request_id: call.id }, refusal),
      );
      const envelope = JSON.parse(refusal.envelope(call.id)) as JsonObject;
      return { delivery_status: "failed", chain_provenance: provenanceOf(arrival.grant), ...envelope };
    }
  }

  #mintEvent(call: Call, grant: VerifiedGrant | undefined, fields: Record<string, string>, refusal?: Refusal) {
    const { actor, audit } = this.options;
    return chainEvent("mint", actor, grant, { ...fields, latency_ms: audit.latencySince(call.started) }, refusal);
  }
}
