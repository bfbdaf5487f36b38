import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { systemClock } from "../../src/lib/clock.ts";
import type { Database } from "../../src/store/database.ts";
import {
  type Bucket,
  MAX_CALLERS_PER_ORGANIZATION,
  MemoryRateCounts,
  type RateCounts,
} from "../../src/store/rate-counts.ts";
import { RATE_COUNTS_SCHEMA, SqlRateCounts } from "../../src/store/rate-counts-sql.ts";
import { ValkeyRateCounts } from "../../src/store/valkey/rate-counts.ts";
import { cleanUp, eventually } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { postgresPair } from "../support/engines.ts";
import { newNamespace, startValkey, type ValkeyServer } from "../support/valkey.ts";

const HOUR_MS = 3_600_000;
const BRIEF_MS = 20;

let server: ValkeyServer;
beforeAll(async () => {
  server = await startValkey();
});
afterAll(() => Promise.all([server.stop(), cleanUp()]));

interface Subject {
  counts: RateCounts;
  /** Lets a window of `BRIEF_MS` end and be swept. */
  pass(): Promise<unknown>;
}

async function inMemory(): Promise<Subject> {
  let now = 0;
  return {
    counts: new MemoryRateCounts({ ...systemClock, now: () => now, elapsed: () => now }),
    pass: async () => (now += 10_000),
  };
}

async function inValkey(namespace = newNamespace()): Promise<Subject> {
  return { counts: new ValkeyRateCounts(await server.connect({ namespace })), pass: () => Bun.sleep(2 * BRIEF_MS) };
}

async function inSql(database: Database): Promise<Subject> {
  let now = 0;
  await database.migrate(RATE_COUNTS_SCHEMA);
  const counts = new SqlRateCounts(database, { ...systemClock, now: () => now });
  const pass = (): Promise<void> => {
    now += 10_000;
    return counts.sweep();
  };
  return { counts, pass };
}

function bucket(key: string, count: number, windowMs = HOUR_MS, group?: string): Bucket {
  return { setting: "per_caller", key, count, windowMs, group };
}

async function admitted(counts: RateCounts, charges: Bucket[][]): Promise<boolean[]> {
  return (await Promise.all(charges.map((buckets) => counts.charge(buckets)))).map((refused) => !refused);
}

function crowd(size: number, windowMs: number): Bucket[][] {
  return Array.from({ length: size }, (_, n) => [bucket(`caller ${n}`, 2, windowMs, "big")]);
}

describe.each([
  ["memory", inMemory],
  ["Valkey", () => inValkey()],
  ["PostgreSQL", async () => inSql((await postgresPair())[0])],
])("rate counts in %s", (_, open) => {
  test("charge all buckets or none", async () => {
    const { counts } = await open();
    const [total, ann, bob] = [bucket("total", 3), bucket("ann", 1), bucket("bob", 5)];
    const charges = [ann, ann, ann, bob, bob, bob].map((caller) => [total, caller]);
    expect(await admitted(counts, charges)).toEqual([true, false, false, true, true, false]);
    expect(await admitted(counts, [[bob], [bob], [bob], [bob]])).toEqual([true, true, true, false]);
  });

  test("name the full bucket with the longest wait", async () => {
    const { counts } = await open();
    const buckets = [bucket("a", 1), bucket("b", 1, 2 * HOUR_MS), bucket("c", 2, 3 * HOUR_MS)];
    await counts.charge(buckets);
    const refused = await counts.charge(buckets);
    expect(refused?.full).toBe(buckets[1] as Bucket);
    expect(refused?.waitMs).toBeWithin(2 * HOUR_MS - 60_000, 2 * HOUR_MS + 1);
  });

  test("start again when a window ends", async () => {
    const { counts, pass } = await open();
    await counts.charge([bucket("a", 1, BRIEF_MS)]);
    await pass();
    expect(await admitted(counts, [[bucket("a", 1)], [bucket("a", 1)]])).toEqual([true, false]);
  });

  test("give a crowded group's newcomers one bucket, and nobody else", async () => {
    const { counts } = await open();
    expect(await admitted(counts, crowd(MAX_CALLERS_PER_ORGANIZATION, HOUR_MS))).not.toContain(false);
    const callers = [["x", "big"], ["y", "big"], ["z", "big"], ["caller 0", "big"], ["w", "small"], ["key"]];
    const charges = callers.map(([key = "", group]) => [bucket(key, 2, HOUR_MS, group)]);
    expect(await admitted(counts, charges)).toEqual([true, true, false, true, true, true]);
  });

  test("make room in a group as its windows end", async () => {
    const { counts, pass } = await open();
    await counts.charge([bucket("steady", 1, HOUR_MS, "big")]);
    await admitted(counts, crowd(MAX_CALLERS_PER_ORGANIZATION - 1, BRIEF_MS));
    await pass();
    const charges = ["x", "y", "z"].map((key) => [bucket(key, 1, HOUR_MS, "big")]);
    expect(await admitted(counts, charges)).toEqual([true, true, true]);
  });
});

test("replicas share one quota, in a bounded number of keys", async () => {
  const namespace = newNamespace();
  const replicas = [await inValkey(namespace), await inValkey(namespace)];
  const charges = Array.from({ length: 20 }, () => [bucket("total", 7)]);
  const results = await Promise.all(replicas.map(({ counts }) => admitted(counts, charges)));
  expect(results.flat().filter(Boolean)).toHaveLength(7);
  for (const { counts } of replicas) await admitted(counts, crowd(MAX_CALLERS_PER_ORGANIZATION + 200, HOUR_MS));
  expect(await server.admin("KEYS", `aac:1:{${namespace}}:*`)).toHaveLength(MAX_CALLERS_PER_ORGANIZATION + 3);
  expect(await server.admin("PTTL", `aac:1:{${namespace}}:rate-group:big`)).toBeGreaterThan(0);
});

test("replicas on PostgreSQL share one quota", async () => {
  const replicas = await Promise.all((await postgresPair()).map(inSql));
  const charges = Array.from({ length: 50 }, () => [bucket("total", 37)]);
  const results = await Promise.all(replicas.map(({ counts }) => admitted(counts, charges)));
  expect(results.flat().filter(Boolean)).toHaveLength(37);
});

test("a server that is full or gone refuses the message", async () => {
  const own = await startValkey();
  try {
    const counts = new ValkeyRateCounts(await own.connect());
    const code = (): Promise<unknown> => counts.charge([bucket("a", 9)]).catch((error) => error.code);
    await own.admin("CONFIG", "SET", "maxmemory", "1");
    expect(await code()).toBe("ERR_STATE_STORE_UNAVAILABLE");
    await own.kill();
    expect(await code()).toBe("ERR_STATE_STORE_UNAVAILABLE");
    await own.restart();
    await eventually(async () => (await code()) === undefined);
  } finally {
    await own.stop();
  }
});

test("a window that a clock filled while it was ahead does not outlast the correction", async () => {
  const [[database], clock] = [await postgresPair(), new TestClock()];
  await database.migrate(RATE_COUNTS_SCHEMA);
  const counts = new SqlRateCounts(database, clock);
  const isTaken = async (): Promise<boolean> =>
    !(await counts.charge([{ setting: "s", key: "k", count: 1, windowMs: 60_000 }]));
  clock.step(HOUR_MS);
  expect([await isTaken(), await isTaken()]).toEqual([true, false]);
  clock.step(-HOUR_MS);
  expect([await isTaken(), await isTaken()]).toEqual([true, false]);
});
