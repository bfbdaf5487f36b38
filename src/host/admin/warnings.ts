import type { Agent } from "../../agent/agent.ts";
import { measureUsage, sampleUsage } from "../../agent/usage.ts";
import { LIMITS } from "../../limits/catalogue.ts";
import { describeUsage, isNear, type UsageMonitor } from "../../limits/usage.ts";
import type { Warning } from "./documents.ts";
import { type AdminSite, readAgents } from "./site.ts";

function near(monitor: UsageMonitor): Warning[] {
  return monitor
    .current()
    .filter(isNear)
    .map((usage) => ({ check: usage.name, message: describeUsage(usage), advice: LIMITS[usage.name].advice }));
}

/** Reads an agent's limits anew, and gives those that are near. */
async function agentLimitWarnings(agent: Agent): Promise<Warning[]> {
  sampleUsage(agent);
  await measureUsage(agent);
  return near(agent.host.usage);
}

/** The limits that are near, of the site and of one or all of its agents. */
export async function limitWarnings(site: AdminSite, name: string | undefined): Promise<Warning[]> {
  const found = await readAgents(site, name, agentLimitWarnings, []);
  return [
    ...near(site.services.siteUsage),
    ...found.flatMap(([{ name: agent }, warnings]) => warnings.map((warning) => ({ ...warning, agent }))),
  ];
}

export function siteWarnings({ services, expiries, policy }: AdminSite): Warning[] {
  const { audit } = services;
  const faults = [
    !policy() && { check: "policy", message: "The policy cannot be read, so calls are refused. See the log." },
    !audit.writable && { check: "audit", message: "The audit sink fails, so calls are refused. See the log." },
  ];

  return [
    ...faults.filter((fault) => fault !== false),
    ...expiries.due().map((due) => ({ check: "certificate", ...due })),
    ...near(services.siteUsage),
  ];
}

async function pushWarnings({ state }: Agent): Promise<Warning[]> {
  const failing = (await state.push?.outbox.failingWebhooks()) ?? 0;
  return failing > 0
    ? [
        {
          check: "push",
          message: `Webhooks that refuse their notifications: ${failing}. See \`aac-sidecar audit --type push\`.`,
        },
      ]
    : [];
}

export async function agentWarnings(agent: Agent): Promise<Warning[]> {
  const notReady = {
    check: "replay",
    message: "The store of used proofs is not ready, so peers' calls are refused. See the log.",
  };
  return [
    ...((await agent.state.replay.ready()) ? [] : [notReady]),
    ...(await pushWarnings(agent)),
    ...(await agentLimitWarnings(agent)),
  ];
}
