import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { SidecarError } from "../../client/loopback.ts";
import type { Sidecar } from "../../client/sidecar.ts";
import type { DirectoryEntry, Part, SendResult, Task } from "../../client/types.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { Allowance } from "./allowance.ts";

const FIRST_POLL_MS = 50;
const LONGEST_POLL_MS = 2000;

/** Our sidecar gives these codes only when it has sent nothing. After any other, the peer may have acted unless the error says otherwise. */
const NOT_SENT =
  /^ERR_(INVALID_REQUEST|BUDGET_EXCEEDED|DESTINATION_NOT_FOUND|CLASS_OF_ACTION_NOT_FOUND|CONFIG_ERROR|A2A_DISPATCH_FAILED)$/;

export interface Outgoing {
  parts: Part[];
  taskId?: string;
  contextId?: string;
  amount: bigint;
}

/** How long a tool waits for a task that is still being worked on, and the signal that its client has given up. */
export interface Wait {
  ms: number;
  signal: AbortSignal;
}

export function isWorking({ status }: Task): boolean {
  return status.state === "TASK_STATE_SUBMITTED" || status.state === "TASK_STATE_WORKING";
}

/** Calls other agents for a model, through the running sidecar and within one allowance. */
export class Conversations {
  constructor(
    private readonly sidecar: Sidecar,
    readonly allowance: Allowance,
    private readonly classOfAction: string | undefined,
  ) {}

  agents(): Promise<DirectoryEntry[]> {
    return this.sidecar.peers();
  }

  async send(name: string, { parts, taskId, contextId, amount }: Outgoing, wait: Wait): Promise<SendResult> {
    const agent = await this.#find(name);
    if (agent.kind !== "aac" && amount > 0n)
      throw new OperatorError(`Nothing was sent: ${name} has no sidecar to enforce an amount. Leave amount_max out.`);
    const message = { messageId: randomUUID(), role: "ROLE_USER", parts, taskId, contextId };
    // A new task is asked for at once, so that the model has its id even if the work outlasts the wait.
    const configuration = agent.open_tasks && !taskId ? { returnImmediately: true } : undefined;
    const deadline = performance.now() + wait.ms;
    const answer = this.#call(agent, "SendMessage", { message, configuration }, amount, !taskId);
    const overdue = taskId ? [sleep(Math.max(wait.ms, LONGEST_POLL_MS), undefined, { ref: false })] : [];
    const heard = (await Promise.race([answer, ...overdue])) ?? (await this.#read(agent, taskId as string));
    return this.#follow(agent, heard, deadline, wait.signal);
  }

  async get(name: string, id: string, wait: Wait): Promise<SendResult> {
    const agent = await this.#find(name);
    return this.#follow(agent, await this.#read(agent, id), performance.now() + wait.ms, wait.signal);
  }

  async cancel(name: string, id: string): Promise<SendResult> {
    return this.#call(await this.#find(name), "CancelTask", { id }, 0n);
  }

  async #find(name: string): Promise<DirectoryEntry> {
    const agent = await this.sidecar.peer(name);
    if (!agent) throw new OperatorError("No agent of that name may be called. Use a name from list_agents.");
    return agent;
  }

  #read(agent: DirectoryEntry, id: string): Promise<SendResult> {
    return this.#call(agent, "GetTask", { id, historyLength: 0 }, 0n);
  }

  /** A read that fails ends the wait with the task as it last stood, so that the model still learns its id. */
  async #follow(agent: DirectoryEntry, first: SendResult, deadline: number, signal: AbortSignal): Promise<SendResult> {
    let heard = first;
    for (let ms = FIRST_POLL_MS; heard.task && isWorking(heard.task); ms = Math.min(2 * ms, LONGEST_POLL_MS)) {
      if (signal.aborted || performance.now() + ms > deadline) break;
      await sleep(ms);
      const next = await this.#read(agent, heard.task.id).catch(() => undefined);
      if (!next) break;
      heard = next;
    }
    return heard;
  }

  /** Every call to a sidecar names an amount, as it would otherwise carry the whole limit of its class. */
  async #call(
    agent: DirectoryEntry,
    method: string,
    params: unknown,
    amount: bigint,
    isNewWork = false,
  ): Promise<SendResult> {
    const { sidecar, allowance, classOfAction } = this;
    const predicates = agent.kind === "aac" ? { amount_max: String(amount) } : undefined;
    allowance.reserve(amount);
    const { result, error, spent } = await sidecar
      .dispatch<SendResult | Task>(agent.name, { method, params }, { classOfAction, predicates })
      .catch((failure: unknown) => {
        if (failure instanceof SidecarError && (failure.undelivered || NOT_SENT.test(failure.code)))
          allowance.refund(amount);
        throw failure;
      });
    const heard = (method === "SendMessage" ? result : result && { task: result }) as SendResult | undefined;
    const taskId = heard?.task?.id;
    const cost = spent === undefined ? undefined : BigInt(spent);
    allowance.settle(taskId && `${agent.name} ${taskId}`, amount, cost, isNewWork);
    if (!heard) throw new OperatorError(`The agent answered with A2A error ${error?.code}: ${error?.message}`);
    return { ...heard, spent };
  }
}
