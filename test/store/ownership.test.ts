import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { TASK_STATES, type TaskState } from "../../src/a2a/objects.ts";
import { systemClock } from "../../src/lib/clock.ts";
import type { Database } from "../../src/store/database.ts";
import type { OwnershipStore, Position, Retention, TaskQuery, TaskRecord } from "../../src/store/ownership.ts";
import { OWNERSHIP_SCHEMA } from "../../src/store/ownership-schema.ts";
import { SqlOwnershipStore } from "../../src/store/ownership-sql.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { ValkeyContexts } from "../../src/store/valkey/contexts.ts";
import { cleanUp, onCleanUp } from "../support/binary.ts";
import { postgresPair } from "../support/engines.ts";
import { newNamespace, startValkey, type ValkeyServer } from "../support/valkey.ts";

const WORKING = "TASK_STATE_WORKING";
const COMPLETED = "TASK_STATE_COMPLETED";
const UNSPECIFIED = "TASK_STATE_UNSPECIFIED";
const ROOMY: Retention = { retentionMs: 86_400_000, maxPerOwner: 1000 };

afterAll(cleanUp);

interface Subject {
  records: OwnershipStore;
  /** Lets enough time pass that a use counts as later than the last, and a `retentionMs` of 1 runs out. */
  pass(): Promise<void>;
}

async function inSql(retention: Retention, store: Database): Promise<Subject> {
  let now = Date.now();
  const time = new RetentionClock({ ...systemClock, now: () => now, elapsed: () => now });
  await store.migrate(OWNERSHIP_SCHEMA);
  const records = new SqlOwnershipStore(store, () => retention, time);
  const pass = async (): Promise<void> => {
    now += 120_000;
    await records.sweep();
  };
  return { records, pass };
}

const inSqlite = (retention: Retention): Promise<Subject> => inSql(retention, SqliteDatabase.inMemory(2 ** 26));
const inPostgres = async (retention: Retention): Promise<Subject> => inSql(retention, (await postgresPair())[0]);

function task(id: string, owner: string, state: TaskState = WORKING, updatedAt = 1000, contextId = ""): TaskRecord {
  return { id, owner, contextId, state, updatedAt };
}

async function listed(
  records: OwnershipStore,
  owner: string,
  query: Partial<TaskQuery> = {},
): Promise<[string, number]> {
  const page = await records.page(owner, { limit: 100, ...query });
  return [page.records.map((record) => record.id).join(" "), page.total];
}

describe.each([
  ["SQLite", inSqlite],
  ["PostgreSQL", inPostgres],
])("owner records in %s", (_, open) => {
  test("a context goes to the first to claim it", async () => {
    const { records } = await open(ROOMY);
    const claims = await Promise.all(["ann", "bob", "ann"].map((owner) => records.claimContext(owner, "c")));
    expect(claims).toEqual(["ann", "ann", "ann"]);
  });

  test("ids of the greatest length are kept exactly, in any script", async () => {
    const { records } = await open(ROOMY);
    // Varied characters, because PostgreSQL compresses an index entry before it measures it.
    const unit = fc.oneof(fc.integer({ min: 0x800, max: 0xd7ff }), fc.integer({ min: 0xe000, max: 0xffff }));
    const text = String.fromCharCode(...(await fc.sample(fc.noBias(unit), { seed: 1, numRuns: 1024 })));
    const ids = [text, `${text.slice(2)}😀`, ...[800, 801, 1022, 1023].map((length) => text.slice(0, length))];
    for (const [index, id] of ids.entries()) {
      expect([await records.claimContext("ann", id), await records.claimContext("bob", id)]).toEqual(["ann", "ann"]);
      for (const record of [task(crypto.randomUUID(), "ann", WORKING, index, id), task(id, "bob")]) {
        await records.recordTask(record);
        expect(await records.task(record.id)).toEqual(record);
      }
      expect((await records.page("ann", { limit: 9, contextId: id })).total).toBe(1);
    }
  });

  test("a task is changed by its owner alone, and keeps what an update does not say", async () => {
    const { records } = await open(ROOMY);
    expect(await records.recordTask(task("t", "ann", WORKING, 1, "c"))).toBe(true);
    expect(await records.recordTask(task("t", "bob", COMPLETED))).toBe(false);
    expect(await records.recordTask(task("t", "ann", UNSPECIFIED, 9, "d"))).toBe(true);
    expect(await records.task("t")).toEqual(task("t", "ann", WORKING, 1, "c"));
    await records.recordTask(task("t", "ann", COMPLETED, 2));
    expect(await records.task("t")).toEqual(task("t", "ann", COMPLETED, 2, "c"));
    await records.forgetTask("t");
    expect([await records.task("t"), await listed(records, "ann")]).toEqual([undefined, ["", 0]]);
  });

  test("a task that only a message named is owned but never listed", async () => {
    const { records } = await open(ROOMY);
    await records.recordTask(task("t", "ann", UNSPECIFIED));
    expect((await records.task("t"))?.owner).toBe("ann");
    expect(await listed(records, "ann")).toEqual(["", 0]);
    expect(await listed(records, "ann", { state: UNSPECIFIED })).toEqual(["", 0]);
  });

  test("pages run newest first, then by id's bytes, and totals ignore the position", async () => {
    const { records } = await open(ROOMY);
    for (const id of ["a", "B", "ab", "\uffee", "😀"]) await records.recordTask(task(id, "ann", WORKING, 5, "c"));
    await records.recordTask(task("new", "ann", COMPLETED, 253_402_300_799_000, "d"));
    await records.recordTask(task("old", "ann", COMPLETED, -62_135_596_800_000, "c"));
    await records.recordTask(task("other", "bob", WORKING, 5, "c"));
    const page = (query: Partial<TaskQuery>): Promise<[string, number]> => listed(records, "ann", query);
    expect(await page({})).toEqual(["new 😀 \uffee ab a B old", 7]);
    expect(await page({ after: { updatedAt: 5, id: "ab" }, limit: 2 })).toEqual(["a B", 7]);
    expect(await page({ contextId: "c", state: COMPLETED })).toEqual(["old", 1]);
    expect(await page({ updatedSince: 5, limit: 1 })).toEqual(["new", 6]);
    expect(await page({ after: { updatedAt: 1e300, id: "" }, limit: 1 })).toEqual(["new", 7]);
    expect(await page({ after: { updatedAt: -1e300, id: "" } })).toEqual(["", 7]);
  });

  test("the cap takes the owner's own oldest task, and an open one last", async () => {
    const { records } = await open({ ...ROOMY, maxPerOwner: 2 });
    await records.recordTask(task("bobs", "bob", COMPLETED, 0));
    await records.recordTask(task("open1", "ann", WORKING, 1));
    await records.recordTask(task("done", "ann", COMPLETED, 2));
    await records.recordTask(task("open2", "ann", WORKING, 3));
    expect(await listed(records, "ann")).toEqual(["open2 open1", 2]);
    await records.recordTask(task("open3", "ann", WORKING, 4));
    expect(await listed(records, "ann")).toEqual(["open3 open2", 2]);
    expect([await records.task("done"), await listed(records, "bob")]).toEqual([undefined, ["bobs", 1]]);
  });

  test("the cap takes the owner's own least recently used context", async () => {
    const { records, pass } = await open({ ...ROOMY, maxPerOwner: 2 });
    await records.claimContext("bob", "bobs");
    for (const id of ["a", "b", "a", "c"]) await pass().then(() => records.claimContext("ann", id));
    const claims = await Promise.all(["bobs", "a", "b", "c"].map((id) => records.claimContext("eve", id)));
    expect(claims).toEqual(["bob", "ann", "eve", "ann"]);
  });

  test("a context that is to be kept outlasts the cap and the retention", async () => {
    const { records, pass } = await open({ retentionMs: 1, maxPerOwner: 1, keepsContexts: true });
    for (const id of ["a", "b"]) await records.claimContext("ann", id);
    await pass();
    await pass();
    expect(await Promise.all(["a", "b"].map((id) => records.claimContext("eve", id)))).toEqual(["ann", "ann"]);
  });

  test("a private context keeps its chosen id, and takes it again if a reply recorded it without", async () => {
    const { records } = await open(ROOMY);
    for (const chosenId of [undefined, "1", undefined]) await records.claimContext("ann", "c", chosenId);
    await records.claimContext("bob", "c", "2");
    expect(await records.contexts(["c", "d"])).toMatchObject([{ id: "c", owner: "ann", chosenId: "1" }]);
  });

  test("what has expired is forgotten, and its next owner is safe from the last", async () => {
    const retention = { ...ROOMY };
    const { records, pass } = await open(retention);
    await records.recordTask(task("kept", "ann", COMPLETED, Date.now() + 3_600_000));
    retention.retentionMs = 1;
    await records.claimContext("ann", "c");
    await Promise.all(Array.from({ length: 450 }, (_, n) => records.recordTask(task(`t${n}`, "ann"))));
    await pass();
    expect([await records.task("t449"), await records.ownersWithOpenTasks()]).toEqual([undefined, []]);
    Object.assign(retention, ROOMY, { maxPerOwner: 1 });
    expect([await records.recordTask(task("t449", "bob")), await records.claimContext("bob", "c")]).toEqual([
      true,
      "bob",
    ]);
    expect(await listed(records, "ann")).toEqual(["kept", 1]);
    await records.claimContext("ann", "d");
    expect([(await records.task("t449"))?.owner, await records.claimContext("ann", "c")]).toEqual(["bob", "bob"]);
  });

  test("owners are listed while they have an open task", async () => {
    const { records } = await open(ROOMY);
    for (const one of [task("a", "ann"), task("b", "bob"), task("c", "cy"), task("a", "ann", COMPLETED)]) {
      await records.recordTask(one);
    }
    await records.forgetTask("b");
    expect(await records.ownersWithOpenTasks()).toEqual(["cy"]);
  });

  test("a lock has one holder, and releasing twice does not free the next holder's", async () => {
    const { records } = await open(ROOMY);
    const [release, second, other] = await Promise.all(["t", "t", "u"].map((id) => records.lockTask(id)));
    expect([typeof release, second, typeof other]).toEqual(["function", undefined, "function"]);
    release?.();
    const next = await records.lockTask("t");
    release?.();
    expect([typeof next, await records.lockTask("t")]).toEqual(["function", undefined]);
    next?.();
    other?.();
  });
});

test("SQLite forgets an owner that has nothing left, and its number passes nothing on", async () => {
  const store = SqliteDatabase.inMemory(2 ** 26);
  const { records, pass } = await inSql({ ...ROOMY, retentionMs: 1 }, store);
  await records.claimContext("ann", "old");
  await pass();
  await pass();
  expect(await store.read((tx) => tx.all("SELECT name FROM owners"))).toEqual([]);
  expect([await records.claimContext("bob", "c"), await records.claimContext("ann", "c")]).toEqual(["bob", "bob"]);
});

test("both engines answer alike to any run of task operations", async () => {
  const id = fc.constantFrom("a", "ab", "b", "é", "a:b", "z", "Z", "0");
  const owner = fc.constantFrom("ann", "ann", "bob");
  const [state, updatedAt] = [fc.constantFrom(...TASK_STATES), fc.integer({ min: -2, max: 3 })];
  const maybe = <T>(value: fc.Arbitrary<T>): fc.Arbitrary<T | undefined> =>
    fc.option(value, { nil: undefined, freq: 2 });
  const record = fc.record({ id, owner, state, updatedAt, contextId: fc.constantFrom("", "c", "d") });
  const query = fc.record({
    contextId: maybe(fc.constantFrom("c", "d")),
    state: maybe(state),
    updatedSince: maybe(updatedAt),
    after: maybe<Position>(fc.record({ id, updatedAt })),
    limit: fc.integer({ min: 1, max: 5 }),
  });
  const steps = fc.array(fc.record({ record, query, forget: maybe(id) }), { minLength: 40, maxLength: 40 });
  const property = fc.asyncProperty(steps, async (run) => {
    const retention = { ...ROOMY, maxPerOwner: 4 };
    const answers = async ({ records }: Subject): Promise<unknown[]> => {
      const seen: unknown[] = [];
      for (const { record, query, forget } of run) {
        seen.push(await records.recordTask(record), await records.task(record.id));
        seen.push(await records.page(record.owner, query), await records.page(record.owner, { limit: 9 }));
        if (forget && query.limit === 1) await records.forgetTask(forget);
        seen.push((await records.ownersWithOpenTasks()).sort());
      }
      return seen;
    };
    expect(await answers(await inPostgres(retention))).toEqual(await answers(await inSqlite(retention)));
  });
  await fc.assert(property, { seed: 4, numRuns: 5, endOnFailure: true });
});

test("replicas on PostgreSQL give each context to one owner", async () => {
  const replicas = await Promise.all((await postgresPair()).map((database) => inSql(ROOMY, database)));
  const ids = Array.from({ length: 50 }, (_, n) => `c${n}`);
  const [anns = [], bobs] = await Promise.all(
    replicas.map(({ records }, n) => Promise.all(ids.map((id) => records.claimContext(n ? "bob" : "ann", id)))),
  );
  expect(bobs).toEqual(anns);
});

describe("contexts in Valkey", () => {
  let server: ValkeyServer;
  beforeAll(async () => {
    server = await startValkey();
    onCleanUp(server.stop);
  });
  const open = async (namespace = newNamespace()): Promise<ValkeyContexts> =>
    new ValkeyContexts(await server.connect({ namespace }));

  test("have one owner among replicas for good, also if an earlier release let them expire", async () => {
    const namespace = newNamespace();
    const [a, b] = [await open(namespace), await open(namespace)];
    const [one, other] = await Promise.all([a.claimContext("ann", "c"), b.claimContext("bob", "c")]);
    const [key = ""] = (await server.admin("KEYS", `aac:1:{${namespace}}:*`)) as string[];
    expect([one, await server.admin("PTTL", key)]).toEqual([other, -1]);
    await server.admin("PEXPIRE", key, "60000");
    expect([await a.claimContext("eve", "c"), await server.admin("PTTL", key)]).toEqual([one, -1]);
  });

  test("are refused, and never guessed, when the server is full, may evict or is gone", async () => {
    const contexts = await open();
    const code = (): Promise<unknown> => contexts.claimContext("ann", "c").catch((error) => error.code);
    await server.admin("CONFIG", "SET", "maxmemory", "1");
    const codes = [await code()];
    await server.admin("CONFIG", "SET", "maxmemory", "0", "maxmemory-policy", "allkeys-lru");
    codes.push(await code());
    await server.kill();
    expect([...codes, await code()]).toEqual(Array(3).fill("ERR_STATE_STORE_UNAVAILABLE"));
  });
});
