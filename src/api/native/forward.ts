import { NATIVE_LIMITS } from "../../a2a/native.ts";
import type { Audit, AuditFields } from "../../audit/audit.ts";
import type { Grant } from "../../authority/grant.ts";
import type { Issuer } from "../../authority/issuer.ts";
import type { ReceiptVerdict, ReceiptVerifier } from "../../authority/terminal-attestation.ts";
import type { Verifier } from "../../authority/verifier.ts";
import type { Authorizer } from "../../authz/authorizer.ts";
import type { Branch } from "../../backends/native/decision.ts";
import { DeliveryFailure, deliver, deliveryFailure, timedOut } from "../../egress/delivery.ts";
import type { HttpClient } from "../../http/client.ts";
import type { Clock } from "../../lib/clock.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { isObject, readJson } from "../../lib/json/admit.ts";
import { JsonFault } from "../../lib/json/counter.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import { type Actor, chainEvent } from "../../pipeline/audit-events.ts";
import type { Log } from "../../telemetry/log.ts";
import type { Metrics } from "../../telemetry/metrics.ts";

/** The pauses before the second and third attempt. */
const BACKOFF_MS = [250, 1000];
const MAX_PENDING = 4096;
const MAX_PENDING_BYTES = 64 * 1024 * 1024;

/** The forwards that have been acknowledged and have not ended. A shutdown waits for them. */
export class PendingForwards {
  count = 0;
  bytes = 0;
  /** Ends when a shutdown can wait no longer, so that what is cut short is still recorded. */
  readonly lifetime = new Lifetime();

  /** Checked before the agent is called, so that a decision is never taken that cannot be carried out. */
  assertRoom(): void {
    if (this.count >= MAX_PENDING || this.bytes >= MAX_PENDING_BYTES) {
      throw new Refusal("ERR_A2A_OVERLOADED", "too many forwards are under way", { retryAfterSeconds: 1 });
    }
  }

  async during(bytes: number, work: Promise<void>): Promise<void> {
    this.count++;
    this.bytes += bytes;
    await work;
    this.count--;
    this.bytes -= bytes;
  }
}

export interface ForwarderOptions {
  /** The newest authorizer, as a forward may wait between attempts. */
  authorizer(): Authorizer;
  issuer: Issuer;
  verifier: Verifier;
  receipts: ReceiptVerifier;
  pending: PendingForwards;
  http: HttpClient;
  defaultTimeoutMs: number;
  actor: Actor;
  audit: Audit;
  metrics: Metrics;
  log: Log;
  clock: Clock;
}

/** Whether another attempt is both safe and likely to fare better. */
function isRetryable({ undelivered, status }: DeliveryFailure): boolean {
  return undelivered && (status === undefined || status === 503 || status === 429);
}

/** Carries out the branches of a `forward` in the background. Each ends in one `dispatch` event. */
export class Forwarder {
  constructor(private readonly options: ForwarderOptions) {}

  start(parent: Grant, branches: readonly Branch[], passed: Record<string, string>): void {
    for (const branch of branches) {
      void this.options.pending.during(branch.payload.length, this.#forward(parent, branch, passed));
    }
  }

  /** Never rejects. */
  async #forward(parent: Grant, branch: Branch, passed: Record<string, string>): Promise<void> {
    const { issuer, verifier, actor, audit, metrics, log, clock } = this.options;
    // The acknowledgement and its audit event go first.
    await new Promise(setImmediate);
    const started = clock.elapsed();
    const { destination, taskRef } = branch;
    let grant: Grant | undefined;
    let verdict: ReceiptVerdict | undefined;
    let refusal: Refusal | undefined;
    try {
      this.#permit(parent, branch);
      if (parent.token.caveats.length > 1) await verifier.checkBeforeContinuing(parent);
      grant = issuer.delegate(parent, destination.terms, branch.predicates);
      verdict = await this.#deliver(grant, branch, passed);
    } catch (error) {
      refusal = Refusal.from(error);
      const cause = refusal.detail ?? (refusal.cause === undefined ? undefined : messageOf(refusal.cause));
      log.warn("a forward failed", {
        destination: destination.name,
        root_token_id: parent.rootTokenId,
        code: refusal.code,
        cause,
      });
    }
    const unsigned: AuditFields = {
      root_token_id: parent.rootTokenId,
      parent_token_id: parent.tokenId,
      caveat_audience: destination.terms.audience,
    };
    const fields = {
      ...(grant ? undefined : unsigned),
      destination: destination.name,
      task_ref: taskRef,
      terminal_attestation_verification: verdict,
      agent_decision_action: "forward",
      latency_ms: audit.latencySince(started),
    };
    metrics.observe("forward", refusal?.code ?? "ok", clock.elapsed() - started);
    await audit.record(chainEvent("dispatch", actor, grant, fields, refusal));
  }

  #permit(grant: Grant, { destination }: Branch): void {
    const authorizer = this.options.authorizer();
    authorizer.permit(destination);
    authorizer.permitContinuing(grant);
  }

  async #deliver(grant: Grant, branch: Branch, passed: Record<string, string>): Promise<ReceiptVerdict | undefined> {
    const { lifetime: all } = this.options.pending;
    for (let attempt = 0; ; attempt++) {
      const timeoutMs = branch.destination.timeoutMs ?? this.options.defaultTimeoutMs;
      const lifetime = new Lifetime().endAfter(timeoutMs, () => timedOut("the destination's timeout"));
      const forget = all.onEnd((reason) => lifetime.end(reason));
      try {
        return await this.#attempt(grant, branch, passed, lifetime);
      } catch (error) {
        if (error instanceof Refusal && error !== lifetime.reason) throw error;
        const failure = error instanceof DeliveryFailure ? error : deliveryFailure(error, lifetime);
        const pause = BACKOFF_MS[attempt];
        if (pause === undefined || all.reason || !isRetryable(failure)) {
          throw new Refusal(
            failure.kind === "rejected" ? "ERR_DOWNSTREAM_REJECTED" : "ERR_DOWNSTREAM_TIMEOUT",
            failure.message,
          );
        }
        await Bun.sleep(pause);
        this.#permit(grant, branch);
      } finally {
        forget();
        lifetime.release();
      }
    }
  }

  async #attempt(
    grant: Grant,
    branch: Branch,
    passed: Record<string, string>,
    lifetime: Lifetime,
  ): Promise<ReceiptVerdict | undefined> {
    const { destination, payload, taskRef } = branch;
    const { http, issuer, receipts, clock } = this.options;
    const { receiveUrl: url, connect, terms, tenantId } = destination;
    const headers = (): Record<string, string> => ({
      ...passed,
      ...issuer.present(grant, url),
      ...(taskRef !== undefined && { "x-aac-task-ref": taskRef }),
      "content-type": "application/json",
    });
    const permit = (): void => this.#permit(grant, branch);
    const response = await deliver(http, { url, connect, headers, permit, body: payload, isSidecar: true, lifetime });
    const { value } = await readJson(response, NATIVE_LIMITS).catch((error: unknown) => {
      if (!(error instanceof JsonFault)) throw error;
      lifetime.end(error);
      return { value: undefined };
    });
    if (!isObject(value)) return "envelope_unparseable";
    if (value.status !== "settled") return undefined;
    return receipts.verdict(
      value.terminal_attestation,
      { audience: terms.audience, rootTokenId: grant.rootTokenId, tenantId },
      clock.now(),
    );
  }
}
