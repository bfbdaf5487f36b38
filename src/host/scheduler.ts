import { messageOf, Refusal } from "../lib/errors.ts";
import type { Log } from "../telemetry/log.ts";

/** Work that repeats in the background. A run never overlaps the one before, and a failure is logged once. */
export class Scheduler {
  readonly #timers = new Set<ReturnType<typeof setTimeout>>();
  #stopped = false;

  constructor(private readonly log: Log) {}

  every(ms: number, name: string, work: () => unknown): void {
    let lastFailure: string | undefined;
    const schedule = (): void => {
      if (this.#stopped) return;
      const timer = setTimeout(async () => {
        this.#timers.delete(timer);
        try {
          await work();
          lastFailure = undefined;
        } catch (error) {
          const cause = messageOf(error instanceof Refusal ? (error.cause ?? error) : error);
          if (cause !== lastFailure && !this.#stopped)
            this.log.error(`${name} failed, and will be tried again`, { cause });
          lastFailure = cause;
        }
        schedule();
      }, ms);
      this.#timers.add(timer);
    };
    schedule();
  }

  stop(): void {
    this.#stopped = true;
    for (const timer of this.#timers) clearTimeout(timer);
  }
}
