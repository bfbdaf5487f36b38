import type { Clock } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Log } from "../telemetry/log.ts";

/** Work that repeats in the background. A run never overlaps the one before, and a failure is logged once. */
export class Scheduler {
  readonly #lifetime: Lifetime;

  constructor(
    private readonly log: Log,
    private readonly clock: Clock,
  ) {
    this.#lifetime = new Lifetime(clock);
  }

  every(ms: number, name: string, work: () => unknown): void {
    void this.#repeat(ms, name, work);
  }

  /**
   * Runs `work` for each item that `items` holds at the time, on one timer. Items do not wait for each other, so one
   * whose work hangs delays no other.
   */
  everyFor<T extends { services: { log: Log } }>(
    ms: number,
    name: string,
    items: ReadonlySet<T>,
    work: (item: T) => unknown,
  ): void {
    const running = new Set<T>();
    const lastFailures = new WeakMap<T, string | undefined>();
    const runFor = async (item: T): Promise<void> => {
      running.add(item);
      lastFailures.set(item, await this.#attempt(name, () => work(item), item.services.log, lastFailures.get(item)));
      running.delete(item);
    };
    this.every(ms, name, () => {
      for (const item of items) if (!running.has(item)) void runFor(item);
    });
  }

  stop(): void {
    this.#lifetime.end(new Error("the scheduler has stopped"));
  }

  async #repeat(ms: number, name: string, work: () => unknown): Promise<void> {
    const tick = async (): Promise<void> => {
      // Each job runs at whole multiples of its period, so that an idle process wakes once for many jobs.
      const untilNext = ms - (this.clock.elapsed() % ms);
      await this.#lifetime.sleep(untilNext < ms / 10 ? untilNext + ms : untilNext);
      await work();
    };
    let lastFailure: string | undefined;
    while (!this.#lifetime.reason) lastFailure = await this.#attempt(name, tick, this.log, lastFailure);
  }

  /** Resolves to why `work` failed, if it did. That is logged unless it is the same as last time. */
  async #attempt(name: string, work: () => unknown, log: Log, last: string | undefined): Promise<string | undefined> {
    try {
      await work();
      return undefined;
    } catch (error) {
      const cause = messageOf(error instanceof Refusal ? (error.cause ?? error) : error);
      if (cause !== last && !this.#lifetime.reason) log.error(`${name} failed, and will be tried again`, { cause });
      return cause;
    }
  }
}
