import type { BodyRules } from "../../a2a/answer.ts";
import { isTerminal, type Message } from "../../a2a/objects.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import type { Reply } from "../../a2a/reply.ts";
import type { SendRequest } from "../../a2a/request.ts";
import { AGENT_UNREACHABLE } from "../../a2a/undelivered-task.ts";
import { spentInMetadata } from "../../authz/budgets.ts";
import { type Clock, sleep } from "../../lib/clock.ts";
import { messageOf, newRequestId, Refusal } from "../../lib/errors.ts";
import { turnForHeavyWork } from "../../lib/event-loop.ts";
import { JsonBudget } from "../../lib/json/counter.ts";
import { jsonBytes } from "../../lib/json/text.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import { waitOut } from "../../lib/wait-out.ts";
import type { MemoryReservation } from "../../limits/memory.ts";
import { MemoryQueue } from "../../limits/memory-queue.ts";
import type { Log } from "../../telemetry/log.ts";
import type { Handler } from "../handler.ts";
import type { Conclusion, TaskFailure } from "./task-change.ts";
import type { HostedTasks, Opening } from "./tasks.ts";

const HISTORY_KEY = "aac/history";
const RETRY_MS = 1000;
const UNWANTED = new Error("the task has ended");

export interface Run {
  taskId: string;
  opening: Opening;
  handler: Handler;
  request: SendRequest;
  /** The size of the caller's request. */
  bytes: number;
  /** The caller's `A2A-Extensions`. */
  extensions: A2aOperation["extensions"];
  /** Released when the run ends. */
  memory: MemoryReservation;
  /** Whose share of memory the history counts against. */
  account: string;
  headers: Record<string, string>;
  rules: BodyRules;
  timeoutMs: number;
}

/** Handler calls for hosted tasks. Each is made once, and goes on whether or not the caller stays. */
export class HandlerRuns {
  readonly active = new Map<string, Lifetime>();
  readonly #histories = new MemoryQueue();

  constructor(
    private readonly tasks: HostedTasks,
    private readonly log: Log,
    private readonly clock: Clock,
  ) {}

  start(run: Run): void {
    const { taskId, timeoutMs, memory, opening } = run;
    const lifetime = new Lifetime(this.clock).endAfter(
      timeoutMs,
      () => new Refusal("ERR_AGENT_TIMEOUT", "a2a.max_wait_seconds"),
    );
    this.active.set(taskId, lifetime);
    void this.#withHistory(run, lifetime)
      .catch((error: unknown) => (error === UNWANTED ? undefined : this.#failure(taskId, Refusal.from(error))))
      .then((conclusion) => this.#conclude(taskId, conclusion))
      .finally(() => {
        lifetime.release();
        memory.release();
        opening.release();
        this.active.delete(taskId);
      });
  }

  /** For a task that may have been stored although its caller was told otherwise, and whose handler was not called. */
  abandon({ taskId, memory, opening }: Run, cause: unknown): void {
    memory.release();
    void this.#conclude(
      taskId,
      this.#failure(taskId, new Refusal("ERR_AGENT_UNREACHABLE", null, { cause, undelivered: true })),
    ).finally(opening.release);
  }

  /** For replicas: fails the runs of one that has died, and stops the runs here whose tasks another has canceled. */
  async reconcile(): Promise<void> {
    await this.tasks.recover();
    if (this.active.size > 0) for (const id of await this.tasks.canceledOf([...this.active.keys()])) this.stop(id);
  }

  stop(taskId: string): void {
    this.active.get(taskId)?.end(UNWANTED);
  }

  /** A short message may have a long history, so its call waits for room, and the message is never refused for that. */
  async #withHistory(run: Run, lifetime: Lifetime): Promise<Conclusion> {
    const { opening, request, account, rules } = run;
    await turnForHeavyWork(run.bytes);
    if (opening.earlier.length === 0) return this.#call(run, [], lifetime);
    const room = await this.#histories.acquire(account, rules.limits.maxBytes, lifetime).catch(beforeTheCall);
    try {
      // The history gets what the message leaves of the body limits.
      const budget = new JsonBudget(rules.limits);
      budget.take(JSON.stringify([request.id, { ...request.params, message: opening.message }]), 0);
      const [history, bytes] = await this.tasks.history(opening.earlier, budget).catch(beforeTheCall);
      room.shrinkTo(bytes);
      await turnForHeavyWork(bytes);
      return await this.#call(run, history, lifetime);
    } finally {
      room.release();
    }
  }

  async #call(
    { taskId, opening, handler, request, extensions, memory, headers, rules }: Run,
    history: Message[],
    lifetime: Lifetime,
  ): Promise<Conclusion> {
    const { id, params } = request;
    const configuration = { acceptedOutputModes: params.configuration?.acceptedOutputModes };
    const metadata = { ...params.metadata, [HISTORY_KEY]: history };
    const send: SendRequest = {
      id,
      method: "SendMessage",
      params: { message: opening.message, configuration, metadata },
    };
    const operation: A2aOperation = {
      kind: "a2a",
      request: send,
      bytes: jsonBytes({ jsonrpc: "2.0", ...send }),
      extensions,
    };
    const call = { headers: { ...headers, "x-aac-task-id": taskId }, lifetime, memory };
    // The caller has its task already, so a handler that is busy is waited for here.
    return waitOut(lifetime, async () => {
      const response = await handler.send(operation, call);
      if (response.status === 202) return void (await response.body?.cancel().catch(() => {}));
      // The handler's reply may name a task of its own, so it is read as an answer to the caller's message.
      const { reply } = await handler.read(response, { ...operation, request: { ...send, params } }, rules, call);
      return reply && conclusionOf(reply);
    });
  }

  /** The conclusion exists only here until it is written, so a store that fails is tried until it works. */
  async #conclude(taskId: string, conclusion: Conclusion): Promise<void> {
    for (let isOurs = false; ; ) {
      try {
        return await this.tasks.conclude(taskId, conclusion);
      } catch (error) {
        const { code, detail, cause } = Refusal.from(error);
        if (code === "ERR_STATE_STORE_UNAVAILABLE" || isOurs) await sleep(this.clock, RETRY_MS);
        else {
          conclusion = this.#failure(
            taskId,
            new Refusal("ERR_INVALID_AGENT_RESPONSE", null, { cause: detail ?? cause }),
          );
          isOurs = true;
        }
      }
    }
  }

  /** Logs the cause, and gives what the task's owner may be told. */
  #failure(taskId: string, { code, detail, cause, undelivered }: Refusal): TaskFailure {
    const requestId = newRequestId();
    this.log.warn("a hosted task failed", {
      request_id: requestId,
      task_id: taskId,
      code,
      detail,
      cause: cause ? messageOf(cause) : undefined,
    });
    const failure = (type: string, text: string): TaskFailure => ({ type, text: `${text} Request id: ${requestId}` });
    const unknown = `The agent gave no usable answer (${code}), so the outcome is unknown. It was not run again.`;
    const unreachable = "The agent could not be reached, so nothing was done. The message can be sent again.";
    return {
      ...failure("outcome_unknown", unknown),
      ifUnannounced: undelivered ? { ...failure(AGENT_UNREACHABLE, unreachable), report: { spent: 0n } } : undefined,
    };
  }
}

function beforeTheCall(cause: unknown): never {
  throw cause === UNWANTED ? cause : new Refusal("ERR_A2A_OVERLOADED", null, { cause, undelivered: true });
}

function conclusionOf({ errorCode, result }: Reply): Conclusion {
  const { message, task } = result;
  const report = { spentInMetadata: spentInMetadata(result) };
  if (errorCode !== undefined) return { type: "agent_failed", text: `The agent answered with error ${errorCode}.` };
  // A reply may have empty lists of parts, which a task that the sidecar writes must not have.
  const said = (message ?? task?.status.message)?.parts;
  const parts = said?.length ? said : undefined;
  const artifacts = task?.artifacts?.filter((artifact) => artifact.parts.length > 0);
  const state = task?.status.state ?? "TASK_STATE_COMPLETED";
  if (state === "TASK_STATE_COMPLETED")
    return {
      report,
      intent: "complete",
      artifacts: artifacts?.length ? artifacts : parts ? [{ parts }] : [],
    };
  if (isTerminal(state))
    return { type: "agent_failed", text: "The agent did not complete the task.", parts, state, report };
  throw new Refusal("ERR_INVALID_AGENT_RESPONSE", null, {
    cause: "a hosted handler must answer with a message, a finished task or 202",
  });
}
