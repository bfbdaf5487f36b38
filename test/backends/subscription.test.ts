import { expect, test } from "bun:test";
import { Subscriptions } from "../../src/backends/hosted/subscription.ts";
import { Lifetime } from "../../src/lib/lifetime.ts";
import { updateOf } from "../support/task-agent.ts";

test("a reader that falls far behind gets what was queued, in order, and then an error instead of a gap", async () => {
  const subscriptions = new Subscriptions();
  const [subscription, end] = subscriptions.add("task");
  const updates = Array.from({ length: 300 }, (_, id) => updateOf({ id }, "WORKING"));
  for (const update of updates) subscription.push([update]);
  const lifetime = new Lifetime();
  for (const update of updates.slice(0, 256)) expect(await subscription.next(lifetime)).toBe(update);
  subscription.push(updates.slice(-1));
  await expect(subscription.next(lifetime)).rejects.toThrow("subscribe again");
  end();
  expect([...subscriptions.of("task")]).toEqual([]);
});
