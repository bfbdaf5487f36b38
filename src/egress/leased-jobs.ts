import type { Clock } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import { ROW_LEASE_MS, type RowLease, type RowLeases } from "../store/row-leases.ts";
import type { Log } from "../telemetry/log.ts";

const RENEW_MS = ROW_LEASE_MS / 4;
/** A job that cannot renew its lease stops this long before another replica may take over. */
const MARGIN_MS = 2000;

export interface JobKind {
  /** What the jobs do, for the log. */
  name: string;
  leases: RowLeases;
  atOnce: number;
  /** Keeps one caller's slow jobs from delaying those of the others. */
  atOncePerOwner: number;
  /** Works on one row, and then gives its lease up. It must stop when `lifetime` ends. */
  run(lease: RowLease, lifetime: Lifetime): Promise<void>;
}

interface Job {
  lifetime: Lifetime;
  renewAt: number;
  done: Promise<void>;
}

/** Runs a job for each row that is due, and keeps the row's lease for as long as the job lasts. */
export class LeasedJobs {
  readonly #running = new Map<RowLease, Job>();
  #isStopped = false;

  constructor(
    private readonly kind: JobKind,
    private readonly clock: Clock,
    private readonly log: Log,
  ) {}

  /** Renews the leases that are held, and starts the jobs that there is room for. */
  async tick(): Promise<void> {
    const { leases, atOnce, atOncePerOwner } = this.kind;
    await this.renew();
    const room = atOnce - this.#running.size;
    if (room <= 0 || this.#isStopped) return;
    const askedAt = this.clock.elapsed();
    for (const lease of await leases.take(this.clock.now(), room, atOncePerOwner, [...this.#running.keys()])) {
      const lifetime = this.#extend(new Lifetime(this.clock), askedAt);
      if (this.#isStopped) lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
      this.#running.set(lease, { lifetime, renewAt: askedAt + RENEW_MS, done: this.#run(lease, lifetime) });
    }
  }

  /** Renews the leases that are held, and starts nothing. */
  async renew(): Promise<void> {
    await Promise.all([...this.#running].map(([lease, job]) => this.#renew(lease, job)));
  }

  /** Ends the jobs, which lets each give its lease up for the next process. */
  async stop(): Promise<void> {
    this.#isStopped = true;
    for (const { lifetime } of this.#running.values()) lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
    await Promise.all([...this.#running.values()].map(({ done }) => done));
  }

  async #run(lease: RowLease, lifetime: Lifetime): Promise<void> {
    await this.kind.run(lease, lifetime).catch((error: unknown) => {
      this.log.error(`${this.kind.name} failed, and will be tried again`, { cause: messageOf(error) });
    });
    lifetime.end(new Error("the job is done"));
    this.#running.delete(lease);
  }

  async #renew(lease: RowLease, job: Job): Promise<void> {
    const askedAt = this.clock.elapsed();
    if (askedAt < job.renewAt) return;
    job.renewAt = askedAt + RENEW_MS;
    const isHeld = await this.kind.leases.renew(lease, this.clock.now());
    if (!isHeld) job.lifetime.end(new Error("the lease was lost"));
    else if (!job.lifetime.reason) this.#extend(job.lifetime, askedAt);
  }

  #extend(lifetime: Lifetime, leasedAt: number): Lifetime {
    const leftMs = leasedAt + ROW_LEASE_MS - MARGIN_MS - this.clock.elapsed();
    return lifetime.endAfter(leftMs, () => new Error("the lease could not be renewed"));
  }
}

/** Runs one step of a job under a deadline of its own. The step's connections are closed when it is over. */
export async function withinJob<T>(
  job: Lifetime,
  clock: Clock,
  timeoutMs: number,
  step: (lifetime: Lifetime) => Promise<T>,
): Promise<T> {
  const lifetime = new Lifetime(clock).endAfter(timeoutMs, () => new Refusal("ERR_AGENT_TIMEOUT"));
  const forget = job.onEnd((reason) => lifetime.end(reason));
  try {
    return await step(lifetime);
  } finally {
    forget();
    lifetime.end(new Error("the step is done"));
  }
}
