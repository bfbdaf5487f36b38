import type { Agent } from "./agent.ts";
import { measureUsage, sampleUsage } from "./usage.ts";

/** Brings every active agent up to date with the stored policy. Unless `isStrict`, a very recent reading will do. */
export type ReadPolicy = (options?: { isStrict: boolean }) => unknown;

/** Work that repeats in the background for one agent. */
export interface AgentJob {
  everyMs: number;
  /** What the log calls it if it fails. */
  name: string;
  run(agent: Agent, readPolicy: ReadPolicy): unknown;
}

/**
 * The host runs these for each agent that has had a request lately or that has pending work. A job that must go on
 * without requests, as after a restart, needs `AgentState.hasPendingWork` to report its work.
 */
export const AGENT_JOBS: readonly AgentJob[] = [
  {
    everyMs: 200,
    name: "canceling the tasks of callers that lost access",
    run: (agent, readPolicy) => agent.cancelRevokedTasks(readPolicy),
  },
  {
    everyMs: 1000,
    name: "looking after the handler calls of replicas",
    run: ({ state }) => state.isShared && state.hosted?.runs.reconcile(),
  },
  { everyMs: 100, name: "sending push notifications", run: (agent, readPolicy) => agent.runPushJobs(readPolicy) },
  { everyMs: 100, name: "sending native forwards", run: ({ forwards }, readPolicy) => forwards.tick(readPolicy) },
  { everyMs: 200, name: "checking the limits", run: sampleUsage },
  { everyMs: 10_000, name: "measuring the stores", run: measureUsage },
  { everyMs: 1000, name: "counting stored bytes", run: ({ state }) => state.quota?.save() },
  {
    // What waits in a log needs room in the main file too, and that room must not come out of the disk's reserve.
    everyMs: 500,
    name: "emptying the databases' logs, as the disk is nearly full",
    run: ({ host, state }) => host.disk.isLow && Promise.all(state.sqliteFiles.map((file) => file.emptyLog())),
  },
  { everyMs: 5000, name: "forgetting expired state", run: ({ state }) => state.sweep() },
  { everyMs: 200, name: "denying overdue questions", run: ({ state }) => state.hosted?.tasks.expire() },
  { everyMs: 100, name: "following sent tasks", run: ({ state }) => state.sending?.poller?.tick() },
];
