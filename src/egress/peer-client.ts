import { type Answer, type BodyRules, inspectAnswer } from "../a2a/answer.ts";
import { checkArtifactHashes } from "../a2a/artifact-hash.ts";
import { encodeRequest } from "../a2a/dialects/client.ts";
import type { A2aOperation } from "../a2a/operation.ts";
import { isSuccess, readAnswer, readErrorAnswer } from "../a2a/read-answer.ts";
import { errorReply, InvalidReply } from "../a2a/reply.ts";
import { RpcError } from "../a2a/rpc.ts";
import { askOrConfirmCancel } from "../a2a/task-summary.ts";
import type { Grant } from "../authority/grant.ts";
import type { Issuer } from "../authority/issuer.ts";
import { RECEIPT_HEADER } from "../authority/spend-receipt.ts";
import { type HttpClient, isServerDown } from "../http/client.ts";
import { type ErrorCode, messageOf, Refusal } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { AacDestination, Destination, ExternalDestination } from "../peers/destination.ts";
import {
  DeliveryFailure,
  deliver,
  deliveryFailure,
  type FailureKind,
  type PeerAnswer,
  statesRepeat,
  statesUndelivered,
  statusFailure,
} from "./delivery.ts";
import type { ExternalAgents } from "./external-agents.ts";
import { TokenError } from "./oauth-client.ts";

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

/** A proof that the peer has seen before may have reached it twice, and the first copy may have been served. */
export function provesNotServed(refusal: Refusal): boolean {
  return refusal.undelivered && failureBehind(refusal)?.code !== "ERR_DPOP_REPLAY";
}

function peerFault(error: unknown, lifetime: Lifetime): Refusal {
  if (error instanceof InvalidReply)
    return new Refusal("ERR_INVALID_AGENT_RESPONSE", `the peer's reply was refused: ${error.message}`);
  const failure = error instanceof DeliveryFailure ? error : deliveryFailure(error, lifetime);
  return failure.asRefusal(CODES[failure.kind]);
}

/** Calls a destination over A2A. Whatever goes wrong is a `Refusal` that says whether the message may have arrived. */
export class PeerClient {
  constructor(
    private readonly http: HttpClient,
    private readonly issuer: Issuer,
    private readonly external: ExternalAgents,
    private readonly rules: BodyRules,
  ) {}

  call(call: PeerCall): Promise<PeerAnswer> {
    const { destination, operation } = call;
    if (destination.kind === "aac") return this.#answer(call, this.#askSidecar(destination, call));
    return askOrConfirmCancel(operation, (asked) =>
      this.#answer(call, this.#askExternal(destination, { ...call, operation: asked })),
    );
  }

  async #answer({ destination, operation, lifetime }: PeerCall, asking: Promise<PeerAnswer>): Promise<PeerAnswer> {
    try {
      const inspect = destination.kind === "aac" ? () => {} : checkArtifactHashes;
      return await inspectAnswer(await asking, inspect, (error) => peerFault(error, lifetime));
    } catch (error) {
      // The agent's dialect cannot express the request, so it is answered as the agent's own server would refuse it.
      if (error instanceof RpcError)
        return { reply: errorReply(operation.request.id, error.object), undelivered: true };
      throw peerFault(error, lifetime);
    }
  }

  /** Between two sidecars the wire is always 1.0 JSON-RPC. */
  async #askSidecar({ url, connect }: AacDestination, call: PeerCall): Promise<PeerAnswer> {
    const { grant, operation, lifetime } = call;
    if (!grant) throw new DeliveryFailure("unsent", "there is no authority for this destination");
    const { headers: own, body } = encodeRequest(operation, { url, protocol: "1.0" });
    const headers = { ...call.headers, ...own, ...this.issuer.present(grant, url, body) };
    const response = await deliver(this.http, { url, connect, headers, body, isSidecar: true, lifetime });
    const answer = await readAnswer(response, { request: operation.request, protocol: "1.0" }, this.rules);
    const undelivered = answer.reply?.errorCode !== undefined && statesUndelivered(response);
    return {
      ...answer,
      receipt: response.headers.get(RECEIPT_HEADER) ?? undefined,
      undelivered,
      isRepeat: statesRepeat(response),
    };
  }

  async #askExternal(destination: ExternalDestination, call: PeerCall, mayRenew = true): Promise<Answer> {
    const { operation, lifetime } = call;
    const agent = await lifetime.race(this.external.find(destination)).catch((error: unknown) => {
      const problem = error instanceof TokenError ? "no OAuth token was issued" : "the Agent Card cannot be used";
      const cause = error instanceof Error ? error.cause : undefined;
      const isBusyOrDown = cause === 429 || cause === 503 || isServerDown(cause);
      throw new DeliveryFailure("unsent", `${problem}: ${messageOf(error)}`, { isBusyOrDown });
    });
    const { url, headers, body } = encodeRequest(operation, agent);
    const response = await deliver(this.http, {
      url,
      connect: destination.connect,
      headers: { ...call.headers, ...headers, ...agent.credentials },
      body,
      isSidecar: false,
      readsErrors: true,
      lifetime,
    }).catch((error: unknown) => {
      // A 401 means that nothing ran, so a token that was revoked early is replaced and the request is sent once more.
      const isDenied = error instanceof DeliveryFailure && error.status === 401;
      if (!isDenied || !this.external.forgetCredentials(destination, agent.credentials) || !mayRenew) throw error;
    });
    if (!response) return this.#askExternal(destination, call, false);
    const read = isSuccess(response, this.rules) ? readAnswer : readErrorAnswer;
    const answer = await read(response, { ...operation, protocol: agent.protocol }, this.rules);
    if (!answer) throw statusFailure(response.status);
    return answer;
  }
}
