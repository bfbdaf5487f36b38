import { randomUUID } from "node:crypto";
import type { Answer, BodyRules } from "../../a2a/answer.ts";
import { answerDuplicate, STREAM_BEGUN } from "../../a2a/duplicate.ts";
import type { Reply } from "../../a2a/reply.ts";
import { idempotencyKey, isSend, type SendRequest } from "../../a2a/request.ts";
import { agentAsHuman, humanSchema } from "../../authority/human.ts";
import { NO_LIMITS } from "../../authority/limits.ts";
import { taskBusy } from "../../authz/ownership.ts";
import { equalSecrets } from "../../client/pairing.ts";
import { failureBehind } from "../../egress/peer-client.ts";
import { readA2aBody, slowBody } from "../../http/body.ts";
import { type Call, type Calls, jsonResponse } from "../../http/call.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { type Destination, findDestination } from "../../peers/destination.ts";
import { EgressReport, type EgressReportOptions } from "../../pipeline/egress-report.ts";
import type { Sender, Sending } from "../../pipeline/outbound.ts";
import { type Claim, refusalOutcome } from "../../store/idempotency.ts";
import { TOKEN_ID } from "./envelope.ts";

export interface MirrorOptions extends EgressReportOptions {
  sender: Sender;
  destinations: ReadonlyMap<string, Destination>;
  calls: Calls;
  localToken: string;
  rules: BodyRules;
  deadlineMs: number;
  clock: Clock;
}

/** Lets a stock A2A client call a destination as if it were local. */
export class Mirror {
  constructor(private readonly options: MirrorOptions) {}

  async serve(call: Call, destination: string): Promise<Answer | Response> {
    const { sender, destinations, localToken, rules, deadlineMs } = this.options;
    const report = new EgressReport(call, this.options);
    call.lifetime.endAfter(deadlineMs, slowBody);

    const token = /^Bearer +(\S+)$/i.exec(call.request.headers.get("authorization") ?? "")?.[1];
    if (!equalSecrets(token ?? "", localToken)) {
      throw new Refusal("ERR_PAIRING_AUTH_FAILED", "send `Authorization: Bearer` with the local token");
    }
    findDestination(destinations, destination);
    sender.permit(call, destination);
    const authority = await this.#authority(call.request.headers);
    const { request, bytes, extensions } = await readA2aBody(call, rules);
    const sending = { destination, ...authority, predicates: NO_LIMITS.predicates, request, bytes, extensions };
    report.sending = sending;

    const answer = await (isSend(request)
      ? this.#sendOnce(call, sending, request, report)
      : this.#read(call, sending, report));
    if (!(answer instanceof Response)) report.answer = answer;
    return answer;
  }

  async #authority(headers: Headers): Promise<Pick<Sending, "authority" | "taskRef">> {
    const { sender, actor, clock } = this.options;
    const [presenterTokenId, taskRef] = [headers.get("x-aac-presenter-token-id"), headers.get("x-aac-task-ref")];
    if (presenterTokenId !== null || taskRef !== null) {
      if (presenterTokenId === null || taskRef === null || !TOKEN_ID.test(presenterTokenId)) {
        const detail = "give X-AAC-Presenter-Token-Id and X-AAC-Task-Ref together, as the handler received them";
        throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", detail);
      }
      await sender.continued(presenterTokenId, taskRef);
      return { authority: { presenterTokenId }, taskRef };
    }
    const [iss, sub] = [headers.get("x-aac-human-iss"), headers.get("x-aac-human-sub")];
    const human =
      iss === null && sub === null
        ? agentAsHuman(actor.actor_spiffe_id)
        : humanSchema.safeParse({ iss, sub, auth_time_unix_seconds: unixSeconds(clock) }).data;
    if (!human) throw new Refusal("ERR_INVALID_REQUEST", "give X-AAC-Human-Iss and X-AAC-Human-Sub together");
    return { authority: { human }, taskRef: `a2a-${randomUUID()}` };
  }

  #read(call: Call, sending: Sending, report: EgressReport): Promise<Answer> {
    call.endWithCaller();
    return this.options.sender.send(call, sending, report);
  }

  /** A repeat waits for the first attempt, which goes on even if its own client has left. */
  async #sendOnce(
    call: Call,
    sending: Sending,
    request: SendRequest,
    report: EgressReport,
  ): Promise<Answer | Response> {
    const { sender, outcomes, rules } = this.options;
    const { authority } = sending;
    const scope =
      authority.presenterTokenId === undefined
        ? [authority.human.iss, authority.human.sub]
        : authority.presenterTokenId;
    const key = idempotencyKey([sending.destination, scope], request.params.message);
    const [timeoutMs] = sender.timeoutOf(sending);
    for (let first = outcomes.running(key); first; first = outcomes.running(key)) {
      call.lifetime.endAfter(timeoutMs, () => new Refusal("ERR_EGRESS_DISPATCH_IN_PROGRESS"));
      await call.lifetime.race(first);
    }
    const { claim, retained } = await outcomes.begin({ key, fingerprint: key, timeoutMs, permit: () => {} });
    if (claim) return this.#deliver(call, sending, claim, report);

    report.repeated(retained);
    if (retained.status >= 400) return jsonResponse(retained.body, retained.status);
    return answerDuplicate(retained, request, rules, (again) => this.#read(call, { ...sending, ...again }, report));
  }

  async #deliver(call: Call, sending: Sending, claim: Claim, report: EgressReport): Promise<Answer> {
    const { sender, calls } = this.options;
    let answer: Answer;
    let first: Reply;
    try {
      answer = await sender.send(call, sending, report);
      [first, answer] = await peek(answer);
    } catch (error) {
      const refusal = Refusal.from(calls.explain(call, error));
      if (!call.acted || failureBehind(refusal)?.undelivered) await claim.release();
      else await claim.retain(refusalOutcome(refusal, call.id));
      throw new Refusal(refusal.code, refusal.detail, { status: refusal.status });
    }
    if (isBusy(first, sending.request.id)) await claim.release();
    else await claim.retain({ status: answer.events ? STREAM_BEGUN : 200, body: first.bytes });
    if (answer.events) call.endWithCaller();
    return answer;
  }
}

/** A sidecar that says its task is busy has not called its agent, and expects the same message again. */
function isBusy({ errorCode, bytes }: Reply, id: string | number): boolean {
  return errorCode !== undefined && Buffer.from(taskBusy().body(id)).equals(bytes);
}

/** The first reply of an answer, and an answer that still has it. */
async function peek(answer: Answer): Promise<[Reply, Answer]> {
  if (answer.reply) return [answer.reply, answer];
  const { events } = answer;
  const rest = (async function* () {
    yield* events;
  })();
  const { value: first } = await rest.next();
  if (!first) throw new Refusal("ERR_INVALID_AGENT_RESPONSE", "the peer's stream ended without an event");
  async function* all(head: Reply): AsyncGenerator<Reply> {
    yield head;
    yield* rest;
  }
  return [first, { extensions: answer.extensions, events: all(first) }];
}
