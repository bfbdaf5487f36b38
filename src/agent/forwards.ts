import { queueForward } from "../api/native/forward.ts";
import { ForwardSender } from "../api/native/forward-sender.ts";
import type { VerifiedGrant } from "../authority/verifier.ts";
import type { ForwardQueue } from "../backends/native/backend.ts";
import type { Branch } from "../backends/native/decision.ts";
import { LeasedJobs } from "../egress/leased-jobs.ts";
import { DAY_MS } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Agent } from "./agent.ts";

const MAX_FORWARDS = 4096;
/** State that is only in memory has 64 MiB for everything. */
const MAX_BYTES = { onDisk: 64 * 1024 * 1024, inMemory: 16 * 1024 * 1024 };
const COUNT_EVERY_MS = 1000;

/** An agent's native forwards, from their acknowledgement to their end. */
export class Forwards implements ForwardQueue {
  /** What the store holds, of all replicas. It is read every second, and forwards that were added here since are included. */
  totals = { count: 0, bytes: 0 };
  readonly limits: { count: number; bytes: number };
  readonly #sender: ForwardSender;
  readonly #jobs: LeasedJobs;
  #countAt = 0;
  #isDraining = false;
  #starting: Promise<void> = Promise.resolve();
  #nextStart: Promise<void> | undefined;

  constructor(private readonly agent: Agent) {
    const { state, host } = agent;
    this.limits = { count: MAX_FORWARDS, bytes: MAX_BYTES[state.isDurable ? "onDisk" : "inMemory"] };
    const countSoon = (): void => {
      this.#countAt = 0;
    };
    this.#sender = new ForwardSender(
      state.forwards,
      () => agent.snapshot.api.agent,
      host.calls,
      host.clockRecord.time,
      countSoon,
    );
    this.#jobs = new LeasedJobs(this.#sender, host.clock, host.log);
  }

  assertRoom(): void {
    if (this.totals.count < this.limits.count && this.totals.bytes < this.limits.bytes) return;
    throw new Refusal("ERR_A2A_OVERLOADED", "too many forwards are under way", {
      retryAfterSeconds: 1,
      undelivered: true,
    });
  }

  async add(received: VerifiedGrant, branches: readonly Branch[], trace: Record<string, string>): Promise<void> {
    const { snapshot, host, state } = this.agent;
    const queue = async (branch: Branch): Promise<void> => {
      if (!(await queueForward(snapshot.api.agent, host.calls, state.forwards, received, branch, trace))) return;
      this.totals.count++;
      this.totals.bytes += branch.operation.bytes.length;
    };
    await Promise.all(branches.map(queue));
    // They are stored, so if they cannot be started now, a later tick starts them.
    await this.#startDue().catch(() => {});
  }

  /** Starts the attempts that are due. `readPolicy` runs first, so that a peer that was just blocked gets none. */
  async tick(readPolicy: () => unknown): Promise<void> {
    const { snapshot, state, host } = this.agent;
    if (host.clock.elapsed() >= this.#countAt) {
      this.#countAt = host.clock.elapsed() + COUNT_EVERY_MS;
      this.totals = await state.forwards.totals();
      // An agent without native delivery is looked at only until what it stored earlier has ended.
      if (!snapshot.config.sidecar.agent_invoke_url && this.totals.count === 0) this.#countAt += 60 * COUNT_EVERY_MS;
    }
    if (this.totals.count === 0) return;
    await readPolicy();
    await (this.#isDraining ? this.#jobs.renew() : this.#startDue());
  }

  /** While the sidecar stops, forwards that wait do not keep it running. */
  drain(): void {
    this.#isDraining = true;
  }

  /** Call this before the state is closed. Forwards that are only in memory cannot outlast it, so they are audited as failed. */
  async stop(): Promise<void> {
    const { state, host } = this.agent;
    await this.#jobs.stop();
    if (state.isDurable) return;
    const lost = new Refusal("ERR_SHUTTING_DOWN", "without sidecar.state_dir, a forward that waits is not kept");
    const all = await state.forwards.leases.take(host.clock.now() + 2 * DAY_MS, 2 * MAX_FORWARDS, 2 * MAX_FORWARDS, []);
    await Promise.all(all.map((lease) => this.#sender.run(lease, new Lifetime(host.clock), lost)));
  }

  /** One look at the store runs at a time, and all who ask meanwhile share the next. */
  #startDue(): Promise<void> {
    this.#nextStart ??= this.#starting.then(() => {
      this.#nextStart = undefined;
      const started = this.#jobs.tick();
      this.#starting = started.catch(() => {});
      return started;
    });
    return this.#nextStart;
  }
}
