import type { Clock } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Log } from "../telemetry/log.ts";

/** Work that repeats in the background. A run never overlaps the one before, and a failure is logged once. */
export class Scheduler {
  readonly #lifetime: Lifetime;

  constructor(
    private readonly log: Log,
    clock: Clock,
  ) {
    this.#lifetime = new Lifetime(clock);
  }

  every(ms: number, name: string, work: () => unknown): void {
    void this.#repeat(ms, name, work);
  }

  stop(): void {
    this.#lifetime.end(new Error("the scheduler has stopped"));
  }

  async #repeat(ms: number, name: string, work: () => unknown): Promise<void> {
    for (let lastFailure: string | undefined; ; ) {
      try {
        await this.#lifetime.sleep(ms);
        await work();
        lastFailure = undefined;
      } catch (error) {
        if (this.#lifetime.reason) return;
        const cause = messageOf(error instanceof Refusal ? (error.cause ?? error) : error);
        if (cause !== lastFailure) this.log.error(`${name} failed, and will be tried again`, { cause });
        lastFailure = cause;
      }
    }
  }
}
