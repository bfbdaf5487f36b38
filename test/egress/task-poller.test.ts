import { expect, test } from "bun:test";
import { RemoteTaskPoller } from "../../src/egress/task-poller.ts";
import { Lifetime } from "../../src/lib/lifetime.ts";
import type { Destination } from "../../src/peers/destination.ts";
import { EventLog } from "../../src/store/events.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { Store } from "../../src/store/sqlite/database.ts";
import { Log } from "../../src/telemetry/log.ts";
import { TestClock } from "../support/clock.ts";
import { taskIn } from "../support/task-agent.ts";

test("the task after the 10,000th is reported as not followed", async () => {
  const [store, clock] = [Store.inMemory(64 * 1024 * 1024), new TestClock()];
  const events = new EventLog(store, new RetentionClock(clock, 0));
  const poller = new RemoteTaskPoller(store, events, () => expect.unreachable(), {
    clock,
    log: new Log("warn", clock, console.error),
  });
  const destination = { name: "shop", kind: "outside" } as Destination;
  const tasks = Array.from({ length: 10_001 }, () => taskIn("WORKING"));
  await Promise.all(tasks.map((task) => poller.saw(destination, undefined, { task })));
  expect(JSON.parse(await events.read(undefined, new Lifetime())).events).toMatchObject([
    { payload: { taskId: tasks.at(-1).id, reason: "too_many_followed" } },
  ]);
  await store.close();
});
