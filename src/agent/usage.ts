import { OPEN_STATES, TASK_STATES, type TaskState } from "../a2a/objects.ts";
import { MAX_CONCURRENT_DELIVERIES } from "../api/native/routes.ts";
import { periodAccount } from "../authz/budgets.ts";
import type { LimitName } from "../limits/catalogue.ts";
import { MAX_REPORTED_HOLDERS, type Usage } from "../limits/usage.ts";
import { MAX_BYTES_PER_ORGANIZATION } from "../store/callers.ts";
import type { IdempotencyStore } from "../store/idempotency.ts";
import { MAX_QUEUED, MAX_QUEUED_BYTES } from "../store/push-outbox.ts";
import { MAX_ACTIVE_PER_OWNER, MAX_QUEUED_BYTES_PER_OWNER } from "../store/push-webhooks.ts";
import { DEFAULT_REPEAT_WINDOW_MS } from "../store/received-messages.ts";
import { MemoryReplay } from "../store/replay-memory.ts";
import { MAX_FOLLOWED } from "../store/sent-tasks.ts";
import { countFollowedTasks, fullestOwners, fullestWebhookOwners, type Held, keptAuthority } from "../store/usage.ts";
import type { Agent } from "./agent.ts";

// Reads how full an agent's limits are, and tells its `UsageMonitor`.

/** Notes the counters in memory, which change quickly. It reads no store. */
export function sampleUsage({ slots, state, snapshot, host, forwards }: Agent): void {
  const { usage, memory } = host;
  const { a2a, replay_protection: replay } = snapshot.config;
  if (a2a) usage.note({ name: "concurrency", used: slots.a2a.used, limit: a2a.max_concurrent_requests });
  usage.note({ name: "native_deliveries", used: slots.native.used, limit: MAX_CONCURRENT_DELIVERIES });
  usage.note({ name: "memory", used: memory.used, limit: memory.used + memory.free });
  usage.note({ name: "forwards", used: forwards.totals.count, limit: forwards.limits.count });
  usage.note({ name: "forward_bytes", used: forwards.totals.bytes, limit: forwards.limits.bytes });
  if (state.replay instanceof MemoryReplay)
    usage.note({ name: "replay", used: state.replay.size, limit: replay.memory_max_entries });
  if (state.sending) usage.note(outcomeUsage(state.sending.idempotency));
}

/** Measures the stores. With replicas, this includes what the others have stored. */
export async function measureUsage(agent: Agent): Promise<void> {
  const parts = [sendingUsages, ownerUsages, storageUsages, authorityUsages, pushUsages, budgetUsages];
  agent.host.usage.setMeasured((await Promise.all(parts.map((part) => part(agent)))).flat());
}

/**
 * The usage of a limit by each of those who hold the most of it. A holder is shown without the tenant or key id that follows its
 * name. If nobody holds any, the result is one usage of zero, which replaces the earlier readings.
 */
async function byHolder(name: LimitName, limit: number, reading: Promise<Held[]> | Held[]): Promise<Usage[]> {
  const fullest = (await reading).slice(0, MAX_REPORTED_HOLDERS);
  if (fullest.length === 0) return [{ name, used: 0, limit }];
  return fullest.map(({ holder, used }) => ({ name, used, limit, holder: `of ${holder.split(" ")[0]}` }));
}

function outcomeUsage({ entries, capacity }: IdempotencyStore): Usage {
  return { name: "outcomes", used: entries, ...capacity };
}

async function sendingUsages({ state: { sending, database } }: Agent): Promise<Usage[]> {
  if (!sending) return [];
  const outcomes = outcomeUsage(sending.idempotency);
  if (!sending.poller) return [outcomes];
  return [outcomes, { name: "followed_tasks", used: await countFollowedTasks(database), limit: MAX_FOLLOWED }];
}

async function ownerUsages({ state, snapshot }: Agent): Promise<Usage[]> {
  const { a2a } = snapshot.config;
  if (!a2a) return [];
  const { maxPerOwner, keepsContexts } = state.retention();
  const { received } = state;
  const maxOpen = Math.min(a2a.tasks.max_open_per_caller, maxPerOwner);
  const fullest = (of: readonly TaskState[] | "contexts"): Promise<Held[]> =>
    fullestOwners(state.database, of, MAX_REPORTED_HOLDERS);
  return [
    ...(await byHolder("tasks", maxPerOwner, fullest(TASK_STATES))),
    ...(keepsContexts ? [] : await byHolder("contexts", maxPerOwner, fullest("contexts"))),
    ...(received
      ? await byHolder(
          "repeat_replies",
          received.maxReplyBytes(),
          received.held(a2a.repeat_window || DEFAULT_REPEAT_WINDOW_MS),
        )
      : []),
    ...(state.hosted ? await byHolder("open_tasks", maxOpen, fullest(OPEN_STATES)) : []),
  ];
}

async function storageUsages({ state: { quota } }: Agent): Promise<Usage[]> {
  return quota ? byHolder("storage", quota.limit(), quota.fullest(MAX_REPORTED_HOLDERS)) : [];
}

async function authorityUsages({ state, host }: Agent): Promise<Usage[]> {
  const held = [...(await keptAuthority(state.database)), ...host.memoryState.keptAuthority()];
  held.sort((a, b) => b.used - a.used);
  return byHolder("kept_authority", MAX_BYTES_PER_ORGANIZATION, held);
}

async function pushUsages({ state: { database }, snapshot }: Agent): Promise<Usage[]> {
  if (!snapshot.api.agent.pushSettings) return [];
  const limits = [
    ["webhooks", MAX_ACTIVE_PER_OWNER, "count"],
    ["push_bytes", MAX_QUEUED_BYTES_PER_OWNER, "bytes"],
    ["push_queue", MAX_QUEUED, "longestQueue"],
    ["push_queue_bytes", MAX_QUEUED_BYTES, "largestQueue"],
  ] as const;
  const usages = limits.map(([name, limit, measure]) =>
    byHolder(name, limit, fullestWebhookOwners(database, measure, MAX_REPORTED_HOLDERS)),
  );
  return (await Promise.all(usages)).flat();
}

/** The present period of each class that has a budget, for the agent's own sends and for each key of that class. */
function budgetUsages({ state, snapshot, host }: Agent): Promise<Usage[]> {
  const { classes } = snapshot.api.agent;
  const holders = [
    ...[...classes.keys()].map((name) => ({ account: `class ${name}`, className: name, holder: `by class ${name}` })),
    ...(snapshot.policy?.keys ?? [])
      .filter(({ revoked_at, class_of_action }) => !revoked_at && class_of_action)
      .map(({ id, name, class_of_action = "" }) => ({
        account: `key:${name} ${id}`,
        className: class_of_action,
        holder: `by key:${name}`,
      })),
  ];
  const usages = holders.flatMap(({ account, className, holder }) => {
    const budget = classes.get(className)?.budget;
    if (!budget) return [];
    const setting = `classes_of_action.${className}.budget`;
    return state.ledger
      .usedIn(periodAccount(account, budget, host.clock.now()))
      .then((used): Usage => ({ name: "budget", used, limit: budget.limit, holder, setting }));
  });
  return Promise.all(usages);
}
