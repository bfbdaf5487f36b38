import { A2A_PATH, CARD_PATH } from "../a2a/card.ts";
import type { EventLog } from "../tasks/events.ts";
import type { HostedTasks } from "../tasks/hosted/tasks.ts";
import type { Metrics } from "../telemetry/metrics.ts";
import type { Calls } from "../transport/call.ts";
import { newRouter, type Router } from "../transport/router.ts";
import type { AgentDesk } from "./agent-desk.ts";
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
  desk: AgentDesk | undefined;
  events: EventLog | undefined;
  hostedTasks: HostedTasks | undefined;
  /** Needs both sending blocks. */
  sending: { dispatch: Dispatch; mirror: Mirror; directory: Directory } | undefined;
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
  router.get("/metrics", () => metrics.response());
  router.get("/readyz", async (c) => {
    const state = await readiness();
    return c.json(state, state.status === "ready" ? 200 : 503);
  });
  if (sending) {
    const { dispatch, mirror, directory } = sending;
    router.post(DISPATCH_PATH, (c) => calls.serve("dispatch", c.req.raw, c.env, (call) => dispatch.serve(call)));
    router.get(`/peers/:name${CARD_PATH}`, async (c) => Response.json(await directory.card(c.req.param("name"))));
    router.post(`/peers/:name${A2A_PATH}`, (c) =>
      calls.serve("mirror", c.req.raw, c.env, (call) => mirror.serve(call, c.req.param("name"))),
    );
    if (desk)
      router.post("/v1/agent/peers", (c) => calls.serve("control", c.req.raw, c.env, (call) => desk.peers(call)));
  }
  if (desk && events) {
    router.post("/v1/agent/events", (c) =>
      calls.serve("control", c.req.raw, c.env, (call) => desk.events(call, events)),
    );
  }
  if (desk && hostedTasks) {
    router.post("/v1/agent/tasks/:id/reply", (c) =>
      calls.serve("control", c.req.raw, c.env, (call) => desk.reply(call, c.req.param("id"), hostedTasks)),
    );
  }
  return router;
}
