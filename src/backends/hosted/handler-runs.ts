import type { BodyRules } from "../../a2a/answer.ts";
import { isOpen, isTerminal, type Message } from "../../a2a/objects.ts";
import type { Reply, Result } from "../../a2a/reply.ts";
import type { SendRequest } from "../../a2a/request.ts";
import { messageOf, newRequestId, Refusal } from "../../lib/errors.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import type { MemoryReservation } from "../../limits/memory.ts";
import { meteredResponse } from "../../limits/metered-bodies.ts";
import type { HostedTask } from "../../store/hosted-tasks.ts";
import type { Log } from "../../telemetry/log.ts";
import { type Handler, NOT_CALLED } from "../handler.ts";
import type { HostedTasks } from "./tasks.ts";

const HISTORY_KEY = "aac/history";
const RETRY_MS = 1000;
const UNWANTED = new Error("the task has ended");

export interface Run {
  handler: Handler;
  request: SendRequest;
  /** The request's message with the task's ids, and the earlier turns of its context. */
  message: Message;
  history: Message[];
  /** Released when the run ends. */
  hold: MemoryReservation;
  headers: Record<string, string>;
  rules: BodyRules;
  timeoutMs: number;
}

/** Handler calls for hosted tasks. Each is made once, and goes on whether or not the caller stays. */
export class HandlerRuns {
  readonly active = new Map<string, Lifetime>();

  constructor(
    private readonly tasks: HostedTasks,
    private readonly log: Log,
  ) {}

  start(taskId: string, run: Run): void {
    const lifetime = new Lifetime().endAfter(
      run.timeoutMs,
      () => new Refusal("ERR_AGENT_TIMEOUT", "a2a.max_wait_seconds"),
    );
    this.active.set(taskId, lifetime);
    void this.#call(taskId, run, lifetime)
      .catch((error: unknown) => (error === UNWANTED ? undefined : Refusal.from(error)))
      .then((outcome) => this.#conclude(taskId, outcome))
      .finally(() => {
        lifetime.release();
        run.hold.release();
        this.active.delete(taskId);
      });
  }

  /** For a task that may have been stored although its caller was told otherwise, and whose handler was not called. */
  abandon(taskId: string, cause: unknown): void {
    void this.#conclude(taskId, new Refusal("ERR_AGENT_UNREACHABLE", NOT_CALLED, { cause }));
  }

  stop(taskId: string): void {
    this.active.get(taskId)?.end(UNWANTED);
  }

  /** Undefined if the agent answered 202, and so will use the reply route. */
  async #call(taskId: string, run: Run, lifetime: Lifetime): Promise<Reply | undefined> {
    const { handler, message, history, hold, rules } = run;
    const { id, params } = run.request;
    const configuration = { acceptedOutputModes: params.configuration?.acceptedOutputModes };
    const metadata = { ...params.metadata, [HISTORY_KEY]: history };
    const bytes = Buffer.from(
      JSON.stringify({ jsonrpc: "2.0", id, method: "SendMessage", params: { message, configuration, metadata } }),
    );
    const response = await handler.post({ bytes, headers: { ...run.headers, "x-aac-task-id": taskId }, lifetime });
    if (response.status === 202) return void (await response.body?.cancel().catch(() => {}));
    const held = await meteredResponse(response, hold, lifetime);
    return (await handler.read(held, { id, method: "SendMessage", params }, rules, lifetime)).reply;
  }

  /** The outcome exists only here until it is written, so a store that fails is tried until it works. */
  async #conclude(taskId: string, outcome: Reply | Refusal | undefined): Promise<void> {
    for (;;) {
      try {
        return await this.tasks.change(() => {
          const task = this.tasks.rows.get(taskId);
          if (task && isOpen(task.status.state)) this.#applyNow(task, outcome);
        });
      } catch (error) {
        const refusal = Refusal.from(error);
        if (refusal.code === "ERR_STATE_STORE_UNAVAILABLE" || outcome instanceof Refusal) await Bun.sleep(RETRY_MS);
        else outcome = new Refusal("ERR_INVALID_AGENT_RESPONSE", null, { cause: refusal.detail ?? refusal.cause });
      }
    }
  }

  #applyNow(task: HostedTask, outcome: Reply | Refusal | undefined): void {
    if (!outcome) this.tasks.rows.put({ ...task, inHandler: false });
    else if (outcome instanceof Refusal) this.#failNow(task, outcome);
    else if (outcome.errorCode === undefined) this.#endNow(task, outcome.result);
    else this.tasks.failNow(task, "agent_failed", `The agent answered with error ${outcome.errorCode}.`);
  }

  #endNow(task: HostedTask, { message, task: reported }: Result): void {
    const said = (message ?? reported?.status.message)?.parts;
    const state = reported?.status.state ?? "TASK_STATE_COMPLETED";
    if (state === "TASK_STATE_COMPLETED") {
      const artifacts = reported?.artifacts?.length ? reported.artifacts : said ? [{ parts: said }] : [];
      this.tasks.replyNow(task.id, { intent: "complete", artifacts });
    } else if (isTerminal(state)) {
      this.tasks.failNow(task, "agent_failed", "The agent did not complete the task.", said, state);
    } else {
      const cause = "a hosted handler must answer with a message, a finished task or 202";
      this.#failNow(task, new Refusal("ERR_INVALID_AGENT_RESPONSE", null, { cause }));
    }
  }

  #failNow(task: HostedTask, { code, detail, cause }: Refusal): void {
    const requestId = newRequestId();
    this.log.warn("a hosted task failed", {
      request_id: requestId,
      task_id: task.id,
      code,
      detail,
      cause: cause ? messageOf(cause) : undefined,
    });
    const [type, text] =
      detail === NOT_CALLED
        ? ["agent_unreachable", "The agent could not be reached, so nothing was done."]
        : [
            "outcome_unknown",
            `The agent gave no usable answer (${code}), so the outcome is unknown. It was not run again.`,
          ];
    this.tasks.failNow(task, type, `${text} Request id: ${requestId}`);
  }
}
