import * as z from "zod";
import type { BodyRules } from "../../a2a/answer.ts";
import { findCredential } from "../../a2a/credential-scan.ts";
import { parts, requiredId } from "../../a2a/objects.ts";
import { AMOUNT_RULE, parseAmount } from "../../authority/amounts.ts";
import { DECIDER_RULE, isDecider, MAX_DECIDERS } from "../../authz/deciders.ts";
import type { WorkerReply } from "../../backends/hosted/task-change.ts";
import type { HostedTasks } from "../../backends/hosted/tasks.ts";
import { readPairedBody, slowBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { jsonResponse } from "../../http/responses.ts";
import { Refusal } from "../../lib/errors.ts";
import { admitJson } from "../../lib/json/admit.ts";
import { JsonBudget, JsonFault } from "../../lib/json/counter.ts";
import { firstIssue } from "../../lib/json/text.ts";
import { reserveMemory } from "../../limits/memory.ts";
import { readWhenRoom } from "../../limits/metered-bodies.ts";
import { liveGrantOf } from "../../pipeline/authority.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import type { InboundAnswer } from "../../pipeline/inbound.ts";
import type { EventLog } from "../../store/events.ts";
import { a2aBodyPolicy } from "../jsonrpc/decode.ts";
import { newRouter, type Router } from "../router.ts";
import type { A2aApi, Api } from "../routes.ts";
import { DISPATCH_PATH, dispatch } from "./dispatch.ts";
import { TOKEN_ID } from "./envelope.ts";

const DAY_SECONDS = 86_400;
const MAX_WAIT_SECONDS = 300;
/** How many containers stand around a worker's parts in the deepest reply that carries them. */
const PARTS_DEPTH = 6;
const WAITED = new Error("the wait is over");

const eventsSchema = z.strictObject({
  after: z.string().nullish(),
  wait_seconds: z.number().min(0).max(MAX_WAIT_SECONDS).default(0),
});

const amount = z
  .unknown()
  .transform(parseAmount)
  .pipe(z.bigint(`must be ${AMOUNT_RULE}`));

const spendSchema = z.strictObject({
  presenter_token_id: z.string().regex(TOKEN_ID, "must be 64 hex digits"),
  id: requiredId,
  amount,
});

const replySchema = z.discriminatedUnion("intent", [
  z.strictObject({ intent: z.literal("progress"), parts }),
  z.strictObject({ intent: z.enum(["complete", "fail"]), parts, spent: amount.optional() }),
  z.strictObject({
    intent: z.literal("ask_caller"),
    parts,
    approval: z.boolean().default(false),
    deciders: z
      .array(z.string().refine(isDecider, `must be ${DECIDER_RULE}`))
      .min(1)
      .max(MAX_DECIDERS)
      .optional(),
    deadline_seconds: z
      .number()
      .min(1)
      .max(30 * DAY_SECONDS)
      .default(DAY_SECONDS),
  }),
]);

function asWorkerReply(reply: z.output<typeof replySchema>): WorkerReply {
  if (reply.intent === "ask_caller") return { ...reply, deadlineMs: reply.deadline_seconds * 1000 };
  if (reply.intent === "progress") return reply;
  const report = { spent: reply.spent };
  return reply.intent === "complete"
    ? { intent: "complete", artifacts: [{ parts: reply.parts }], report }
    : { intent: "fail", parts: reply.parts, report };
}

/** The local agent's account in the memory limit. The leading space prevents a collision with a caller's. */
const OWN_AGENT = " agent";

/** The routes under /v1/agent, which only the paired agent can sign for. */
export function agentRoutes({ agent, calls }: Api, { secret, directory, events, hostedTasks }: A2aApi): Router {
  const { rules, clock } = agent;
  const router = newRouter();
  const read = async <T>(call: HttpCall, schema: z.ZodType<T>): Promise<T> => {
    call.lifetime.endAfter(agent.timeouts.deadlineMs, slowBody);
    const body = await readWhenRoom(call, agent, () => readPairedBody(call, a2aBodyPolicy(rules), { secret, clock }));
    try {
      const parsed = schema.safeParse(body.length === 0 ? {} : admitJson(body, rules.limits).value);
      if (!parsed.success) throw new Refusal("ERR_INVALID_REQUEST", firstIssue(parsed.error));
      return parsed.data;
    } catch (error) {
      throw error instanceof JsonFault ? new Refusal("ERR_INVALID_REQUEST", error.message) : error;
    }
  };
  const post = <T>(
    path: string,
    schema: z.ZodType<T>,
    answer: (body: T, call: HttpCall, id: string) => Promise<Response | InboundAnswer>,
  ): unknown =>
    router.post(
      path,
      calls.handler("control", async (call, c) => answer(await read(call, schema), call, c.req.param("id") ?? "")),
    );

  if (agent.sending) {
    router.post(
      DISPATCH_PATH,
      calls.handler("dispatch", (call) => dispatch(agent, secret, call)),
    );
    post("/v1/agent/peers", z.strictObject({ name: z.string().optional() }), async ({ name }) =>
      jsonResponse(JSON.stringify({ peers: await directory.entries(name) })),
    );
  }
  if (rules.capabilities.budgets) post("/v1/agent/spend", spendSchema, (payment) => spend(agent, payment));
  if (events) post("/v1/agent/events", eventsSchema, (query, call) => readEvents(agent, events, query, call));
  if (hostedTasks)
    post("/v1/agent/tasks/:id/reply", replySchema, (reply, _, id) => replyToTask(hostedTasks, id, reply, rules));
  return router;
}

/** Records a payment before the agent makes it. */
async function spend(
  agent: AgentContext,
  { presenter_token_id: callerId, id, amount }: z.output<typeof spendSchema>,
): Promise<Response> {
  agent.authorizer.assertNotSuspended();
  const caller = await agent.callers.byId(callerId);
  if (caller) await liveGrantOf(agent, caller);
  return jsonResponse(JSON.stringify({ left: String(await agent.ledger.spend(callerId, id, amount)) }));
}

/** A page counts against the memory limit until it is read. It is never refused, as reading it is what ends tasks. */
async function readEvents(
  agent: AgentContext,
  events: EventLog,
  { after, wait_seconds }: z.output<typeof eventsSchema>,
  call: HttpCall,
): Promise<InboundAnswer> {
  call.isOpenEnded = true;
  call.endWithCaller();
  if (wait_seconds > 0) call.lifetime.endAfter(wait_seconds * 1000, () => WAITED);
  else call.lifetime.end(WAITED);
  const bytes = Buffer.from(await events.read(after ?? undefined, call.lifetime));
  return { reply: { bytes, result: {} }, memory: reserveMemory(agent.memory, call, OWN_AGENT) };
}

async function replyToTask(
  tasks: HostedTasks,
  id: string,
  reply: z.output<typeof replySchema>,
  { limits, capabilities }: BodyRules,
): Promise<Response> {
  if (reply.intent === "ask_caller" && reply.deciders && !reply.approval)
    throw new Refusal("ERR_INVALID_REQUEST", 'deciders: only an approval has them; add "approval": true');
  const credential = findCredential({ parts: reply.parts }, capabilities);
  if (credential) throw new Refusal("ERR_INVALID_REQUEST", `the reply holds ${credential}; remove it`);
  if (!new JsonBudget(limits).take(JSON.stringify(reply.parts), PARTS_DEPTH)) {
    const settings = "a2a.max_request_body_bytes, max_json_nodes or max_json_nesting_depth";
    throw new Refusal("ERR_REQUEST_TOO_LARGE", `a task with these parts would pass ${settings}`);
  }
  const {
    task: { contextId, status },
    waitingId,
  } = await tasks.reply(id, asWorkerReply(reply));
  return jsonResponse(JSON.stringify({ task: { id, contextId, status }, waiting_id: waitingId }));
}
