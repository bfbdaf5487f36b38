import type { Clock } from "../lib/clock.ts";
import { Continuations } from "../store/continuations.ts";
import { MemoryRateCounts } from "../store/rate-counts.ts";
import type { Held } from "../store/usage.ts";

/**
 * What an agent holds that is not in its databases. It outlasts them, so that closing an idle agent resets no rate
 * limit and forgets no authority.
 */
export class MemoryState {
  readonly rateCounts: MemoryRateCounts;

  #continuations: Continuations | undefined;

  constructor(private readonly clock: Clock) {
    this.rateCounts = new MemoryRateCounts(clock);
  }

  /** The scratch store, which is made at `path` when it is first asked for. */
  continuations(path: string): Continuations {
    this.#continuations ??= new Continuations(path, this.clock);
    return this.#continuations;
  }

  /** The bytes that each organization has in the scratch store. */
  keptAuthority(): Held[] {
    return this.#continuations?.held() ?? [];
  }

  close(): void {
    this.#continuations?.close();
  }
}
