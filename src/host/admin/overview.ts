import { OPEN_STATES } from "../../a2a/objects.ts";
import type { Agent } from "../../agent/agent.ts";
import { messageOf } from "../../lib/errors.ts";
import { nextLoopIteration } from "../../lib/event-loop.ts";
import { VERSION } from "../../lib/version.ts";
import { countTasks } from "../../store/all-tasks.ts";
import type { RegisteredAgent } from "../registered-agent.ts";
import { approvalsAt, mostUrgent } from "./approvals.ts";
import type { AgentStatus, Approval, Overview, TaskSummary, Warning } from "./documents.ts";
import { HandlerProbes, type Health, handlerUrlOf, type WorkerSigns, workerHealth } from "./health.ts";
import { type AdminSite, readAgent } from "./site.ts";
import { newestFirst, tasksAt } from "./tasks.ts";
import { agentWarnings, siteWarnings } from "./warnings.ts";

const SHOWN = { tasks: 25, approvals: 25 };
/** A closed agent's state changes only on another replica, so it is opened for a new reading only this often. */
const CLOSED_READING_MS = 60_000;
/** A worker that has not asked for events for this long counts as gone. It may be busy with one task for a while. */
const WORKER_SILENCE_MS = 120_000;

/** What was read from one agent's state. */
interface Reading {
  openTasks: number;
  tasks: TaskSummary[];
  waitingApprovals: number;
  approvals: Approval[];
  worker: WorkerSigns;
  warnings: Warning[];
  /** Why nothing could be read. */
  problem?: string;
}

const NOTHING: Reading = {
  openTasks: 0,
  tasks: [],
  waitingApprovals: 0,
  approvals: [],
  worker: { isListening: false, submitted: 0 },
  warnings: [],
};

function total<T>(items: readonly T[], count: (item: T) => number): number {
  return items.reduce((sum, item) => sum + count(item), 0);
}

async function read(agent: Agent, name: string): Promise<Reading> {
  const { database, events } = agent.state;
  const counts = await countTasks(database, OPEN_STATES);
  const { tasks, total: openTasks } = await tasksAt(agent, name, { states: OPEN_STATES, limit: SHOWN.tasks });
  const approvals = await approvalsAt(agent, name);
  const isListening = events?.wasReadWithin(WORKER_SILENCE_MS) || (database.isShared ? undefined : false);
  return {
    openTasks,
    tasks,
    waitingApprovals: approvals.length,
    approvals: mostUrgent(approvals, SHOWN.approvals),
    worker: {
      isListening,
      submitted: total(counts, ({ state, count }) => (state === "TASK_STATE_SUBMITTED" ? count : 0)),
    },
    warnings: (await agentWarnings(agent)).map((warning) => ({ ...warning, agent: name })),
  };
}

/** Makes overviews of the site. It remembers what it need not look at again for the next one. */
export class Observer {
  /** How long the last overview took to read the agents' state. */
  readingMs = 0;
  readonly #readings = new WeakMap<RegisteredAgent, Reading & { at: number }>();
  readonly #probes: HandlerProbes;

  constructor(private readonly site: AdminSite) {
    this.#probes = new HandlerProbes(site.services.clock);
  }

  async overview(): Promise<Overview> {
    const { site } = this;
    const { clock } = site.services;
    const began = clock.elapsed();
    const readings = new Map<RegisteredAgent, Reading>();
    for (const entry of site.agents.list()) readings.set(entry, await this.#reading(entry));
    this.readingMs = clock.elapsed() - began;
    await this.#probes.update([...readings.keys()].flatMap(({ config }) => (config && handlerUrlOf(config)) ?? []));

    const agents = [...readings].map(([entry, reading]) => this.#statusOf(entry, reading));
    const all = [...readings.values()];
    const suspended = site.policy()?.suspended;
    return {
      status: {
        version: VERSION,
        pid: process.pid,
        started_at: new Date(site.started.at).toISOString(),
        uptime_seconds: Math.floor((clock.elapsed() - site.started.elapsed) / 1000),
        url: site.config().a2a?.public_base_url,
        storage: site.agents.first.agent?.state.database.isShared ? "postgresql" : "sqlite",
        suspended: suspended && { at: suspended.at, reason: suspended.reason },
        calls_in_flight: total(agents, (agent) => agent.calls_in_flight),
        open_tasks: total(agents, (agent) => agent.open_tasks),
        waiting_approvals: total(agents, (agent) => agent.waiting_approvals),
        agents,
        warnings: [...siteWarnings(site), ...all.flatMap(({ warnings }) => warnings)],
      },
      tasks: newestFirst(
        all.flatMap(({ tasks }) => tasks),
        SHOWN.tasks,
      ),
      approvals: mostUrgent(
        all.flatMap(({ approvals }) => approvals),
        SHOWN.approvals,
      ),
    };
  }

  async #reading(entry: RegisteredAgent): Promise<Reading> {
    const at = this.site.services.clock.elapsed();
    const earlier = this.#readings.get(entry);
    if (earlier && !earlier.problem && !entry.agent && at - earlier.at < CLOSED_READING_MS) return earlier;
    const reading = await readAgent(entry, (agent) => read(agent, entry.name)).then(
      (found) => found ?? NOTHING,
      (error: unknown): Reading => ({ ...NOTHING, problem: entry.problem ?? messageOf(error) }),
    );
    this.#readings.set(entry, { ...reading, at });
    await nextLoopIteration();
    return reading;
  }

  #statusOf(entry: RegisteredAgent, reading: Reading): AgentStatus {
    const { name, config, services } = entry;
    return {
      name,
      spiffe_id: config?.agent.spiffe_id,
      profile: config && (config.a2a?.profile ?? "native"),
      ...this.#healthOf(entry, reading),
      // A worker that waits for events is not a call that anyone made.
      calls_in_flight: [...services.calls.active].filter(({ route }) => route !== "control").length,
      open_tasks: reading.openTasks,
      waiting_approvals: reading.waitingApprovals,
    };
  }

  #healthOf({ id, config }: RegisteredAgent, { problem, worker }: Reading): Health {
    const policy = this.site.policy();
    if (problem || !config) return { health: "failing", detail: problem ?? "its settings cannot be used" };
    if (!policy) return { health: "failing", detail: "the policy cannot be read" };
    const suspension = policy.suspended ?? policy.suspended_agents.find(({ agent }) => agent === id);
    // The site's own reason is given once, above the agents.
    if (suspension)
      return { health: "suspended", detail: (!policy.suspended && suspension.reason) || "every call is refused" };
    const url = handlerUrlOf(config);
    const probed = url ? this.#probes.of(url) : undefined;
    return (
      probed ?? (config.a2a ? workerHealth(worker) : { health: "ok", detail: "it has no handler, and only sends" })
    );
  }
}
