import { type BodyRules, inspectAnswer, readAnswer } from "../a2a/answer.ts";
import { checkArtifactHashes } from "../a2a/artifact-hash.ts";
import { type A2aOperation, protocolHeaders } from "../a2a/operation.ts";
import { InvalidReply, type Reply, reportedTask } from "../a2a/reply.ts";
import type { Grant } from "../authority/grant.ts";
import type { Issuer } from "../authority/issuer.ts";
import { RECEIPT_HEADER } from "../authority/spend-receipt.ts";
import type { HttpClient } from "../http/client.ts";
import { type ErrorCode, messageOf, Refusal } from "../lib/errors.ts";
import { parseExact } from "../lib/json/exact.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { AacDestination, Destination, ExternalDestination } from "../peers/destination.ts";
import {
  type Delivery,
  DeliveryFailure,
  deliver,
  deliveryFailure,
  type FailureKind,
  type PeerAnswer,
  statesUndelivered,
} from "./delivery.ts";
import type { ExternalAgents } from "./external-agents.ts";

const CODES: Record<FailureKind, ErrorCode> = {
  unsent: "ERR_A2A_DISPATCH_FAILED",
  rejected: "ERR_A2A_REMOTE_REJECTED",
  uncertain: "ERR_A2A_DISPATCH_UNCERTAIN",
  timeout: "ERR_A2A_DISPATCH_TIMEOUT",
};

export interface PeerCall {
  destination: Destination;
  /** Absent for an outside agent. */
  grant: Pick<Grant, "text" | "seals"> | undefined;
  operation: A2aOperation;
  /** The trace context, where the agent gave one. */
  headers?: Record<string, string>;
  lifetime: Lifetime;
}

/** How a send failed, if this refusal came from one. */
export function failureBehind(error: unknown): DeliveryFailure | undefined {
  return error instanceof Refusal && error.cause instanceof DeliveryFailure ? error.cause : undefined;
}

function peerFault(error: unknown, lifetime: Lifetime): Refusal {
  if (error instanceof InvalidReply)
    return new Refusal("ERR_INVALID_AGENT_RESPONSE", `the peer's reply was refused: ${error.message}`);
  const failure = error instanceof DeliveryFailure ? error : deliveryFailure(error, lifetime);
  return new Refusal(CODES[failure.kind], failure.message, { cause: failure, undelivered: failure.undelivered });
}

function checkExternalReply(reply: Reply): void {
  if (reportedTask(reply.result)?.status.state === "TASK_STATE_AUTH_REQUIRED") {
    throw new InvalidReply("it asks for credentials (TASK_STATE_AUTH_REQUIRED), which are never passed on");
  }
  checkArtifactHashes(reply);
}

/** Calls a destination over A2A. Whatever goes wrong is a `Refusal` that says whether the message may have arrived. */
export class PeerClient {
  constructor(
    private readonly http: HttpClient,
    private readonly issuer: Issuer,
    private readonly external: ExternalAgents,
    private readonly rules: BodyRules,
  ) {}

  async call(call: PeerCall): Promise<PeerAnswer> {
    const { destination, operation, lifetime } = call;
    const headers = {
      ...call.headers,
      "content-type": "application/json",
      accept: "application/json",
      ...protocolHeaders(operation),
    };
    try {
      const delivery =
        destination.kind === "aac"
          ? this.#toSidecar(destination, call, headers)
          : await this.#toExternal(destination, call, headers);
      const response = await deliver(this.http, delivery);
      const answer: PeerAnswer = await readAnswer(response, operation.request, this.rules);
      answer.receipt = response.headers.get(RECEIPT_HEADER) ?? undefined;
      answer.undelivered = answer.reply?.errorCode !== undefined && statesUndelivered(response);
      const inspect = destination.kind === "aac" ? () => {} : checkExternalReply;
      return await inspectAnswer(answer, inspect, (error) => peerFault(error, lifetime));
    } catch (error) {
      throw peerFault(error, lifetime);
    }
  }

  #toSidecar(
    { url, connect }: AacDestination,
    { grant, operation: { bytes }, lifetime }: PeerCall,
    common: Record<string, string>,
  ): Delivery {
    if (!grant) throw new DeliveryFailure("unsent", "there is no authority for this destination");
    const headers = (): Record<string, string> => ({ ...common, ...this.issuer.present(grant, url, bytes) });
    return { url, connect, headers, body: bytes, isSidecar: true, lifetime };
  }

  async #toExternal(
    destination: ExternalDestination,
    { operation: { bytes }, lifetime }: PeerCall,
    common: Record<string, string>,
  ): Promise<Delivery> {
    try {
      const { url, tenant, credentials } = await lifetime.race(this.external.find(destination));
      const body = tenant ? withTenant(bytes, tenant) : bytes;
      return {
        url,
        connect: destination.connect,
        headers: () => ({ ...common, ...credentials }),
        body,
        isSidecar: false,
        lifetime,
      };
    } catch (error) {
      throw new DeliveryFailure("unsent", `the Agent Card cannot be used: ${messageOf(error)}`);
    }
  }
}

/** A client must repeat the `tenant` that the chosen interface declares (A2A 1.0 §8.3.2). */
function withTenant(bytes: Uint8Array, tenant: string): Uint8Array {
  const request = parseExact(Buffer.from(bytes).toString()) as { params?: object };
  return Buffer.from(JSON.stringify({ ...request, params: { ...request.params, tenant } }));
}
