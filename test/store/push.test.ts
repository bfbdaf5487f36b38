import { afterAll, describe, expect, test } from "bun:test";
import { snapshotNews } from "../../src/a2a/notification.ts";
import type { Task } from "../../src/a2a/objects.ts";
import { systemClock } from "../../src/lib/clock.ts";
import type { Database } from "../../src/store/database.ts";
import { PushStore } from "../../src/store/push.ts";
import { KEEP_FINISHED_MS } from "../../src/store/push-outbox.ts";
import { PUSH_SCHEMA } from "../../src/store/push-schema.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { ROW_LEASE_MS, type RowLease } from "../../src/store/row-leases.ts";
import { cleanUp } from "../support/binary.ts";
import { ENGINES } from "../support/engines.ts";

afterAll(cleanUp);

const webhook = { config: { id: "c", url: "https://hooks.example/" }, protocol: "1.0" as const };
const working: Task = { id: "t", status: { state: "TASK_STATE_WORKING" } };

/** Two replicas' stores over one database. */
async function replicas(open: () => Promise<Database>) {
  const clock = { ...systemClock, time: 1000, now: () => clock.time, elapsed: () => clock.time };
  const database = await open();
  await database.migrate(PUSH_SCHEMA);
  const store = (): PushStore => new PushStore(database, false, clock, new RetentionClock(clock));
  const [a, b] = [store(), store()];
  const take = (store: PushStore, held: RowLease[] = []): Promise<RowLease[]> =>
    store.outbox.leases.take(clock.time, 10, 2, held);
  const add = (owner: string, first: Task): Promise<void> =>
    a.register({ owner, taskId: first.id, webhook, first }, first.status.state);
  return { a, b, clock, database, take, add };
}

describe.each(ENGINES)("on %s", (_, open) => {
  test("a queue is with one replica at a time, and passes on only when its lease runs out", async () => {
    const { a, b, clock, take, add } = await replicas(open);
    await add("ada", working);
    const taken = (await Promise.all([take(a), take(b)])).flat();
    expect(taken).toHaveLength(1);
    const lease = taken[0] as RowLease;
    const first = await a.outbox.next(lease);
    clock.time += ROW_LEASE_MS - 1;
    expect(await a.outbox.leases.renew(lease, clock.time)).toBe(true);
    clock.time += ROW_LEASE_MS - 1;
    expect(await take(b)).toEqual([]);

    clock.time += 1;
    const [successor] = (await take(b)) as [RowLease];
    expect([await a.outbox.leases.renew(lease, clock.time), await a.outbox.next(lease, first?.id)]).toEqual([
      false,
      undefined,
    ]);
    expect((await b.outbox.next(successor))?.id).toBe(first?.id as string);
  });

  test("a caller with many due webhooks does not keep another's waiting", async () => {
    const { a, clock, take, add } = await replicas(open);
    for (let n = 0; n < 20; n++) await add("ada", { ...working, id: `t${n}` });
    clock.time++;
    await add("bob", working);
    const held = await take(a);
    expect([...held, ...(await take(a, held))].map(({ owner }) => owner)).toEqual(["ada", "ada", "bob"]);
  });

  test("a queue that overflows becomes the whole task, and a finished task's webhook is forgotten later", async () => {
    const { a, clock, database, take, add } = await replicas(open);
    await add("ada", working);
    const finished: Task = { ...working, status: { state: "TASK_STATE_COMPLETED" } };
    await database.commit(async (tx) => {
      for (let n = 1; n < 1000; n++) await a.outbox.append(tx, "ada", "t", async () => snapshotNews(working));
      const updates = [{ statusUpdate: { taskId: "t", status: finished.status } }];
      await a.outbox.append(tx, "ada", "t", async () => ({ task: finished, updates }));
    });
    const [lease] = (await take(a)) as [RowLease];
    const only = await a.outbox.next(lease);
    expect([JSON.parse(only?.body ?? ""), await a.outbox.next(lease, only?.id)]).toEqual([
      { task: finished },
      undefined,
    ]);
    await a.webhooks.sweep(true);
    expect(await a.webhooks.list("ada", "t")).toHaveLength(1);
    clock.time += KEEP_FINISHED_MS;
    await a.webhooks.sweep(true);
    expect(await a.webhooks.list("ada", "t")).toEqual([]);
  });
});
