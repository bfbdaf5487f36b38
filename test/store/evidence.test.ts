import { afterAll, expect, test } from "bun:test";
import type { Database } from "../../src/store/database.ts";
import { EVIDENCE_SCHEMA, EvidenceStore, inTask, messageRowId, taskRefKey } from "../../src/store/evidence.ts";
import { OwnershipRows } from "../../src/store/ownership-rows.ts";
import { OWNERSHIP_SCHEMA } from "../../src/store/ownership-schema.ts";
import { AgentImport } from "../../src/store/postgres/import.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { cleanUp } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { postgresPair } from "../support/engines.ts";

const DAY_MS = 86_400_000;

afterAll(cleanUp);
const [FIRST, SECOND] = ["a".repeat(64), "b".repeat(64)];

test("records stay as long as their task, and those without one stay for the retention", async () => {
  const [database, clock] = [SqliteDatabase.inMemory(2 ** 24), new TestClock()];
  for (const schema of [OWNERSHIP_SCHEMA, EVIDENCE_SCHEMA]) await database.migrate(schema);
  const time = new RetentionClock(clock);
  const store = new EvidenceStore(database, time);
  const task = { id: "ours", owner: "o", contextId: "c", state: "TASK_STATE_WORKING", updatedAt: 0 } as const;
  await database.commit((tx) => new OwnershipRows(tx, { retentionMs: DAY_MS, maxPerOwner: 9 }, time).recordTask(task));
  const put = (kind: "received" | "sent", taskId: string, callerId: string): Promise<number> =>
    store.put({ id: callerId + taskId, taskId, callerId, record: { kind, at: 0, request_sha256: "" } });
  await Promise.all([
    put("received", "ours", FIRST),
    put("sent", "theirs", FIRST),
    put("received", taskRefKey("ref"), SECOND),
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

test.each([
  ["SQLite", async () => SqliteDatabase.inMemory(2 ** 24)],
  ["PostgreSQL", async () => (await postgresPair())[0]],
])("in %s, records of format 1 keep their receipts and links, and take a later receipt", async (_, open) => {
  const database: Database = await open();
  await database.migrate({ ...EVIDENCE_SCHEMA, steps: EVIDENCE_SCHEMA.steps.slice(0, 1) });
  const tokenId = "ab".repeat(32);
  const formerId = messageRowId("received", "us", tokenId, "hash").slice(12);
  await database.commit(async (tx) => {
    const sql = "INSERT INTO evidence VALUES (?1, ?2, ?3, ?4, ?5, ?1, ?6, ?7)";
    await tx.run(sql, 1, formerId, "received", "ours", tokenId, null, '{"kind": "received", "task_id": "ours"}');
    await tx.run(sql, 2, "other", "sent", "theirs", tokenId, "their receipt", '{"kind": "sent"}');
  });
  await database.migrate(EVIDENCE_SCHEMA);
  const store = new EvidenceStore(database, new RetentionClock(new TestClock()));
  const hops = [{ root_token_id: "", token_id: tokenId, request_sha256: "hash", spent: "1" }];
  for (const receipt of ["our receipt", "a second"]) await store.addReceipt("received", "us", { hops }, receipt);
  for (const taskId of ["ours", "theirs"]) {
    expect(await store.about(taskId)).toMatchObject([
      { kind: "received", receipt: "our receipt" },
      { kind: "sent", receipt: "their receipt", for_task: "ours" },
    ]);
  }
});

test("an import keeps a receipt with its message if another replica's record of that message came first", async () => {
  const [target] = await postgresPair();
  const clock = new TestClock();
  const time = new RetentionClock(clock);
  const hops = [{ root_token_id: "", token_id: FIRST, request_sha256: "hash", spent: "1" }];
  for (const receipt of [undefined, "the receipt", "a later one"]) {
    const source = SqliteDatabase.inMemory(2 ** 24);
    await source.migrate(EVIDENCE_SCHEMA);
    const store = new EvidenceStore(source, time);
    const record = { kind: "sent", at: 0, request_sha256: "hash" } as const;
    await store.put({ id: messageRowId("sent", "them", FIRST, "hash"), taskId: "theirs", record });
    if (receipt) await store.addReceipt("sent", "them", { hops }, receipt);
    await new AgentImport(target).copyDatabase(source);
    await source.close();
    clock.advance(1000);
  }
  const imported = new EvidenceStore(target, time);
  expect(await imported.about("theirs")).toMatchObject([{ receipt: "the receipt" }]);
  await target.migrate(OWNERSHIP_SCHEMA);
  clock.advance(2 * DAY_MS);
  await imported.sweep(DAY_MS);
  expect(await target.read((tx) => tx.all("SELECT id FROM evidence_receipts"))).toEqual([]);
});
