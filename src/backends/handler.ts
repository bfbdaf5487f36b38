import { type Answer, type BodyRules, inspectAnswer } from "../a2a/answer.ts";
import { type EncodedRequest, encodeRequest } from "../a2a/dialects/client.ts";
import type { A2aOperation } from "../a2a/operation.ts";
import type { Protocol } from "../a2a/protocol.ts";
import { isSuccess, readAnswer, readErrorAnswer } from "../a2a/read-answer.ts";
import { InvalidReply } from "../a2a/reply.ts";
import { signPairing } from "../client/pairing.ts";
import { busyOf } from "../http/busy.ts";
import { type ConnectOptions, type HttpClient, networkErrorName, provesNothingSent } from "../http/client.ts";
import { acceptedSecrets, type PairingSecret } from "../http/pairing-secret.ts";
import type { Clock } from "../lib/clock.ts";
import { type ErrorCode, Refusal, UNDELIVERED_DETAIL } from "../lib/errors.ts";
import { isEventStream } from "../lib/json/admit.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import { chunkMeter, meteredResponse } from "../limits/metered-bodies.ts";

/** How to call the paired agent. */
export interface AgentConnection {
  /** Absent only in `dev_mode`, where native calls then go unsigned. */
  secret: PairingSecret | undefined;
  connect: ConnectOptions;
  http: HttpClient;
  clock: Clock;
}

export interface HandlerCall {
  /** The verified context. Nothing else reaches the agent. */
  headers: Record<string, string>;
  lifetime: Lifetime;
  /** Whose bytes `answer` counts the reply as, if anyone's. */
  memory?: MemoryReservation;
}

const NO_BODY = new Uint8Array();

const STATUS_HINTS: Record<number, string> = {
  401: "; check that the agent has this sidecar's pairing secret",
  404: "; check the path of the handler's URL",
  413: "; raise the body limit of the agent's own server",
};

export function describeStatus(status: number): string {
  return `the agent answered HTTP ${status}${STATUS_HINTS[status] ?? ""}`;
}

/** The refusal for an agent's 429 or 503. The vendor's contract has only `contractCode` for any status but 200. */
export function busyRefusal(response: Response, contractCode: ErrorCode | false): Refusal | undefined {
  const busy = busyOf(response);
  if (!busy) return undefined;
  const { status, retryAfterSeconds, isTurnedAway: undelivered } = busy;
  const cause = describeStatus(status);
  if (contractCode) return new Refusal(contractCode, cause, { cause, retryAfterSeconds });
  const detail = undelivered ? null : "it may have acted";
  return new Refusal("ERR_AGENT_BUSY", detail, { status, retryAfterSeconds, cause, undelivered, isTransient: true });
}

/** What to tell the caller about an error from calling the agent or reading its answer. The cause goes to our log. */
export function agentFault(error: unknown, lifetime: Lifetime): Error {
  if (lifetime.reason) return lifetime.reason;
  if (error instanceof Refusal) return error;
  if (error instanceof InvalidReply) return new Refusal("ERR_INVALID_AGENT_RESPONSE", null, { cause: error });
  const undelivered = provesNothingSent(error);
  const detail = undelivered ? UNDELIVERED_DETAIL : "the connection broke, so it may have acted";
  return new Refusal("ERR_AGENT_UNREACHABLE", detail, { cause: networkErrorName(error), undelivered });
}

/** The headers of a request to the agent, with `context` and the pairing signature that covers it. */
export function signedHeaders(
  secret: Uint8Array,
  { url, headers, body }: EncodedRequest,
  context: Record<string, string>,
  nowMs: number,
): Record<string, string> {
  const request = { method: body ? "POST" : "GET", path: new URL(url).pathname, body: body ?? NO_BODY };
  return signPairing(secret, { ...request, headers: { ...context, ...headers } }, nowMs);
}

/** One endpoint of the paired agent. */
export class Handler {
  /** The pairing secrets, of which there are two during a rotation. The one that the agent last accepted is first. */
  #secrets: Uint8Array[];

  constructor(
    private readonly url: string,
    private readonly connection: AgentConnection,
    /** The dialect of A2A that the agent speaks there. */
    private readonly protocol: Protocol = "1.0",
  ) {
    this.#secrets = connection.secret ? acceptedSecrets(connection.secret) : [];
  }

  post(body: Uint8Array, call: HandlerCall): Promise<Response> {
    return this.#request({ url: this.url, headers: { "content-type": "application/json" }, body }, call);
  }

  /** Sends an operation in the agent's dialect. Throws `RpcError` if that dialect cannot express it. */
  send(operation: A2aOperation, call: HandlerCall): Promise<Response> {
    return this.#request(encodeRequest(operation, { url: this.url, protocol: this.protocol }), call);
  }

  async #request(request: EncodedRequest, call: HandlerCall): Promise<Response> {
    const [first, other] = this.#secrets;
    const response = await this.#signedRequest(first, request, call);
    if (response.status !== 401 || !first || !other) return response;
    // The agent refused the signature, and so did not act. It has the other secret.
    await response.body?.cancel().catch(() => {});
    this.#secrets = [other, first];
    return this.#signedRequest(other, request, call);
  }

  async #signedRequest(secret: Uint8Array | undefined, request: EncodedRequest, call: HandlerCall): Promise<Response> {
    const { connect, http, clock } = this.connection;
    const { lifetime } = call;
    const { url, body } = request;
    const headers = secret
      ? signedHeaders(secret, request, call.headers, clock.now())
      : { ...call.headers, ...request.headers };
    try {
      return await http.request(url, connect, { headers, body }, lifetime);
    } catch (error) {
      throw agentFault(error, lifetime);
    }
  }

  async answer(operation: A2aOperation, rules: BodyRules, call: HandlerCall): Promise<Answer> {
    return this.read(await this.send(operation, call), operation, rules, call);
  }

  async read(
    given: Response,
    { request, wantsOutline }: A2aOperation,
    rules: BodyRules,
    { lifetime, memory }: HandlerCall,
  ): Promise<Answer> {
    // The reader of a stream counts its chunks itself, which saves every event a pass through a second stream.
    const meter = memory && isEventStream(given.headers) ? chunkMeter(given, memory, lifetime) : undefined;
    const response = memory && !meter && !wantsOutline ? await meteredResponse(given, memory, lifetime) : given;
    const asked = { request, wantsOutline, protocol: this.protocol, meter };
    try {
      const busy = busyRefusal(response, rules.capabilities.vendorContract && "ERR_INVALID_AGENT_RESPONSE");
      if (busy) throw busy;
      const answer = await (isSuccess(response, rules) ? readAnswer : readErrorAnswer)(response, asked, rules);
      if (!answer) throw new InvalidReply(describeStatus(response.status));
      return answer.events
        ? inspectAnswer(
            answer,
            () => {},
            (error) => agentFault(error, lifetime),
          )
        : answer;
    } catch (error) {
      await response.body?.cancel().catch(() => {});
      throw agentFault(error, lifetime);
    }
  }
}
