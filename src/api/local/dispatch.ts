import type { BodyRules } from "../../a2a/answer.ts";
import { isSend } from "../../a2a/request.ts";
import { a2aBodyPolicy, readPairedBody, slowBody } from "../../http/body.ts";
import { type Call, type Calls, jsonResponse } from "../../http/call.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { EgressReport, type EgressReportOptions } from "../../pipeline/egress-report.ts";
import type { Sender } from "../../pipeline/outbound.ts";
import { type Outcome, refusalOutcome } from "../../store/idempotency.ts";
import { ENVELOPE_SCHEMA, type Envelope, readEnvelope } from "./envelope.ts";

export const DISPATCH_PATH = "/v1/agent/a2a/dispatch";

/** What an acknowledgement adds to the peer's reply. */
export const ACKNOWLEDGEMENT_BYTES = 92;
const OPENING = Buffer.from('{"a2a_response":');

export interface DispatchOptions extends EgressReportOptions {
  sender: Sender;
  calls: Calls;
  secret: Uint8Array;
  rules: BodyRules;
  deadlineMs: number;
  clock: Clock;
}

function unpaired(): Refusal {
  const detail = `the pairing signature, or the X-AAC-Envelope-Schema: ${ENVELOPE_SCHEMA} header, is missing or wrong`;
  return new Refusal("ERR_INVALID_REQUEST", detail, { status: 401 });
}

/** An envelope's way to a peer. It goes on if the agent hangs up, so that a retry finds the outcome. */
export class Dispatch {
  constructor(private readonly options: DispatchOptions) {}

  async serve(call: Call): Promise<Response> {
    const { sender, outcomes, rules, deadlineMs } = this.options;
    const report = new EgressReport(call, this.options);
    call.lifetime.endAfter(deadlineMs, slowBody);

    const body = await readPairedBody(call, a2aBodyPolicy(rules), this.options, unpaired);
    if (call.request.headers.get("x-aac-envelope-schema") !== ENVELOPE_SCHEMA) throw unpaired();
    const envelope = readEnvelope(body, rules);
    report.sending = envelope;

    const permit = (): void => sender.permit(call, envelope.destination);
    if (!isSend(envelope.request) && envelope.request.method !== "CancelTask") {
      permit();
      return respond(await this.#attempt(call, envelope, report));
    }
    const { claim, retained } = await outcomes.begin({
      key: Buffer.from(envelope.dispatchId.replaceAll("-", ""), "hex"),
      fingerprint: Bun.CryptoHasher.hash("sha256", body),
      timeoutMs: sender.timeoutOf(envelope)[0],
      permit,
    });
    if (claim) return respond(await claim.retain(await this.#attempt(call, envelope, report)));
    report.repeated(retained);
    return respond(retained);
  }

  /** Never throws: whatever happens after the claim is an outcome. */
  async #attempt(call: Call, envelope: Envelope, report: EgressReport): Promise<Outcome> {
    const { sender, calls } = this.options;
    try {
      report.answer = await sender.send(call, envelope, report);
      const closing = Buffer.from(`,"dispatch_id":"${envelope.dispatchId}","status":"dispatched"}`);
      if (!report.answer.reply) throw new Refusal("ERR_INVALID_AGENT_RESPONSE", "the peer answered with a stream");
      return { status: 200, body: Buffer.concat([OPENING, report.answer.reply.bytes, closing]) };
    } catch (error) {
      const refusal = Refusal.from(calls.explain(call, error));
      report.failed(refusal);
      call.lifetime.end(refusal);
      return refusalOutcome(refusal, call.id);
    }
  }
}

function respond({ status, body }: Outcome): Response {
  return jsonResponse(body, status);
}
