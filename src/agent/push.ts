import { JWKS_PATH } from "../a2a/card.ts";
import { TaskWatcher } from "../backends/proxy/task-watcher.ts";
import type { Config } from "../config/load.ts";
import { LeasedJobs } from "../egress/leased-jobs.ts";
import { PushSender, type PushSettings } from "../egress/push-sender.ts";
import type { AgentContext } from "../pipeline/context.ts";
import type { Agent } from "./agent.ts";

/** Undefined if push is off, as it is until an origin is allowed. */
export function pushSettingsOf({ a2a, sidecar }: Config): PushSettings | undefined {
  // During a rotation the old key comes last. It signs until it is retired, as a webhook may have cached our keys.
  const key = a2a?.card_signing_key_file?.content.at(-1)?.object;
  if (!a2a || !key || a2a.push.allowed_origins.length === 0) return undefined;
  return {
    allowedOrigins: new Set(a2a.push.allowed_origins),
    connect: { ca: (a2a.push.ca_file ?? sidecar.tls_ca_file)?.content, proxy: a2a.push.proxy },
    signer: { key, issuer: a2a.public_base_url, jwksUrl: a2a.public_base_url + JWKS_PATH },
  };
}

/** The background work of an agent's push notifications: watching its tasks, and delivering what is queued. */
export function pushJobsOf(agent: Agent): LeasedJobs[] {
  const { push } = agent.state;
  const { http, clock, log } = agent.host;
  if (!push) return [];
  const context = (): AgentContext => agent.snapshot.api.agent;
  const watcher =
    push.watches &&
    new TaskWatcher(push.watches, () => ({ ...context(), backend: agent.snapshot.api.a2a?.backend }), clock);
  const kinds = [...(watcher ? [watcher] : []), new PushSender(push.outbox, context, http, clock)];
  return kinds.map((kind) => new LeasedJobs(kind, clock, log));
}
