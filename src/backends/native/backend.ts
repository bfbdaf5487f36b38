import { NATIVE_LIMITS } from "../../a2a/native.ts";
import type { Forwarder, PendingForwards } from "../../api/native/forward.ts";
import type { AuditEvent } from "../../audit/audit.ts";
import type { ReceiptSigner } from "../../authority/terminal-attestation.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import { chainHeaders } from "../../authz/principal.ts";
import type { Call } from "../../http/call.ts";
import { sha256 } from "../../identity/keys.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { type JsonObject, readJson } from "../../lib/json/admit.ts";
import { JsonFault } from "../../lib/json/counter.ts";
import type { Destination } from "../../peers/destination.ts";
import { type Actor, chainEvent } from "../../pipeline/audit-events.ts";
import { agentFault, describeStatus, type Handler } from "../handler.ts";
import { type Decision, invalidDecision, readDecision, type Settlement } from "./decision.ts";

const CLOSING = Buffer.from("}}");

export interface InvokerOptions {
  /** Absent without `sidecar.agent_invoke_url`. */
  handler: Handler | undefined;
  /** Absent without the attestation files. */
  receipts: ReceiptSigner | undefined;
  forwarder: Forwarder;
  pending: PendingForwards;
  destinations: ReadonlyMap<string, Destination>;
  timeoutMs: number;
  actor: Actor;
  clock: Clock;
}

/** A payload and the authority that it came under. At a chain's start, the presenter is this agent itself. */
export interface Arrival {
  grant: VerifiedGrant;
  taskRef: string | undefined;
  payload: Uint8Array;
}

export interface Handled {
  decision: Decision;
  /** The decision as the agent wrote it. */
  written: unknown;
  /** For a settlement: the receipt, and the `respond` event that records it. */
  receipt?: { jws: string; event: AuditEvent };
}

export function provenanceOf(grant: VerifiedGrant): JsonObject {
  return {
    hop_index: grant.token.caveats.length,
    inbound_token_id: grant.tokenId,
    originator_tenant_id: grant.token.root.tenantId,
    presenter_spiffe_id: grant.presenter,
    root_token_id: grant.rootTokenId,
  };
}

/** Asks the agent what to do with an arrival, and does it. */
export class Invoker {
  constructor(private readonly options: InvokerOptions) {}

  /** Throws unless an arrival could be handled now. */
  ready(): Handler {
    const { handler, pending } = this.options;
    if (!handler) throw new Refusal("ERR_CONFIG_ERROR", "native delivery needs sidecar.agent_invoke_url");
    pending.assertRoom();
    return handler;
  }

  async handle(call: Call, arrival: Arrival): Promise<Handled> {
    const { destinations, forwarder } = this.options;
    const written = await this.#invoke(call, arrival);
    const decision = readDecision(written, arrival.taskRef, destinations);
    if (decision.action === "forward") forwarder.start(arrival.grant, decision.branches, call.passedHeaders());
    return { decision, written, receipt: decision.action === "settle" ? this.#settle(arrival, decision) : undefined };
  }

  async #invoke(call: Call, { grant, taskRef, payload }: Arrival): Promise<unknown> {
    const { lifetime } = call;
    const handler = this.ready();
    const facts = JSON.stringify({ task_ref: taskRef ?? null, current_arrival: provenanceOf(grant) });
    const bytes = Buffer.concat([Buffer.from(`${facts.slice(0, -2)},"payload":`), payload, CLOSING]);
    const headers = { ...chainHeaders(grant, taskRef), ...call.passedHeaders() };
    lifetime.throwIfEnded();
    lifetime.endAfter(
      this.options.timeoutMs,
      () => new Refusal("ERR_AGENT_TIMEOUT", "timeouts.agent_invoke_timeout_seconds"),
    );
    call.acted = true;
    const response = await handler.post({ bytes, headers, lifetime });
    if (!response.ok) throw new Refusal("ERR_AGENT_REJECTED", null, { cause: describeStatus(response.status) });
    try {
      return (await readJson(response, NATIVE_LIMITS)).value;
    } catch (error) {
      throw error instanceof JsonFault
        ? invalidDecision("it is not JSON within the limits of native delivery")
        : agentFault(error, lifetime);
    }
  }

  #settle({ grant, taskRef }: Arrival, settlement: Settlement): Handled["receipt"] {
    const { receipts, actor, clock } = this.options;
    if (!receipts) {
      const detail = "the agent settled, but a receipt needs agent.attestation_key_file and attestation_cert_file";
      throw new Refusal("ERR_CONFIG_ERROR", detail, { cause: detail });
    }
    const jws = receipts.sign(settlement, grant.rootTokenId, taskRef, unixSeconds(clock));
    const event = chainEvent("respond", actor, undefined, {
      root_token_id: grant.rootTokenId,
      token_id: grant.tokenId,
      hop_index: grant.token.caveats.length,
      creator_svid_hash: sha256(actor.actor_spiffe_id),
      task_ref: taskRef,
      terminal_attestation: jws,
      agent_decision_action: "settle",
    });
    return { jws, event };
  }
}
