import type { Result } from "../../a2a/reply.ts";
import { RpcError } from "../../a2a/rpc.ts";
import type { Lifetime } from "../../lib/lifetime.ts";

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

  /** Makes the reader fail once it has read what is queued, because later updates are no longer known. */
  fallBehind(): void {
    this.#overflowed = true;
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

/** Who is listening to which task. */
export class Subscriptions {
  readonly #byTask = new Map<string, Set<Subscription>>();

  /** Returns the subscription and the function that ends it. */
  add(taskId: string): [Subscription, () => void] {
    const subscription = new Subscription();
    const all = this.#byTask.get(taskId) ?? new Set();
    this.#byTask.set(taskId, all.add(subscription));
    return [subscription, () => all.delete(subscription) && all.size === 0 && this.#byTask.delete(taskId)];
  }

  of(taskId: string): Iterable<Subscription> {
    return this.#byTask.get(taskId) ?? [];
  }
}
