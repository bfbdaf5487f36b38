import { expect, test } from "bun:test";
import { type PollerContext, RemoteTaskPoller } from "../../src/egress/task-poller.ts";
import { nextLoopIteration } from "../../src/lib/event-loop.ts";
import { Lifetime } from "../../src/lib/lifetime.ts";
import type { Destination } from "../../src/peers/destination.ts";
import { EVENTS_SCHEMA, EventLog } from "../../src/store/events.ts";
import { LocalLeases } from "../../src/store/leases.ts";
import { OWNERSHIP_SCHEMA } from "../../src/store/ownership-schema.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SENT_TASKS_SCHEMA, SentTaskStore } from "../../src/store/sent-tasks.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { Log } from "../../src/telemetry/log.ts";
import { TestClock } from "../support/clock.ts";
import { taskIn } from "../support/task-agent.ts";

async function newPoller(context: () => PollerContext) {
  const [store, clock] = [SqliteDatabase.inMemory(64 * 1024 * 1024), new TestClock()];
  for (const schema of [OWNERSHIP_SCHEMA, EVENTS_SCHEMA, SENT_TASKS_SCHEMA]) await store.migrate(schema);
  const events = new EventLog(store, new RetentionClock(clock), {
    references: async () => ({}),
    admits: () => true,
  });
  const log = new Log("warn", clock, console.error);
  const poller = new RemoteTaskPoller(
    new SentTaskStore(store, events),
    new LocalLeases(),
    context,
    clock,
    new RetentionClock(clock),
    log,
  );
  return { store, clock, events, poller };
}

test("the task after the 10,000th is reported as not followed", async () => {
  const { store, events, poller } = await newPoller(() => expect.unreachable());
  const destination = { name: "shop", kind: "outside" } as Destination;
  const tasks = Array.from({ length: 10_001 }, () => taskIn("WORKING"));
  await Promise.all(tasks.map((task) => poller.follow(destination, undefined, { task }, new Lifetime())));
  expect(JSON.parse(await events.read(undefined, new Lifetime())).events).toMatchObject([
    { payload: { taskId: tasks.at(-1).id, reason: "too_many_followed" } },
  ]);
  await store.close();
});

test.each([
  ["INPUT_REQUIRED", 0, 40],
  ["WORKING", 0, 140],
  ["WORKING", 4_000_000, 50],
])("a task that stays %s with %d bytes is read fewer than %d times in an hour", async (state, size, most) => {
  const [destination, task] = [{ name: "shop", kind: "outside" } as Destination, taskIn(state)];
  const reply = { bytes: new Uint8Array(size), result: { task } };
  let polls = 0;
  const context = {
    destinations: new Map([["shop", destination]]),
    authorizer: { endsRefusedTasks: true, mayCall: () => true },
    peers: { call: async () => ++polls && { reply } },
    settle: async () => undefined,
  } as unknown as PollerContext;
  const { store, clock, poller } = await newPoller(() => context);
  await poller.follow(destination, undefined, { task }, new Lifetime());
  for (let second = 0; second < 3600; second++) {
    clock.advance(1000);
    await poller.tick();
    await nextLoopIteration();
  }
  expect(polls).toBeWithin(12, most);
  await store.close();
});
