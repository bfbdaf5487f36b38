import { statfsSync } from "node:fs";
import type { Agent } from "../../agent/agent.ts";
import { periodAccount } from "../../authz/budgets.ts";
import { splitOwner } from "../../authz/principal.ts";
import type { TaskCount } from "../../store/all-tasks.ts";
import { MemoryReplay } from "../../store/replay-memory.ts";
import type { Warning } from "./documents.ts";
import type { AdminSite } from "./site.ts";

/** A limit is near once this share of it is in use. */
const NEAR = 0.8;
const LOW_DISK_BYTES = 512 * 1024 * 1024;

/** How much of one limit is in use. `of` names what is counted, and `setting` what sets the limit. */
interface Usage {
  check: string;
  used: number | bigint;
  limit: number | bigint | undefined;
  of: string;
  setting: string;
}

function near(usages: readonly Usage[]): Warning[] {
  return usages
    .filter(({ used, limit }) => limit && Number(used) >= NEAR * Number(limit))
    .map(({ check, used, limit, of, setting }) => ({ check, message: `${of}: ${used} of ${limit} (${setting}).` }));
}

function diskWarnings(stateDir: string | undefined): Warning[] {
  if (!stateDir) return [];
  const { bavail, bsize } = statfsSync(stateDir);
  if (bavail * bsize >= LOW_DISK_BYTES) return [];
  const free = Math.floor((bavail * bsize) / 1e6);
  return [{ check: "disk", message: `The disk of ${stateDir} has ${free} MB free. Calls fail once it is full.` }];
}

export function siteWarnings({ services, expiries, config, policy }: AdminSite): Warning[] {
  const { audit } = services;
  const faults = [
    !policy() && { check: "policy", message: "The policy cannot be read, so calls are refused. See the log." },
    !audit.writable && { check: "audit", message: "The audit sink fails, so calls are refused. See the log." },
  ];

  return [
    ...faults.filter((fault) => fault !== false),
    ...expiries.due().map((due) => ({ check: "certificate", ...due })),
    ...diskWarnings(config().sidecar.state_dir),
  ];
}

function openTaskUsages({ state, snapshot }: Agent, counts: readonly TaskCount[]): Usage[] {
  if (!state.hosted) return [];
  return [...Map.groupBy(counts, ({ owner }) => owner)].map(([owner, own]) => ({
    check: "open_tasks",
    used: own.reduce((total, { count }) => total + count, 0),
    limit: snapshot.config.a2a?.tasks.max_open_per_caller,
    of: `Open tasks of ${splitOwner(owner)[0]}`,
    setting: "a2a.tasks.max_open_per_caller",
  }));
}

function outcomeUsages({ state, snapshot }: Agent): Usage[] {
  const [egress, used] = [snapshot.config.a2a?.egress_idempotency, state.sending?.idempotency.entries];
  if (!egress || used === undefined) return [];
  const byBytes = Math.floor(egress.max_reserved_cached_bytes_per_pair / egress.max_cached_response_body_bytes);
  const setting = byBytes < egress.max_entries_per_pair ? "max_reserved_cached_bytes_per_pair" : "max_entries_per_pair";
  const limit = Math.min(byBytes, egress.max_entries_per_pair);
  return [
    { check: "outcomes", used, limit, of: "Retained outcomes of sends", setting: `a2a.egress_idempotency.${setting}` },
  ];
}

/** The present period of each class that has a budget, for the agent's own sends and for each key of that class. */
function budgetUsages({ state, snapshot, host }: Agent): Promise<Usage[]> {
  const { classes } = snapshot.api.agent;
  const holders = [
    ...[...classes.keys()].map((name) => ({ holder: `class ${name}`, name, of: `class ${name}` })),
    ...(snapshot.policy?.keys ?? [])
      .filter(({ revoked_at }) => !revoked_at)
      .map(({ id, name, class_of_action = "" }) => ({
        holder: `key:${name} ${id}`,
        name: class_of_action,
        of: `key:${name}`,
      })),
  ];
  const usages = holders.flatMap(({ holder, name, of }) => {
    const budget = classes.get(name)?.budget;
    if (!budget) return [];
    const usage = {
      check: "budget",
      limit: budget.limit,
      of: `Spent or reserved in this period by ${of}`,
      setting: `classes_of_action.${name}.budget`,
    };
    return state.ledger.usedIn(periodAccount(holder, budget, host.clock.now())).then((used) => ({ ...usage, used }));
  });
  return Promise.all(usages);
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

/** `counts` are those of the agent's open tasks. */
export async function agentWarnings(agent: Agent, counts: readonly TaskCount[]): Promise<Warning[]> {
  const { slots, state, snapshot, host } = agent;
  const { memory } = host;
  const { a2a, replay_protection: replay } = snapshot.config;
  const notReady = {
    check: "replay",
    message: "The store of used proofs is not ready, so peers' calls are refused. See the log.",
  };
  return [
    ...((await state.replay.ready()) ? [] : [notReady]),
    ...(await pushWarnings(agent)),
    ...near([
      {
        check: "concurrency",
        used: slots.a2a.used,
        limit: a2a?.max_concurrent_requests,
        of: "Calls in progress",
        setting: "a2a.max_concurrent_requests",
      },
      {
        check: "replay",
        used: state.replay instanceof MemoryReplay ? state.replay.size : 0,
        limit: replay.memory_max_entries,
        of: "Remembered proofs",
        setting: "replay_protection.memory_max_entries",
      },
      {
        check: "memory",
        used: memory.used,
        limit: memory.used + memory.free,
        of: "Bytes of messages in memory",
        setting: "follows from a2a.max_request_body_bytes",
      },
      ...(await budgetUsages(agent)),
      ...outcomeUsages(agent),
      ...openTaskUsages(agent, counts),
    ]),
  ];
}
