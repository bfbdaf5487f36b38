import type { Calls } from "../api/calls.ts";
import type { Audit } from "../audit/audit.ts";
import type { ProviderKeys } from "../authn/provider-keys.ts";
import type { TrustedRelay } from "../authority/trusted-relays.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { Revocation } from "../authz/revocation.ts";
import type { FinishedTasks } from "../backends/proxy/finished-tasks.ts";
import { cancelRevokedTasks } from "../backends/revoked-tasks.ts";
import type { Siblings } from "../config/destinations.ts";
import type { Config } from "../config/load.ts";
import type { StatePaths } from "../config/state-paths.ts";
import type { ExternalAgents } from "../egress/external-agents.ts";
import type { LeasedJobs } from "../egress/leased-jobs.ts";
import type { HttpClient } from "../http/client.ts";
import type { Trust } from "../identity/trust.ts";
import { type Clock, sleep } from "../lib/clock.ts";
import type { Refusal } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import { ConcurrencyLimit } from "../limits/concurrency.ts";
import type { DiskLimit } from "../limits/disk.ts";
import type { MemoryLimit } from "../limits/memory.ts";
import { MemoryQueue } from "../limits/memory-queue.ts";
import type { PreAuthBodyLimit } from "../limits/pre-auth-bodies.ts";
import type { UsageMonitor } from "../limits/usage.ts";
import type { ClockRecord } from "../store/clock-record.ts";
import type { Release } from "../store/leases.ts";
import type { Policy } from "../store/policy-schema.ts";
import type { PolicyStore } from "../store/policy-store.ts";
import type { SiteDatabase } from "../store/postgres/site.ts";
import type { Log } from "../telemetry/log.ts";
import { Forwards } from "./forwards.ts";
import type { ReadPolicy } from "./jobs.ts";
import type { MemoryState } from "./memory-state.ts";
import { pushJobsOf } from "./push.ts";
import { type AgentSnapshot, buildSnapshot } from "./snapshot.ts";
import { type AgentState, openState } from "./state.ts";

const RETRY_CANCEL_MS = 60_000;
const CLOSE_WAIT_MS = 5000;

/** What the process gives to every agent in it. */
export interface HostServices {
  clock: Clock;
  log: Log;
  audit: Audit;
  calls: Calls;
  http: HttpClient;
  trust: Trust;
  external: ExternalAgents;
  providerKeys: ProviderKeys;
  memory: MemoryLimit;
  memoryState: MemoryState;
  preAuthBodies: PreAuthBodyLimit;
  finishedTasks: FinishedTasks;
  disk: DiskLimit;
  /** How full this agent's limits are, and how full those are that all agents share. */
  usage: UsageMonitor;
  siteUsage: UsageMonitor;
  /** Undefined for a site that keeps its state in SQLite. */
  database: SiteDatabase | undefined;
  /** Undefined for a sidecar without a state folder. */
  policyStore: PolicyStore | undefined;
  /** From `--trusted-relay`. */
  trustedRelays: readonly TrustedRelay[];
  /** From `--shared-contexts`. */
  sharedContexts: boolean;
  siblings: Siblings;
  clockRecord: ClockRecord;
  /** When the host took the site's lock, in Unix seconds. Undefined until the first agent is open. */
  servedSince(): number | undefined;
}

/** One agent: its stores, the counters that outlast a reload, and its current snapshot. */
export class Agent {
  readonly revocation = new Revocation();
  readonly ownRequests = new MemoryQueue();

  readonly slots = { a2a: new ConcurrencyLimit(), native: new ConcurrencyLimit() };
  readonly forwards: Forwards;
  snapshot: AgentSnapshot;
  #checked: [AgentSnapshot, trustGeneration: number] | undefined;
  /** When open tasks are next compared with the policy, as a reading of `Clock.elapsed`. */
  #cancelAt = 0;
  readonly #pushJobs: LeasedJobs[];

  private constructor(
    readonly host: HostServices,
    readonly state: AgentState,
    config: Config,
    policy: Policy | undefined,
  ) {
    this.#pushJobs = pushJobsOf(this);
    this.forwards = new Forwards(this);
    this.snapshot = buildSnapshot(this, config, policy, undefined);
  }

  /** Throws `OperatorError` if its state cannot be opened. */
  static async open(host: HostServices, config: Config, policy: Policy | undefined, paths: StatePaths): Promise<Agent> {
    let agent: Agent | undefined;
    const current = {
      config: () => agent?.snapshot.config ?? config,
      context: () => (agent as Agent).snapshot.api.agent,
      servedSince: host.servedSince(),
    };
    agent = new Agent(host, await openState(current, paths, host), config, policy);
    await Promise.all([agent.state.hosted?.tasks.recover(), agent.state.valkey?.start()]);
    return agent;
  }

  /** Builds the snapshot for a new configuration or policy, which may throw. Nothing changes until it is assigned. */
  prepare(config: Config, policy: Policy | undefined): AgentSnapshot {
    return buildSnapshot(this, config, policy, this.snapshot);
  }

  /** Closes its stores. With `reason`, its calls and handler runs are ended first, and get a moment to record that. */
  async close(reason?: Refusal): Promise<void> {
    const { calls, clock } = this.host;
    const runs = this.state.hosted?.runs.active ?? new Map<string, Lifetime>();
    const deadline = clock.elapsed() + CLOSE_WAIT_MS;
    while (reason && calls.active.size + runs.size > 0 && clock.elapsed() < deadline) {
      for (const call of calls.active) call.lifetime.end(reason);
      for (const run of runs.values()) run.end(reason);
      await sleep(clock, 10);
    }
    await this.stopJobs();
    await this.state.close();
  }

  /** Ends the calls that may no longer go on, if the snapshot or the trust has changed. */
  endRevokedCalls(): void {
    const { snapshot, host } = this;
    if (this.#checked?.[0] === snapshot && this.#checked[1] === host.trust.generation) return;
    this.#checked = [snapshot, host.trust.generation];
    this.#cancelAt = 0;
    const calls = this.revocation.recheck(snapshot.api.agent.authorizer);
    if (calls > 0) host.log.info("calls were ended, as their access was withdrawn", { calls });
  }

  /** Starts the push work that is due. `readPolicy` runs first, so that a caller that has just lost access gets none. */
  async runPushJobs(readPolicy: () => unknown): Promise<void> {
    if (!this.snapshot.api.agent.pushSettings) return;
    await readPolicy();
    for (const jobs of this.#pushJobs) await jobs.tick();
  }

  /** Call this before the state is closed. */
  async stopJobs(): Promise<void> {
    await Promise.all([...this.#pushJobs, this.forwards].map((jobs) => jobs.stop()));
  }

  /** Cancels the open tasks of callers that lost access. What the agent would not cancel is tried again later. */
  async cancelRevokedTasks(readPolicy: ReadPolicy): Promise<void> {
    const {
      agent: { authorizer, ownership, rules, audit, clock },
      a2a,
    } = this.snapshot.api;
    if (!a2a || !rules.capabilities.openTasks || !authorizer.endsRefusedTasks || clock.elapsed() < this.#cancelAt)
      return;
    this.#cancelAt = clock.elapsed() + RETRY_CANCEL_MS;
    let release: Release | undefined;
    let isDone = false;
    try {
      // One replica at a time, so that the agent is asked to cancel each task once.
      release = await this.state.leases.tryAcquire("revoked tasks");
      const newest = async (): Promise<Authorizer> => {
        await readPolicy({ isStrict: true });
        return this.snapshot.api.agent.authorizer;
      };
      const report = release ? await cancelRevokedTasks({ authorizer, newest }, ownership, a2a.backend) : [];
      isDone = release !== undefined;
      if (report.length > 0) await audit.record(...report);
    } finally {
      release?.();
      if (!isDone) this.#cancelAt = Math.min(this.#cancelAt, clock.elapsed() + 1000);
    }
  }
}
