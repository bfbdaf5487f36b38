import * as z from "zod";
import type { BodyRules } from "../../a2a/answer.ts";
import { holdsCredential } from "../../a2a/credential-scan.ts";
import { parts } from "../../a2a/objects.ts";
import type { HostedTasks, WorkerReply } from "../../backends/hosted/tasks.ts";
import { a2aBodyPolicy, readPairedBody, slowBody } from "../../http/body.ts";
import { type Call, jsonResponse } from "../../http/call.ts";
import type { Clock } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { admitJson } from "../../lib/json/admit.ts";
import { JsonBudget, JsonFault } from "../../lib/json/counter.ts";
import { firstIssue } from "../../lib/json/text.ts";
import type { EventLog } from "../../store/events.ts";
import type { Directory } from "./directory.ts";

const DAY_SECONDS = 86_400;
const MAX_WAIT_SECONDS = 300;
/** How many containers stand around a worker's parts in the deepest reply that carries them. */
const PARTS_DEPTH = 6;
const WAITED = new Error("the wait is over");

const eventsSchema = z.strictObject({
  after: z.string().nullish(),
  wait_seconds: z.number().min(0).max(MAX_WAIT_SECONDS).default(0),
});

const replySchema = z.discriminatedUnion("intent", [
  z.strictObject({ intent: z.enum(["progress", "complete", "fail"]), parts }),
  z.strictObject({
    intent: z.literal("ask_caller"),
    parts,
    approval: z.boolean().default(false),
    deadline_seconds: z
      .number()
      .min(1)
      .max(30 * DAY_SECONDS)
      .default(DAY_SECONDS),
  }),
]);

export interface AgentRoutesOptions {
  directory: Directory;
  secret: Uint8Array;
  rules: BodyRules;
  deadlineMs: number;
  clock: Clock;
}

function asWorkerReply(reply: z.output<typeof replySchema>): WorkerReply {
  if (reply.intent === "ask_caller") return { ...reply, deadlineMs: reply.deadline_seconds * 1000 };
  return reply.intent === "complete"
    ? { intent: "complete", artifacts: [{ parts: reply.parts }] }
    : { intent: reply.intent, parts: reply.parts };
}

/** The paired agent's routes that send nothing themselves: the directory, events, and replies to hosted tasks. */
export class AgentRoutes {
  constructor(private readonly options: AgentRoutesOptions) {}

  async peers(call: Call): Promise<Response> {
    await this.#read(call, z.strictObject({}));
    return jsonResponse(JSON.stringify({ peers: await this.options.directory.entries() }));
  }

  async events(call: Call, log: EventLog): Promise<Response> {
    const { after, wait_seconds } = await this.#read(call, eventsSchema);
    call.isOpenEnded = true;
    call.endWithCaller();
    if (wait_seconds > 0) call.lifetime.endAfter(wait_seconds * 1000, () => WAITED);
    else call.lifetime.end(WAITED);
    return jsonResponse(await log.read(after ?? undefined, call.lifetime));
  }

  async reply(call: Call, taskId: string, tasks: HostedTasks): Promise<Response> {
    const reply = await this.#read(call, replySchema);
    if (holdsCredential(reply.parts))
      throw new Refusal("ERR_INVALID_REQUEST", "parts: hold something shaped like a credential");
    if (!new JsonBudget(this.options.rules.limits).take(JSON.stringify(reply.parts), PARTS_DEPTH)) {
      const limits = "a2a.max_request_body_bytes, max_json_nodes or max_json_nesting_depth";
      throw new Refusal("ERR_REQUEST_TOO_LARGE", `a task with these parts would pass ${limits}`);
    }
    const answer = await tasks.change(() => {
      const { task, waitingId } = tasks.replyNow(taskId, asWorkerReply(reply));
      return { task: { id: task.id, contextId: task.contextId, status: task.status }, waiting_id: waitingId };
    });
    return jsonResponse(JSON.stringify(answer));
  }

  async #read<T>(call: Call, schema: z.ZodType<T>): Promise<T> {
    const { rules, deadlineMs } = this.options;
    call.lifetime.endAfter(deadlineMs, slowBody);
    const body = await readPairedBody(call, a2aBodyPolicy(rules), this.options);
    try {
      const parsed = schema.safeParse(body.length === 0 ? {} : admitJson(body, rules.limits).value);
      if (!parsed.success) throw new Refusal("ERR_INVALID_REQUEST", firstIssue(parsed.error));
      return parsed.data;
    } catch (error) {
      throw error instanceof JsonFault ? new Refusal("ERR_INVALID_REQUEST", error.message) : error;
    }
  }
}
