import { type Answer, type BodyRules, inspectAnswer } from "../../a2a/answer.ts";
import { answerDuplicate, STREAM_BEGUN } from "../../a2a/duplicate.ts";
import { idempotencyKey, isSend, isStreaming } from "../../a2a/request.ts";
import type { Clock } from "../../lib/clock.ts";
import type { RateLimits } from "../../limits/rates.ts";
import type { Outcome } from "../../store/idempotency.ts";
import type { TaskRecord } from "../../store/ownership.ts";
import type { Agent, AgentCall } from "../backend.ts";

export const REMEMBERED = { forMs: 600_000, replyBytes: 256 * 1024, totalBytes: 16 * 1024 * 1024 };
/** What an entry costs beside its reply, so that small replies are bounded too. */
const ENTRY_BYTES = 256;

/** First replies, by the message that they answered. The oldest make room for new ones. */
export class RecentReplies {
  readonly #entries = new Map<string, Outcome & { forgetAt: number }>();
  #bytes = 0;

  constructor(private readonly clock: Clock) {}

  get(key: string): Outcome | undefined {
    this.#trim();
    return this.#entries.get(key);
  }

  add(key: string, { status, body }: Outcome): void {
    if (body.length > REMEMBERED.replyBytes || this.#entries.has(key)) return;
    // A copy, since the reply may be a view that keeps a larger buffer alive.
    this.#entries.set(key, { status, body: new Uint8Array(body), forgetAt: this.clock.elapsed() + REMEMBERED.forMs });
    this.#bytes += body.length + ENTRY_BYTES;
    this.#trim();
  }

  #trim(): void {
    for (const [key, { body, forgetAt }] of this.#entries) {
      if (this.#bytes <= REMEMBERED.totalBytes && this.clock.elapsed() < forgetAt) return;
      this.#entries.delete(key);
      this.#bytes -= body.length + ENTRY_BYTES;
    }
  }
}

/**
 * Answers a repeated message from its first reply, so that it uses no quota and gives the agent no work. A repeat that
 * is not remembered reaches the agent, and therefore counts as a new message.
 */
class RememberingAgent implements Agent {
  constructor(
    private readonly agent: Agent,
    private readonly recent: RecentReplies,
    private readonly rules: BodyRules,
  ) {}

  async answer(agentCall: AgentCall): Promise<Answer> {
    const { caller, request } = agentCall;
    if (!isSend(request)) return this.agent.answer(agentCall);
    const { message, configuration, metadata } = request.params;
    const key = idempotencyKey([caller.owner, configuration, metadata], message).toString("base64");
    const first = this.recent.get(key);
    if (first) {
      return answerDuplicate(first, request, this.rules, (read) => {
        const accept = isStreaming(read.request) ? "text/event-stream" : "application/json";
        return this.agent.answer({ ...agentCall, ...read, headers: { ...agentCall.headers, accept } });
      });
    }
    const answer = await this.agent.answer(agentCall);
    let isFirst = true;
    return inspectAnswer(answer, ({ bytes, errorCode }) => {
      if (isFirst && errorCode === undefined)
        this.recent.add(key, { status: answer.events ? STREAM_BEGUN : 200, body: bytes });
      isFirst = false;
    });
  }

  revoke(task: TaskRecord): Promise<boolean> {
    return this.agent.revoke(task);
  }
}

/** For an agent that answers A2A itself. Without a rate limit there is no quota to save, so every message reaches it. */
export function withFreeRepeats(
  agent: Agent,
  limits: RateLimits = {},
  { rules, clock }: { rules: BodyRules; clock: Clock },
): Agent {
  return Object.values(limits).some(Boolean) ? new RememberingAgent(agent, new RecentReplies(clock), rules) : agent;
}
