import { type Answer, type BodyRules, inspectAnswer, readAnswer } from "../a2a/answer.ts";
import { type A2aOperation, protocolHeaders } from "../a2a/operation.ts";
import { InvalidReply } from "../a2a/reply.ts";
import type { A2aRequest } from "../a2a/request.ts";
import { signPairing } from "../client/pairing.ts";
import { type ConnectOptions, type HttpClient, networkErrorName, provesNothingSent } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal, UNDELIVERED_DETAIL } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import { meteredResponse } from "../limits/metered-bodies.ts";

/** How to call the paired agent. */
export interface AgentConnection {
  /** Absent only in `dev_mode`, where native calls then go unsigned. */
  secret: Uint8Array | undefined;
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

const STATUS_HINTS: Record<number, string> = {
  401: "; check that the agent has this sidecar's pairing secret",
  404: "; check the path of the handler's URL",
  413: "; raise the body limit of the agent's own server",
};

export function describeStatus(status: number): string {
  return `the agent answered HTTP ${status}${STATUS_HINTS[status] ?? ""}`;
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

/** One endpoint of the paired agent. */
export class Handler {
  readonly #path: string;

  constructor(
    private readonly url: string,
    private readonly connection: AgentConnection,
  ) {
    this.#path = new URL(url).pathname;
  }

  async post(body: Uint8Array, { headers: context, lifetime }: HandlerCall): Promise<Response> {
    const { secret, connect, http, clock } = this.connection;
    const headers = secret
      ? signPairing(secret, { path: this.#path, headers: context, body }, clock.now())
      : { ...context };
    headers["content-type"] = "application/json";
    try {
      return await http.request(this.url, connect, { headers, body }, lifetime);
    } catch (error) {
      throw agentFault(error, lifetime);
    }
  }

  async answer(operation: A2aOperation, rules: BodyRules, call: HandlerCall): Promise<Answer> {
    const headers = { ...call.headers, ...protocolHeaders(operation) };
    return this.read(
      await this.post(operation.bytes, { headers, lifetime: call.lifetime }),
      operation.request,
      rules,
      call,
    );
  }

  async read(
    given: Response,
    request: A2aRequest,
    rules: BodyRules,
    { lifetime, memory }: HandlerCall,
  ): Promise<Answer> {
    const response = memory ? await meteredResponse(given, memory, lifetime) : given;
    try {
      if (response.status !== 200) throw new InvalidReply(describeStatus(response.status));
      const answer = await readAnswer(response, request, rules);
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
