import { type Answer, type BodyRules, inspectAnswer, readAnswer } from "../a2a/answer.ts";
import { InvalidReply } from "../a2a/reply.ts";
import type { A2aRequest } from "../a2a/request.ts";
import { signPairing } from "../client/pairing.ts";
import { type ConnectOptions, type HttpClient, networkErrorName, provesNothingSent } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import { meteredResponse } from "../limits/metered-bodies.ts";

export interface HandlerOptions {
  url: string;
  /** Absent only in `dev_mode`, where native calls then go unsigned. */
  secret: Uint8Array | undefined;
  connect: ConnectOptions;
  http: HttpClient;
  clock: Clock;
}

export interface HandlerCall {
  bytes: Uint8Array;
  /** The verified context. Nothing else reaches the agent. */
  headers: Record<string, string>;
  lifetime: Lifetime;
  /** Whose bytes `answer` counts the reply as, if anyone's. */
  hold?: MemoryReservation;
}

const STATUS_HINTS: Record<number, string> = {
  401: "; check that the agent has this sidecar's pairing secret",
  404: "; check the path of the handler's URL",
  413: "; raise the body limit of the agent's own server",
};

export const NOT_CALLED = "nothing was delivered to it";

export function describeStatus(status: number): string {
  return `the agent answered HTTP ${status}${STATUS_HINTS[status] ?? ""}`;
}

/** What to tell the caller about an error from calling the agent or reading its answer. The cause goes to our log. */
export function agentFault(error: unknown, lifetime: Lifetime): Error {
  if (lifetime.reason) return lifetime.reason;
  if (error instanceof Refusal) return error;
  if (error instanceof InvalidReply) return new Refusal("ERR_INVALID_AGENT_RESPONSE", null, { cause: error });
  const detail = provesNothingSent(error) ? NOT_CALLED : "the connection broke, so it may have acted";
  return new Refusal("ERR_AGENT_UNREACHABLE", detail, { cause: networkErrorName(error) });
}

/** One endpoint of the paired agent. */
export class Handler {
  readonly #path: string;

  constructor(private readonly options: HandlerOptions) {
    this.#path = new URL(options.url).pathname;
  }

  async post({ bytes: body, headers: context, lifetime }: HandlerCall): Promise<Response> {
    const { url, secret, connect, http, clock } = this.options;
    const headers = secret
      ? signPairing(secret, { path: this.#path, headers: context, body }, clock.now())
      : { ...context };
    headers["content-type"] = "application/json";
    try {
      return await http.request(url, connect, { headers, body }, lifetime);
    } catch (error) {
      throw agentFault(error, lifetime);
    }
  }

  async answer(call: HandlerCall, request: A2aRequest, rules: BodyRules): Promise<Answer> {
    const { hold, lifetime } = call;
    const response = await this.post(call);
    return this.read(hold ? await meteredResponse(response, hold, lifetime) : response, request, rules, lifetime);
  }

  async read(response: Response, request: A2aRequest, rules: BodyRules, lifetime: Lifetime): Promise<Answer> {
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
