import { NATIVE_LIMITS } from "../a2a/native.ts";
import type { NativeOperation } from "../a2a/operation.ts";
import type { Grant } from "../authority/grant.ts";
import type { Issuer } from "../authority/issuer.ts";
import { RECEIPT_HEADER } from "../authority/spend-receipt.ts";
import type { ReceiptVerdict, ReceiptVerifier } from "../authority/terminal-attestation.ts";
import type { HttpClient } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { isObject, readJson } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { AacDestination } from "../peers/destination.ts";
import { DeliveryFailure, deliver, deliveryFailure, type PeerAnswer, timedOut } from "./delivery.ts";

/** With these a sidecar refuses a live chain, before its agent sees anything, while its clock or ours is wrong. */
const CLOCK_REFUSALS = ["ERR_DPOP_TIME", "ERR_TOKEN_EXPIRED"];

export interface NativeCall {
  destination: AacDestination;
  grant: Grant;
  operation: NativeOperation;
  /** The trace context. */
  headers: Record<string, string>;
  lifetime: Lifetime;
}

/** The peer's acknowledgement, with our verdict on its terminal attestation if it says that it settled. */
export type NativeAnswer = PeerAnswer & { verdict?: ReceiptVerdict };

/** Makes native deliveries to peers. */
export class NativeClient {
  constructor(
    private readonly http: HttpClient,
    private readonly issuer: Issuer,
    private readonly attestations: ReceiptVerifier,
    private readonly defaultTimeoutMs: number,
    private readonly clock: Clock,
  ) {}

  /**
   * Makes one attempt. Its refusal `isTransient` if nothing reached the peer, if the peer was too busy to take it,
   * or if the two clocks disagree.
   */
  async call(call: NativeCall): Promise<NativeAnswer> {
    const timeoutMs = call.destination.timeoutMs ?? this.defaultTimeoutMs;
    const lifetime = new Lifetime(this.clock).endAfter(timeoutMs, () => timedOut("the destination's timeout"));
    const forget = call.lifetime.onEnd((reason) => lifetime.end(reason));
    try {
      return await this.#attempt(call, lifetime);
    } catch (error) {
      const failure = error instanceof DeliveryFailure ? error : deliveryFailure(error, lifetime);
      const code = failure.kind === "rejected" ? "ERR_DOWNSTREAM_REJECTED" : "ERR_DOWNSTREAM_TIMEOUT";
      const isAboutClocks = failure.undelivered && CLOCK_REFUSALS.includes(failure.code ?? "");
      throw failure.asRefusal(code, failure.isBusyOrDown || failure.kind === "unsent" || isAboutClocks);
    } finally {
      forget();
      lifetime.release();
    }
  }

  async #attempt(
    { destination, grant, operation, headers: trace }: NativeCall,
    lifetime: Lifetime,
  ): Promise<NativeAnswer> {
    const { receiveUrl: url, connect, terms, tenantId } = destination;
    const headers = {
      ...trace,
      ...this.issuer.present(grant, url, operation.bytes),
      ...(operation.taskRef !== undefined && { "x-aac-task-ref": operation.taskRef }),
      "content-type": "application/json",
    };
    const response = await deliver(this.http, {
      url,
      connect,
      headers,
      body: operation.bytes,
      isSidecar: true,
      lifetime,
    });
    const { bytes, value } = await readJson(response, NATIVE_LIMITS).catch((error: unknown) => {
      if (!(error instanceof JsonFault)) throw error;
      lifetime.end(error);
      return { bytes: new Uint8Array(), value: undefined };
    });
    const reply = { bytes, result: {} };
    if (!isObject(value)) return { reply, verdict: "envelope_unparseable" };
    const receipt = response.headers.get(RECEIPT_HEADER) ?? undefined;
    if (value.status !== "settled") return { reply, receipt };
    const expected = { audience: terms.audience, rootTokenId: grant.rootTokenId, tenantId };
    return {
      reply,
      receipt,
      verdict: await this.attestations.verdict(value.terminal_attestation, expected, this.clock.now()),
    };
  }
}
