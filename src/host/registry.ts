import { statSync } from "node:fs";
import { join } from "node:path";
import type { Agent } from "../agent/agent.ts";
import { AGENT_JOBS, type ReadPolicy } from "../agent/jobs.ts";
import { measureUsage } from "../agent/usage.ts";
import { PolicyIndex } from "../authz/policy-index.ts";
import type { Config } from "../config/load.ts";
import { agentStateFolder } from "../config/state-paths.ts";
import { Refusal } from "../lib/errors.ts";
import { nextLoopIteration } from "../lib/event-loop.ts";
import { MemoryLimit } from "../limits/memory.ts";
import { type AddedAgent, FIRST_AGENT } from "../store/policy-agents.ts";
import { RegisteredAgent, type SiteContext } from "./registered-agent.ts";
import type { Scheduler } from "./scheduler.ts";

/** An agent without requests is still looked at this often, for work that is due and for state to forget. */
const VISIT_EVERY_MS = 600_000;
const VISIT_TICK_MS = 200;
const LARGE_STATE_BYTES = 8 * 1024 * 1024;
/** All agents together may hold this many times what one may, so that a flood of calls to one leaves room for the rest. */
const SITE_MEMORY_SCALE = 4;

/** Every agent of the site, by id. The policy says which there are. */
export class AgentRegistry {
  readonly first: RegisteredAgent;
  readonly #site: SiteContext;
  readonly #added = new Map<string, RegisteredAgent>();
  /** The agents that are visited as soon as possible: all of them after a start or a reload, and each new one. */
  readonly #unvisited = new Set<RegisteredAgent>();
  readonly #retiring = new Set<Promise<void>>();
  #round: RegisteredAgent[] = [];
  #nextVisitAt = 0;

  constructor(site: Pick<SiteContext, "services" | "config" | "policy">) {
    const largestBody = (): number => Math.max(0, ...this.opened().map(({ host }) => host.memory.bodyBytes()));
    this.#site = {
      ...site,
      memory: new MemoryLimit(largestBody, undefined, SITE_MEMORY_SCALE),
      active: new Set(),
      opened: new Set(),
    };
    this.first = new RegisteredAgent(this.#site, undefined);
  }

  /** Bounds the bodies of all agents together. */
  get memory(): MemoryLimit {
    return this.#site.memory;
  }

  /** Every agent, with the first one first. Listing them opens none. */
  list(): RegisteredAgent[] {
    return [this.first, ...this.#added.values()];
  }

  /** The agent with this id, or with this name as people give it. */
  get(idOrName: string): RegisteredAgent | undefined {
    return this.added(idOrName) ?? (idOrName === FIRST_AGENT || idOrName === this.first.name ? this.first : undefined);
  }

  /** The agent that is served under `/agents/NAME`. */
  added(name: string): RegisteredAgent | undefined {
    return this.#added.get(name);
  }

  /** The agents whose stores are open. No other has a call in progress. */
  opened(): Agent[] {
    return [...this.#site.opened].flatMap((entry) => entry.agent ?? []);
  }

  /** The other ends of the connections that carry a verified caller's call. */
  remotes(): Bun.SocketAddress[] {
    const calls = this.opened().flatMap(({ host }) => [...host.calls.active]);
    return calls.flatMap((call) => (call.isAnonymous ? [] : (call.remote?.() ?? [])));
  }

  /** An agent's files are checked for damage when it is first opened. For large ones, that must not hold up calls. */
  async checkLargeStates(): Promise<void> {
    const { state_dir: stateDir } = this.#site.config().sidecar;
    if (!stateDir || this.#site.services.database) return;
    for (const [name, entry] of this.#added) {
      const sizes = ["working.sqlite", "outcomes.sqlite"].map(
        (file) => statSync(join(agentStateFolder(stateDir, name), file), { throwIfNoEntry: false })?.size ?? 0,
      );
      // A failure is logged, and makes only this agent unavailable.
      if (Math.max(...sizes) > LARGE_STATE_BYTES) await entry.hold(async () => {}).catch(() => {});
    }
  }

  /** The configurations of the added agents that have been read so far. */
  loadedConfigs(): Config[] {
    return [...this.#added.values()].flatMap((entry) => entry.loadedConfig ?? []);
  }

  counts(): Record<"open" | "closed" | "unavailable", number> {
    const [all, open] = [this.list(), this.#site.opened.size];
    const unavailable = all.filter((entry) => entry.problem && !entry.agent).length;
    return { open, closed: all.length - open - unavailable, unavailable };
  }

  /** Takes up a change of the policy or the configuration. An agent with nothing to do does so when it is next used. */
  update(): void {
    const policy = this.#site.policy();
    if (policy) this.#setAgents(PolicyIndex.of(policy).agents);
    this.refreshActive();
  }

  /** Ends the calls whose access was withdrawn by the policy or the trust. */
  refreshActive(): void {
    for (const entry of this.#site.active) entry.refresh();
  }

  /** Reads every agent's file again. */
  reread(): void {
    for (const entry of this.#added.values()) {
      entry.reread();
      this.#unvisited.add(entry);
    }
  }

  /** Starts the background work of all agents, with one timer for each job however many agents there are. */
  schedule(scheduler: Scheduler, readPolicy: ReadPolicy): void {
    const { active, opened } = this.#site;
    for (const { everyMs, name, run } of AGENT_JOBS)
      scheduler.everyFor(everyMs, name, active, ({ agent }) => agent && run(agent, readPolicy));
    scheduler.everyFor(1000, "taking up changed certificates and keys", active, (entry) => entry.takeUpChangedFiles());
    scheduler.everyFor(2000, "closing idle agents", opened, (entry) => entry.rest());
    scheduler.every(VISIT_TICK_MS, "looking for the work of idle agents", () => this.#visitDue());
  }

  async close(): Promise<void> {
    this.#unvisited.clear();
    await Promise.all([...this.list().map((entry) => entry.retire()), ...this.#retiring]);
  }

  #setAgents(agents: ReadonlyMap<string, AddedAgent>): void {
    for (const [name, entry] of this.#added) {
      if (agents.has(name)) continue;
      this.#added.delete(name);
      this.#unvisited.delete(entry);
      // Its calls are ended as calls that lost access, before its stores close.
      entry.refresh();
      const retired = entry.retire(new Refusal("ERR_ACCESS_DENIED", "worker"));
      this.#retiring.add(retired);
      void retired.finally(() => this.#retiring.delete(retired));
    }
    for (const [name, added] of agents) {
      if (this.#added.has(name)) continue;
      const entry = new RegisteredAgent(this.#site, added);
      this.#added.set(name, entry);
      this.#unvisited.add(entry);
    }
  }

  /** Visits the agents that wait for it, and otherwise all agents in turn, evenly spread over time. */
  async #visitDue(): Promise<void> {
    const { clock } = this.#site.services;

    if (this.#added.size > 0 && clock.elapsed() >= this.#nextVisitAt) {
      this.#nextVisitAt = clock.elapsed() + VISIT_EVERY_MS / this.#added.size;
      if (this.#round.length === 0) this.#round = [...this.#added.values()];
      this.#unvisited.add(this.#round.pop() as RegisteredAgent);
    }
    // Reading settings is quick, and the directory needs them all, so that comes first. Calls are served in between.
    for (const entry of this.#unvisited) if (entry.config) await nextLoopIteration();
    for (const entry of this.#unvisited) {
      this.#unvisited.delete(entry);
      await this.#visit(entry);
      await nextLoopIteration();
    }
  }

  /** Reads an agent's settings, so that a fault is logged, and makes it active if it has work left from earlier. */
  async #visit(entry: RegisteredAgent): Promise<void> {
    if (!entry.config || !entry.mayHaveState) return;
    if ((await this.#site.services.database?.hasAgent(entry.id)) === false) return;
    const agent = await Promise.resolve(entry.wake()).catch(() => undefined);
    await agent?.state.sweep();
    if (agent) await measureUsage(agent);
    await entry.rest();
  }
}
