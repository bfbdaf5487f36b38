import { type LineSink, MAX_BACKLOG_BYTES } from "../audit/sink.ts";
import { LIMITS } from "../limits/catalogue.ts";
import { MAX_PRE_AUTH_BODIES } from "../limits/pre-auth-bodies.ts";
import { isNear, ratioOf, type Usage } from "../limits/usage.ts";
import type { Metrics } from "../telemetry/metrics.ts";
import type { SiteServices } from "./registered-agent.ts";
import type { AgentRegistry } from "./registry.ts";

// The limits that all agents share, and the metrics of every limit.

/** Notes the site's counters in memory. */
export function sampleSiteUsage(
  { siteUsage: usage, preAuthBodies, disk }: SiteServices,
  { memory }: AgentRegistry,
  sink: LineSink | undefined,
): void {
  usage.note({ name: "site_memory", used: memory.used, limit: memory.used + memory.free });
  usage.note({ name: "unauthenticated_bodies", used: preAuthBodies.fullest, limit: MAX_PRE_AUTH_BODIES });
  usage.setMeasured(disk.usages());
  if (sink) usage.note({ name: "audit_backlog", used: sink.backlogBytes, limit: MAX_BACKLOG_BYTES });
}

/** Each gauge has one series for each limit, whatever the number of agents and callers. */
export function registerUsageGauges(agents: AgentRegistry, metrics: Metrics): void {
  const byLimit = (summarize: (usages: Usage[]) => number): Record<string, number> => {
    const monitors = [agents.first.services.siteUsage, ...agents.list().map(({ services }) => services.usage)];
    const usages = monitors.flatMap((monitor) => monitor.current());
    const groups = Map.groupBy(usages, ({ name }): string => name);
    return Object.fromEntries(Object.keys(LIMITS).map((name) => [name, summarize(groups.get(name) ?? [])]));
  };
  const highest = (usages: Usage[]): number => usages.reduce((most, usage) => Math.max(most, ratioOf(usage)), 0);
  const anyNear = (usages: Usage[]): number => Number(usages.some(isNear));
  metrics.gauge("aac_limit_used_ratio", "Highest share of each limit that is in use", () => byLimit(highest), "limit");
  metrics.gauge("aac_limit_near", "1 while a limit is near or reached", () => byLimit(anyNear), "limit");
}
