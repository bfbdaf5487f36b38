import type { Agent } from "../agent/agent.ts";
import { newRouter, type Router, refuseOtherHosts } from "../api/router.ts";
import type { Config } from "../config/load.ts";
import type { Metrics } from "../telemetry/metrics.ts";
import type { Expiries } from "./certificate-expiry.ts";
import type { Side } from "./host.ts";
import type { NotReady, Readiness } from "./readiness.ts";
import type { AgentRegistry } from "./registry.ts";
import { registerWorkGauges } from "./work-metrics.ts";

export function replayProfileOf({ replay_protection }: Config): string {
  return replay_protection.deployment_profile ?? "development-memory";
}

/** The routes that the host's own monitoring reads. Anyone can reach the external listener, so it tells no reasons. */
export function monitoringRoutes(agent: Agent, metrics: Metrics, readiness: Readiness): Record<Side, Router> {
  const statusOf = (reason: NotReady | undefined): string => (reason ? "not_ready" : "ready");
  return {
    loopback: newRouter()
      .get("/metrics", refuseOtherHosts, () => metrics.response())
      .get("/readyz", refuseOtherHosts, async (c) => {
        const { config } = agent.snapshot;
        const { state } = agent;
        const reason = await readiness.fault({ isPublic: false });
        const backend = state.isShared && !state.valkey ? "postgresql" : config.replay_protection.backend;
        const replay = { replay_backend: backend, replay_profile: replayProfileOf(config) };
        return c.json({ status: statusOf(reason), ...replay, reason }, reason ? 503 : 200);
      }),
    // `SiteRoutes` has matched the path, which may lie below the site's base path.
    external: newRouter().get("*", async (c) => {
      const reason = await readiness.fault({ isPublic: true });
      return c.json({ status: statusOf(reason) }, reason ? 503 : 200, { "cache-control": "no-store" });
    }),
  };
}

export function registerGauges(agents: AgentRegistry, metrics: Metrics, expiries: Expiries): void {
  const { host, state } = agents.first.agent as Agent;
  const total = (count: (agent: Agent) => number): number => agents.opened().reduce((sum, one) => sum + count(one), 0);
  const inProgress = (): Record<string, number> => ({
    a2a: total(({ slots }) => slots.a2a.used),
    receive: total(({ slots }) => slots.native.used),
  });
  const outcomes = state.sending?.idempotency;
  metrics.gauge("aac_agents", "Agents of the site, by state", () => agents.counts(), "state");
  metrics.gauge(
    "aac_certificate_expiry_seconds",
    "Time until each certificate expires",
    () => expiries.secondsLeft(),
    "setting",
  );
  metrics.gauge("aac_calls_in_progress", "Inbound calls that hold a slot", inProgress, "route");
  metrics.gauge("aac_forwards_in_progress", "Native forwards that have not ended", () =>
    total((agent) => agent.forwards.totals.count),
  );
  registerWorkGauges(agents, metrics);
  metrics.gauge("aac_audit_writable", "1 while audit events reach their sink", () => Number(host.audit.writable));
  metrics.gauge("process_resident_memory_bytes", "Resident memory", () => process.memoryUsage.rss());
  if (outcomes)
    metrics.gauge("aac_retained_outcomes", "Dispatch outcomes within their retention", () =>
      total((agent) => agent.state.sending?.idempotency.entries ?? 0),
    );
}
