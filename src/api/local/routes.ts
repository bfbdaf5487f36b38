import { isIP } from "node:net";
import type { MiddlewareHandler } from "hono";
import type { Answer } from "../../a2a/answer.ts";
import { A2A_PATH, CARD_PATH } from "../../a2a/card.ts";
import type { HostedTasks } from "../../backends/hosted/tasks.ts";
import type { Call, Calls, Connection } from "../../http/call.ts";
import { Refusal } from "../../lib/errors.ts";
import type { EventLog } from "../../store/events.ts";
import type { Metrics } from "../../telemetry/metrics.ts";
import { newRouter, type Router } from "../router.ts";
import type { AgentRoutes } from "./agent-routes.ts";
import type { Directory } from "./directory.ts";
import { DISPATCH_PATH, type Dispatch } from "./dispatch.ts";
import type { Mirror } from "./mirror.ts";

export interface Readiness {
  status: "ready" | "not_ready";
  replay_backend: string;
  replay_profile: string;
}

export interface LoopbackParts {
  calls: Calls;
  metrics: Metrics;
  readiness(): Promise<Readiness>;
  /** Needs an `a2a` block. Events also need a profile with tasks, and replies the hosted one. */
  desk: AgentRoutes | undefined;
  events: EventLog | undefined;
  hostedTasks: HostedTasks | undefined;
  /** Needs both sending blocks. */
  sending: { dispatch: Dispatch; mirror: Mirror; directory: Directory } | undefined;
}

/** No caller's name has a space at its start. */
const OWN_AGENT = " agent";

/**
 * For routes that need no secret. A web page can point its own name at 127.0.0.1, but its requests then carry that
 * name. A listener on another address is reached by names that we cannot know.
 */
const refuseOtherHosts: MiddlewareHandler<{ Bindings: Connection }> = (c, next) => {
  const host = (c.req.header("host") ?? "localhost").replace(/:\d*$/, "").replace(/^\[(.*)\]$/, "$1");
  if (c.env.hostname === "127.0.0.1" && host.toLowerCase() !== "localhost" && !isIP(host)) {
    throw new Refusal("ERR_ROUTE_NOT_FOUND", "the Host header must be localhost or an IP address");
  }
  return next();
};

/** A page counts against the byte budget until it is read. It is never refused, as reading it is what ends tasks. */
async function eventPage(call: Call, desk: AgentRoutes, events: EventLog): Promise<Answer> {
  const page = await desk.events(call, events);
  call.countReplyAs(OWN_AGENT);
  return { reply: { bytes: await page.bytes(), result: {} } };
}

/** What the paired agent and the host's own monitoring can reach. */
export function loopbackRoutes({
  calls,
  metrics,
  readiness,
  desk,
  events,
  hostedTasks,
  sending,
}: LoopbackParts): Router {
  const router = newRouter();
  router.get("/healthz", (c) => c.json({ status: "ok" }));
  router.get("/metrics", refuseOtherHosts, () => metrics.response());
  router.get("/readyz", refuseOtherHosts, async (c) => {
    const state = await readiness();
    return c.json(state, state.status === "ready" ? 200 : 503);
  });
  if (sending) {
    const { dispatch, mirror, directory } = sending;
    router.post(DISPATCH_PATH, (c) => calls.serve("dispatch", c.req.raw, c.env, (call) => dispatch.serve(call)));
    router.get(`/peers/:name${CARD_PATH}`, refuseOtherHosts, async (c) =>
      Response.json(await directory.card(c.req.param("name"))),
    );
    router.post(`/peers/:name${A2A_PATH}`, (c) =>
      calls.serve("mirror", c.req.raw, c.env, (call) => mirror.serve(call, c.req.param("name"))),
    );
    if (desk)
      router.post("/v1/agent/peers", (c) => calls.serve("control", c.req.raw, c.env, (call) => desk.peers(call)));
  }
  if (desk && events) {
    router.post("/v1/agent/events", (c) =>
      calls.serve("control", c.req.raw, c.env, (call) => eventPage(call, desk, events)),
    );
  }
  if (desk && hostedTasks) {
    router.post("/v1/agent/tasks/:id/reply", (c) =>
      calls.serve("control", c.req.raw, c.env, (call) => desk.reply(call, c.req.param("id"), hostedTasks)),
    );
  }
  return router;
}
