import type { SecretFinder } from "../../a2a/agent-secrets.ts";
import { locateAgentSecret } from "../../a2a/credential-scan.ts";
import { NATIVE_LIMITS } from "../../a2a/native.ts";
import type { NativeOperation } from "../../a2a/operation.ts";
import type { ReceiptSigner } from "../../authority/terminal-attestation.ts";
import type { VerifiedGrant } from "../../authority/verifier.ts";
import type { Call } from "../../http/call.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { type JsonObject, readJson } from "../../lib/json/admit.ts";
import { JsonFault } from "../../lib/json/counter.ts";
import type { Destinations } from "../../peers/destination.ts";
import type { Backend, BackendAnswer, BackendCall } from "../backend.ts";
import { agentFault, busyRefusal, describeStatus, type Handler } from "../handler.ts";
import { type Branch, type Decision, invalidDecision, readDecision } from "./decision.ts";

const CLOSING = Buffer.from("}}");
const STATUS = { forward: "dispatched", settle: "settled", refuse: "refused" };

export interface ForwardQueue {
  /** Checked before the agent is called, so that a decision is never taken that cannot be carried out. */
  assertRoom(): void;
  /** Resolves once every branch is stored or refused. The stored ones are then sent in the background. */
  add(received: VerifiedGrant, branches: readonly Branch[], trace: Record<string, string>): Promise<void>;
}

export interface NativeBackendParts {
  /** Absent without `sidecar.agent_invoke_url`. */
  handler: Handler | undefined;
  /** Absent without the attestation files. */
  attestations: ReceiptSigner | undefined;
  forwards: ForwardQueue;
  destinations: Destinations;
  keepsVendorContract: boolean;
  findAgentSecret: SecretFinder | undefined;
  timeoutMs: number;
  clock: Clock;
}

export interface Handled {
  decision: Decision;
  /** The decision as the agent wrote it. */
  written: unknown;
  /** The signed statement of a settlement. */
  attestation?: string;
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

/** Asks the agent whether to forward, settle or refuse a native delivery, and does what it says. */
export class NativeBackend implements Backend<NativeOperation> {
  constructor(private readonly parts: NativeBackendParts) {}

  /** Throws unless a delivery could be handled now. */
  ready(): Handler {
    const { handler, forwards } = this.parts;
    if (!handler) throw new Refusal("ERR_CONFIG_ERROR", "native delivery needs sidecar.agent_invoke_url");
    forwards.assertRoom();
    return handler;
  }

  async run({ call, principal: { grant }, operation, headers }: BackendCall<NativeOperation>): Promise<BackendAnswer> {
    if (!grant) throw new Refusal("ERR_MISSING_AAC_MACAROON");
    const handled = await this.handle(call, grant, operation, headers);
    const { decision, attestation = null } = handled;
    const acknowledgement = JSON.stringify({
      action: decision.action,
      chain_provenance: provenanceOf(grant),
      chain_verification: "PASSED",
      reason: decision.action === "refuse" ? decision.reason : null,
      root_token_id: grant.rootTokenId,
      settlement_id: decision.action === "settle" ? decision.settlementId : null,
      status: STATUS[decision.action],
      task_ref: operation.taskRef ?? null,
      terminal_attestation: attestation,
    });
    return { reply: { bytes: Buffer.from(acknowledgement), result: {} }, handled };
  }

  /** At a chain's start, the grant's presenter is this agent itself. */
  async handle(
    call: Call,
    grant: VerifiedGrant,
    operation: NativeOperation,
    headers: Record<string, string>,
  ): Promise<Handled> {
    const { destinations, forwards, attestations, clock } = this.parts;
    const written = await this.#invoke(call, grant, operation, headers);
    const secret = locateAgentSecret(written, this.parts.findAgentSecret);
    if (secret) throw invalidDecision(`it holds ${secret}`);
    const decision = readDecision(written, operation.taskRef, destinations);
    if (decision.action === "forward") await forwards.add(grant, decision.branches, call.trace);
    if (decision.action !== "settle") return { decision, written };
    if (!attestations) {
      const detail = "the agent settled, but a receipt needs agent.attestation_key_file and attestation_cert_file";
      throw new Refusal("ERR_CONFIG_ERROR", detail, { cause: detail });
    }
    return {
      decision,
      written,
      attestation: attestations.sign(decision, grant.rootTokenId, operation.taskRef, unixSeconds(clock)),
    };
  }

  async #invoke(
    { lifetime }: Call,
    grant: VerifiedGrant,
    { bytes, taskRef }: NativeOperation,
    headers: Record<string, string>,
  ): Promise<unknown> {
    const facts = JSON.stringify({ task_ref: taskRef ?? null, current_arrival: provenanceOf(grant) });
    const body = Buffer.concat([Buffer.from(`${facts.slice(0, -2)},"payload":`), bytes, CLOSING]);
    lifetime.endAfter(
      this.parts.timeoutMs,
      () => new Refusal("ERR_AGENT_TIMEOUT", "timeouts.agent_invoke_timeout_seconds"),
    );
    const response = await this.ready().post(body, {
      headers,
      lifetime,
    });
    if (!response.ok) {
      const busy = busyRefusal(response, this.parts.keepsVendorContract && "ERR_AGENT_REJECTED");
      throw busy ?? new Refusal("ERR_AGENT_REJECTED", null, { cause: describeStatus(response.status) });
    }
    try {
      return (await readJson(response, NATIVE_LIMITS)).value;
    } catch (error) {
      throw error instanceof JsonFault
        ? invalidDecision("it is not JSON within the limits of native delivery")
        : agentFault(error, lifetime);
    }
  }
}
