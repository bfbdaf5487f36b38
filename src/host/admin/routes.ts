import { type Context, Hono } from "hono";
import * as z from "zod";
import { OPEN_STATES, TASK_STATES, type TaskState } from "../../a2a/objects.ts";
import type { AdminEvent } from "../../audit/events.ts";
import { splitOwner } from "../../authz/principal.ts";
import { messageOf, OperatorError, Refusal } from "../../lib/errors.ts";
import { freeze } from "../../store/sqlite/freeze.ts";
import { decideApproval, findApproval, listApprovals } from "./approvals.ts";
import { evidenceOf } from "./evidence.ts";
import { Observer } from "./overview.ts";
import type { AdminSite } from "./site.ts";
import { lineStream, untilAborted } from "./streams.ts";
import { cancelTask, findTask, listTasks, showTask, stateName } from "./tasks.ts";
import { limitWarnings } from "./warnings.ts";

/** A command that hangs while it copies must not make the databases' logs grow for ever. */
const MAX_FREEZE_MS = 30 * 60_000;
const WATCH_EVERY_MS = 1000;
/** A watcher waits this many times as long as its overview took, so it takes a small share of the sidecar's time. */
const WATCH_REST = 10;

const KNOWN_STATES = TASK_STATES.slice(1);
const SELECTIONS = new Map<string, readonly TaskState[]>([
  ["open", OPEN_STATES],
  ["any", KNOWN_STATES],
  ...KNOWN_STATES.map((state): [string, TaskState[]] => [stateName(state), [state]]),
]);

const agent = z.string().optional();
const limit = z.coerce.number("--limit takes a number from 1 to 10000.").int().min(1).max(10_000).default(100);
const state = z.enum([...SELECTIONS.keys()], `--state takes ${[...SELECTIONS.keys()].join(", ")}.`).default("open");
const subject = z.object({ agent, id: z.string().max(1024, "The id is too long.") });
const verdict = subject.extend({
  comment: z.string().max(1000, "--comment takes at most 1000 characters.").optional(),
});

/** The fields of an action's audit event, which its steps fill in as they learn them. */
type Facts = Partial<AdminEvent>;

function parse<T>(schema: z.ZodType<T>, value: unknown): T {
  const { data, error } = schema.safeParse(value);
  if (error) throw new OperatorError(error.issues[0]?.message);
  return data;
}

function explain(error: unknown): string {
  if (!(error instanceof Refusal)) return messageOf(error);
  return `${error.message} (${error.detail ?? messageOf(error.cause ?? error.code)})`;
}

/** The admin API. Every request is audited, and one that changes something is refused while it could not be. */
export function adminRoutes(site: AdminSite): Hono {
  const { audit } = site.services;
  const app = new Hono()
    .notFound((c) => c.json({ error: { message: "The running sidecar is another release. Restart it." } }, 404))
    .onError((error, c) => c.json({ error: { message: explain(error) } }, error instanceof OperatorError ? 400 : 503));

  const audited =
    (action: string, steps: (c: Context, facts: Facts) => Promise<object>, changes = false) =>
    async (c: Context): Promise<Response> => {
      const facts: Facts = { result: "failure" };
      let isRecorded: boolean;
      let answer: object;
      try {
        if (changes) audit.assertWritable();
        answer = await steps(c, facts);
        facts.result = "success";
      } finally {
        isRecorded = await audit.record({ event_type: "admin", result: "failure", action, ...facts });
      }
      if (changes && !isRecorded)
        throw new OperatorError("It was done, but the audit could not record it yet. See the sidecar's log.");
      return answer instanceof Response ? answer : c.json(answer);
    };

  const taskIn = async (given: unknown, facts: Facts): ReturnType<typeof findTask> => {
    const { agent: name, id } = parse(subject, given);
    facts.task_id = id;
    const [entry, record] = await findTask(site, name, id);
    Object.assign(facts, { actor_spiffe_id: entry.config?.agent.spiffe_id, caller: splitOwner(record.owner)[0] });
    return [entry, record];
  };

  app.get(
    "/v1/status",
    audited("status", async () => (await new Observer(site).overview()).status),
  );
  app.get(
    "/v1/limits",
    audited("status", (c) => limitWarnings(site, c.req.query("agent"))),
  );
  app.get(
    "/v1/tasks",
    audited("task.list", (c) => {
      const query = parse(z.object({ agent, limit, state, caller: z.string().optional() }), c.req.query());
      return listTasks(site, query.agent, { ...query, states: SELECTIONS.get(query.state) ?? [] });
    }),
  );
  app.get(
    "/v1/tasks/show",
    audited("task.show", async (c, facts) => showTask(...(await taskIn(c.req.query(), facts)))),
  );
  app.post(
    "/v1/tasks/cancel",
    audited("task.cancel", async (c, facts) => cancelTask(...(await taskIn(await c.req.json(), facts))), true),
  );
  app.get(
    "/v1/evidence",
    audited("evidence", async (c, facts) => {
      const { agent: name, id } = parse(subject, c.req.query());
      facts.task_id = id;
      return { text: await evidenceOf(site, name, id) };
    }),
  );
  app.get(
    "/v1/approvals",
    audited("approval.list", (c) => {
      const query = parse(z.object({ agent, limit }), c.req.query());
      return listApprovals(site, query.agent, query.limit);
    }),
  );
  for (const name of ["approve", "deny"]) {
    const decide = async (c: Context, facts: Facts): Promise<object> => {
      const { agent: agentName, id, comment } = parse(verdict, await c.req.json());
      facts.approval_id = id;
      const [entry, approval] = await findApproval(site, agentName, id);
      Object.assign(facts, {
        actor_spiffe_id: entry.config?.agent.spiffe_id,
        caller: approval.caller,
        task_id: approval.task_id,
      });
      await decideApproval(entry, approval, name === "approve", comment);
      return approval;
    };
    app.post(`/v1/approvals/${name}`, audited(`approval.${name}`, decide, true));
  }

  app.post(
    "/v1/watch",
    audited("console", async (c) =>
      lineStream(c.req.raw, async (send, left) => {
        for (const observer = new Observer(site); !left.aborted; ) {
          send(`${JSON.stringify(await observer.overview())}\n`);
          await untilAborted(left, Math.max(WATCH_EVERY_MS, WATCH_REST * observer.readingMs));
        }
      }),
    ),
  );
  app.post(
    "/v1/audit",
    audited("audit.follow", async (c) =>
      lineStream(c.req.raw, (send, left) => untilAborted(left).finally(audit.follow(send))),
    ),
  );
  app.post(
    "/v1/freeze",
    audited("state.copy", async (c) => {
      const { stamps, thaw } = await freeze(site.agents.opened().map(({ state }) => state.sqliteFiles));
      return lineStream(c.req.raw, (send, left) => {
        send(`${JSON.stringify(stamps)}\n`);
        return untilAborted(left, MAX_FREEZE_MS).finally(thaw);
      });
    }),
  );
  return app;
}
