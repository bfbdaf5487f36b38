import type { Result } from "../../a2a/reply.ts";
import { RpcError } from "../../a2a/rpc.ts";
import type { Lifetime } from "../../lifetime.ts";

const MAX_QUEUED_UPDATES = 256;

/** The updates of one task for one reader, in order. A reader that falls far behind fails visibly and skips nothing. */
export class Subscription {
  #queue: Result[] = [];
  #wake: (() => void) | undefined;
  #overflowed = false;

  push(updates: readonly Result[]): void {
    this.#overflowed ||= this.#queue.length >= MAX_QUEUED_UPDATES;
    if (!this.#overflowed) this.#queue.push(...updates);
    this.#wake?.();
  }

  async next(lifetime: Lifetime): Promise<Result> {
    for (;;) {
      const update = this.#queue.shift();
      if (update) return update;
      if (this.#overflowed)
        throw new RpcError("UNSUPPORTED_OPERATION", "The stream was read too slowly; subscribe again");
      await lifetime.race(new Promise<void>((resolve) => (this.#wake = resolve)));
    }
  }
}
