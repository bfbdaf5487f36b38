import { existsSync } from "node:fs";
import { NATIVE_LIMITS } from "../a2a/native.ts";
import { Agent, type HostServices } from "../agent/agent.ts";
import { MemoryState } from "../agent/memory-state.ts";
import {
  type AgentSettings,
  agentConfig,
  agentNameOf,
  agentSource,
  loadAgentSettings,
} from "../config/agent-config.ts";
import type { Config } from "../config/load.ts";
import type { ConfigSource } from "../config/source.ts";
import { agentStateFolder, type StatePaths, statePathsOf } from "../config/state-paths.ts";
import { messageOf, OperatorError, Refusal } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { MemoryLimit } from "../limits/memory.ts";
import { UsageMonitor } from "../limits/usage.ts";
import type { Inventory } from "../store/inventory.ts";
import { type AddedAgent, FIRST_AGENT } from "../store/policy-agents.ts";
import type { Policy } from "../store/policy-schema.ts";
import { openKeptState } from "./kept-state.ts";
import { checkCredentials, restartOnlyChanges } from "./reload.ts";

/** An agent stays open this long after its last request. Opening it again takes a few milliseconds. */
const OPEN_MS = 10_000;
/** It gets background work at least this long after its last request, which may not have become a call yet. */
const MIN_ACTIVE_MS = 1000;
/** An agent whose settings or state could not be used is not tried again sooner than this. */
const RETRY_MS = 1000;

/** The services that all agents share. */
export type SiteServices = Omit<HostServices, "memory" | "memoryState" | "usage"> & {
  /** Undefined for a sidecar without a state folder. */
  inventory: Inventory | undefined;
};

/** What the registry gives to each of its agents. */
export interface SiteContext {
  services: SiteServices;
  config(): Config;
  policy(): Policy | undefined;
  /** Bounds the bodies of all agents together. */
  memory: MemoryLimit;
  /** The agents that get background work now. An agent enters at a request, and leaves once it has nothing to do. */
  active: Set<RegisteredAgent>;
  /** The agents whose stores are open. */
  opened: Set<RegisteredAgent>;
}

/**
 * One agent of the site, whether or not it is open. An added agent's files are read when they are first needed, its
 * stores are opened at its first request, and they are closed again once it has nothing to do. The first
 * agent is always open and active.
 */
export class RegisteredAgent {
  /** The host's services, with calls, a log and an audit that name this agent. */
  readonly services: HostServices;
  /** Why the agent cannot be served. Only the operator is told. */
  problem: string | undefined;
  #agent: Agent | undefined;
  #settings: AgentSettings | undefined;
  #config: Config | undefined;
  /** The site configuration that `#config` was made from. */
  #madeFrom: Config | undefined;
  #mustReread = false;
  #triedStamps = "";
  #retryAt = 0;
  #usedAt = Number.NEGATIVE_INFINITY;
  #opening: Promise<Agent> | undefined;
  #closing: Promise<void> | undefined;
  #isRetired = false;
  #holds = 0;

  constructor(
    private readonly site: SiteContext,
    /** Undefined for the first agent. */
    private readonly added: AddedAgent | undefined,
  ) {
    const { services } = site;
    const [log, audit] = [services.log.forAgent(added?.name), services.audit.forAgent(added?.name)];
    const calls = services.calls.forAgent(added?.name, audit, log);
    // Each agent has its own limits, so that a flood of calls to one refuses none to another.
    const limits = {
      memory: new MemoryLimit(
        () => Math.max(this.config?.a2a?.max_request_body_bytes ?? 0, NATIVE_LIMITS.maxBytes),
        site.memory,
      ),
      usage: new UsageMonitor(log, services.clock),
    };
    this.services = { ...services, ...limits, memoryState: new MemoryState(services.clock), log, audit, calls };
  }

  get id(): string {
    return this.added?.name ?? FIRST_AGENT;
  }

  get name(): string {
    return this.added?.name ?? agentNameOf(this.site.config());
  }

  /** The agent, if its stores are open. Looking at it does not keep it open. */
  get agent(): Agent | undefined {
    return this.#agent;
  }

  /** Its configuration, without opening it. Undefined if its settings cannot be used; `problem` then says why. */
  get config(): Config | undefined {
    const site = this.site.config();
    if (!this.added) return site;
    const isRetryDue = !this.#config && this.services.clock.elapsed() >= this.#retryAt;
    if (this.#mustReread || this.#madeFrom !== site || isRetryDue) this.#load(this.added, site);
    return this.#config;
  }

  /** An added agent's configuration as it was last read. Unlike `config`, this never reads a file. */
  get loadedConfig(): Config | undefined {
    return this.#config;
  }

  /** On SQLite, an added agent without a folder was never opened, and so has no task and no work to resume. */
  get mayHaveState(): boolean {
    if (!this.added || this.services.database) return true;
    return existsSync(agentStateFolder(this.site.config().sidecar.state_dir ?? "", this.added.name));
  }

  /** Whether it has a call or a handler run in progress. */
  get isBusy(): boolean {
    const { calls, memory } = this.services;
    // A large reply still holds memory while it is written, after its call has ended.
    return calls.active.size + memory.used + (this.#agent?.state.hosted?.runs.active.size ?? 0) > 0;
  }

  /** Like `isBusy`, but leaves out the calls whose sender is not known yet. */
  get hasVerifiedWork(): boolean {
    const { active } = this.services.calls;
    if (active.size === 0) return this.isBusy;
    return [...active].some((call) => !call.isAnonymous) || Boolean(this.#agent?.state.hosted?.runs.active.size);
  }

  /** The agent, opened if need be and up to date, for a request. Rejects with `ERR_AGENT_UNAVAILABLE`. */
  use(): Agent | Promise<Agent> {
    this.#usedAt = this.services.clock.elapsed();
    return this.wake();
  }

  /** Like `use`, for background work: the agent is closed again as soon as it has nothing to do. */
  wake(): Agent | Promise<Agent> {
    if (!this.site.active.has(this)) this.takeUpChangedFiles();
    const agent = this.refresh();
    if (agent) {
      this.site.active.add(this);
      return agent;
    }
    this.#opening ??= this.#open().finally(() => {
      this.#opening = undefined;
    });
    return this.#opening;
  }

  /** Like `wake`, for work that is not a call. The agent stays open until `work` has ended. */
  async hold<T>(work: (agent: Agent) => Promise<T>): Promise<T> {
    this.#holds++;
    try {
      return await work(await this.wake());
    } finally {
      this.#holds--;
      // Otherwise a look at every agent would have them all open at once. A failure here is met again by the next rest.
      await this.rest().catch(() => {});
    }
  }

  /** Brings an open agent up to date with its settings and the policy, and ends the calls that may not go on. */
  refresh(): Agent | undefined {
    const [agent, config, policy] = [this.#agent, this.config, this.site.policy()];
    if (!agent) return undefined;
    const { snapshot } = agent;
    if (snapshot.config !== config || snapshot.policy !== policy) {
      if (!config || restartOnlyChanges(snapshot.config, config).length > 0) {
        void this.#close(new Refusal("ERR_SHUTTING_DOWN"));
        return undefined;
      }
      agent.snapshot = agent.prepare(config, policy);
    }
    agent.endRevokedCalls();
    return agent;
  }

  /** Makes an added agent read its `agent.yaml` again before it is next used. */
  reread(): void {
    this.#mustReread = true;
  }

  /** Takes up an added agent's renewed certificates and keys. The host watches the site's own. */
  takeUpChangedFiles(): void {
    const settings = this.#settings;
    if (!this.added || !settings) return;
    const stamps = [...settings.files.keys()].map(fileStamp).join();
    if (stamps === [...settings.files.values()].join() || stamps === this.#triedStamps) return;
    this.#triedStamps = stamps;
    this.#load(this.added, this.site.config(), settings.source);
  }

  /** Stops an added agent's background work if it has nothing to do, and closes it if that has been so for a while. */
  async rest(): Promise<void> {
    const [agent, usedAt] = [this.#agent, this.#usedAt];
    if (!agent || !this.added || this.isBusy || this.services.clock.elapsed() - usedAt < MIN_ACTIVE_MS) return;
    if (this.site.active.has(this) && (await agent.state.hasPendingWork())) return;
    if (this.#agent !== agent || this.#usedAt !== usedAt || this.isBusy || this.#holds > 0) return;
    this.site.active.delete(this);
    if (this.services.clock.elapsed() - usedAt >= OPEN_MS) await this.#close();
  }

  /** Closes the agent for good. With `reason`, its calls in progress are ended first. */
  async retire(reason?: Refusal): Promise<void> {
    this.#isRetired = true;
    await this.#opening?.catch(() => {});
    await this.#close(reason);
    this.services.memoryState.close();
  }

  /** Opens the first agent, whose failure stops the start. Throws `OperatorError`. */
  async openAsFirst(paths: StatePaths): Promise<void> {
    await this.#openAt(this.site.config(), paths);
  }

  async #openAt(config: Config, paths: StatePaths): Promise<void> {
    const open = (): Promise<Agent> => Agent.open(this.services, config, this.site.policy(), paths);
    this.#hold(await openKeptState(this.site.services, this.added?.name, paths, open));
  }

  /** A bad file leaves the agent's earlier settings in use, under the site's newest. */
  #load({ name, spiffe_id: id }: AddedAgent, site: Config, source?: ConfigSource): void {
    const { trust, clock, log } = this.services;
    const earlier = this.#config;
    if (source || this.#mustReread || !earlier) {
      try {
        const settings = loadAgentSettings(name, source ?? agentSource(site, name));
        const config = agentConfig(site, settings);
        if (config.agent.spiffe_id !== id) throw new OperatorError(`agent.spiffe_id must stay ${id}. Restore it.`);
        if (earlier) checkCredentials(earlier, config, trust, clock.now());
        this.#settings = settings;
        this.#adopt(site, config);
        return;
      } catch (error) {
        if (!earlier) {
          this.#adopt(site, undefined, error);
          return;
        }
        log.error("the agent's settings were not reloaded, so the old ones stay in use", { cause: messageOf(error) });
      }
    }
    try {
      this.#adopt(site, this.#madeFrom === site ? earlier : agentConfig(site, this.#settings as AgentSettings));
    } catch (error) {
      this.#adopt(site, undefined, error);
    }
  }

  #adopt(site: Config, config: Config | undefined, error?: unknown): void {
    [this.#madeFrom, this.#config, this.#mustReread] = [site, config, false];
    if (!config) this.#fail(error);
    else [this.problem, this.#retryAt] = [undefined, 0];
  }

  #fail(error: unknown): void {
    const { log, clock } = this.services;
    const cause = messageOf(error instanceof Refusal ? (error.cause ?? error) : error);
    if (cause !== this.problem) log.error("the agent cannot be served, and will be tried again", { cause });
    [this.problem, this.#retryAt] = [cause, clock.elapsed() + RETRY_MS];
  }

  async #open(): Promise<Agent> {
    await this.#closing;
    const { config, services } = this;
    const unavailable = (): Refusal => new Refusal("ERR_AGENT_UNAVAILABLE", null, { retryAfterSeconds: 1 });
    if (!config || this.#isRetired || services.clock.elapsed() < this.#retryAt) throw unavailable();
    try {
      await this.#openAt(config, statePathsOf(config, services.clock.now()));
      this.problem = undefined;
    } catch (error) {
      this.#fail(error);
    }
    // The policy or the settings may have changed while the stores were opening.
    const agent = this.refresh();
    if (!agent) throw unavailable();
    return agent;
  }

  #hold(agent: Agent): void {
    this.#agent = agent;
    this.site.opened.add(this);
    this.site.active.add(this);
  }

  async #close(reason?: Refusal): Promise<void> {
    const agent = this.#agent;
    if (agent) {
      this.#agent = undefined;
      this.site.opened.delete(this);
      this.site.active.delete(this);
      this.#closing = agent
        .close(reason)
        .catch((error: unknown) => this.services.log.error("the agent did not close", { cause: messageOf(error) }));
    }
    await this.#closing;
  }
}
