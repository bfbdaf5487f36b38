import { expect, test } from "bun:test";
import { EVIDENCE_SCHEMA, EvidenceStore, inTask, taskRefKey } from "../../src/store/evidence.ts";
import { OWNERSHIP_SCHEMA, OwnershipRows } from "../../src/store/ownership-sql.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { TestClock } from "../support/clock.ts";

const DAY_MS = 86_400_000;

test("records stay as long as their task, and those without one stay for the retention", async () => {
  const [database, clock] = [SqliteDatabase.inMemory(2 ** 24), new TestClock()];
  for (const schema of [OWNERSHIP_SCHEMA, EVIDENCE_SCHEMA]) await database.migrate(schema);
  const time = new RetentionClock(clock);
  const store = new EvidenceStore(database, time);
  const task = { id: "ours", owner: "o", contextId: "c", state: "TASK_STATE_WORKING", updatedAt: 0 } as const;
  await database.commit((tx) => new OwnershipRows(tx, { retentionMs: DAY_MS, maxPerOwner: 9 }, time).recordTask(task));
  const put = (kind: "received" | "sent", taskId: string, callerId: string): Promise<number> =>
    store.put({ id: taskId, taskId, callerId, record: { kind, at: 0, request_sha256: "" } });
  await Promise.all([
    put("received", "ours", "a"),
    put("sent", "theirs", "a"),
    put("received", taskRefKey("ref"), "b"),
  ]);
  const countsAfter = async (ms: number): Promise<number[]> => {
    clock.advance(ms);
    await store.sweep(DAY_MS);
    return Promise.all(["ours", "theirs", "ref"].map(async (id) => (await store.about(id)).length));
  };

  expect(await countsAfter(DAY_MS - 1)).toEqual([2, 2, 1]);
  expect(await countsAfter(9 * DAY_MS)).toEqual([2, 2, 0]);
  await database.commit((tx) => tx.run("DELETE FROM tasks"));
  expect(await countsAfter(3_600_001)).toEqual([0, 0, 0]);
  await database.close();
});

test("a request that opens two tasks stays the evidence of both", async () => {
  const database = SqliteDatabase.inMemory(2 ** 24);
  await database.migrate(EVIDENCE_SCHEMA);
  const store = new EvidenceStore(database, new RetentionClock(new TestClock()));
  const entry = {
    id: "same",
    taskId: taskRefKey("ref"),
    record: { kind: "received", at: 0, request_sha256: "" },
  } as const;
  for (const one of [entry, inTask(entry, "first"), entry, inTask(entry, "second")]) await store.put(one);
  expect([await store.about("first"), await store.about("second")]).toMatchObject([
    [{ task_id: "first" }],
    [{ task_id: "second" }],
  ]);
  await database.close();
});
