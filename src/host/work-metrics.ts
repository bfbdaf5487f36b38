import { isTerminal, TASK_STATES } from "../a2a/objects.ts";
import type { Agent } from "../agent/agent.ts";
import type { AuditEvent } from "../audit/events.ts";
import { classPeriod } from "../pipeline/outbound-budget.ts";
import { countTasks } from "../store/all-tasks.ts";
import { countOutbox } from "../store/backlog.ts";
import type { Metrics } from "../telemetry/metrics.ts";
import type { AgentRegistry } from "./registry.ts";

// The metrics of tasks, approvals, budgets and the outbox.

const OPEN_STATES = TASK_STATES.filter((state) => !isTerminal(state));

function sum(counts: readonly number[]): number {
  return counts.reduce((total, count) => total + count, 0);
}

/** Makes the counters, and returns the function that counts one audit event. */
export function eventCounter(metrics: Metrics): (event: AuditEvent) => void {
  const approvals = metrics.counter("aac_approvals_total", "Approvals that have ended, by verdict", {
    verdict: ["approved", "denied", "expired"],
  });
  const amounts = metrics.counter("aac_budget_amount_total", "Settled amounts in minor units, by side and outcome", {
    side: ["receiver", "sender"],
    outcome: ["spent", "returned"],
  });
  const notifications = metrics.counter("aac_push_notifications_total", "Push notifications, by outcome", {
    outcome: ["delivered", "retrying", "dropped"],
  });
  return (event) => {
    if (event.event_type === "approval") approvals({ verdict: event.verdict });
    else if (event.event_type === "push") notifications({ outcome: event.step });
    else if (event.event_type === "budget") {
      amounts({ side: event.side, outcome: "spent" }, Number(event.amount_spent));
      amounts({ side: event.side, outcome: "returned" }, Number(event.amount_returned));
    }
  };
}

/** For each class with a budget, the share of this period's budget that the agent has used. */
function classShares({ snapshot, state, host }: Agent): Promise<[name: string, share: number][]> {
  const accounts = [...snapshot.api.agent.classes].flatMap(([name, actionClass]) => {
    const account = classPeriod(name, actionClass, host.clock.now());
    return account ? [{ name, account }] : [];
  });
  return Promise.all(
    accounts.map(async ({ name, account }) => [
      name,
      account.limit > 0n ? Number(await state.ledger.usedIn(account)) / Number(account.limit) : 1,
    ]),
  );
}

/** Only the open agents are read. An agent with an open task or a queued notification is never closed. */
export function registerWorkGauges(agents: AgentRegistry, metrics: Metrics): void {
  const each = <T>(read: (agent: Agent) => Promise<T> | undefined): Promise<T[]> =>
    Promise.all(agents.opened().flatMap((agent) => read(agent) ?? []));
  const outboxes = () => each(({ state }) => state.push && countOutbox(state.database));

  const openTasks = async (): Promise<Record<string, number>> => {
    const counts = (await each(({ state }) => state.events && countTasks(state.database, OPEN_STATES))).flat();
    const inState = (state: string): number => sum(counts.map((one) => (one.state === state ? one.count : 0)));
    return Object.fromEntries(
      OPEN_STATES.map((state) => [state.replace("TASK_STATE_", "").toLowerCase(), inState(state)]),
    );
  };
  const oldestAgeSeconds = async (): Promise<number> => {
    const now = agents.first.services.clock.now();
    return (await outboxes()).reduce((oldest, { oldestAt = now }) => Math.max(oldest, now - oldestAt), 0) / 1000;
  };
  const highestShares = async (): Promise<Record<string, number>> =>
    Object.fromEntries((await each(classShares)).flat().sort(([, a], [, b]) => a - b));

  metrics.gauge("aac_open_tasks", "Tasks of callers that have not ended, by state", openTasks, "state");
  metrics.gauge(
    "aac_waiting_approvals",
    "Approvals that wait for a verdict",
    async () => (await each(({ state }) => state.hosted?.tasks.waitingApprovals())).flat().length,
  );
  metrics.gauge(
    "aac_class_budget_used_ratio",
    "Share of each class's budget that is used in this period",
    highestShares,
    "class",
  );
  metrics.gauge("aac_outbox_notifications", "Push notifications that wait to be delivered", async () =>
    sum((await outboxes()).map(({ count }) => count)),
  );
  metrics.gauge("aac_outbox_oldest_age_seconds", "Age of the oldest notification that waits", oldestAgeSeconds);
}
