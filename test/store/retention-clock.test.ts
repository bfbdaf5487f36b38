import { afterAll, expect, test } from "bun:test";
import { DAY_MS } from "../../src/lib/clock.ts";
import { ClockRecord } from "../../src/store/clock-record.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { cleanUp, onCleanUp } from "../support/binary.ts";
import { NOW_MS, TestClock } from "../support/clock.ts";

afterAll(cleanUp);

const HOUR_MS = 3_600_000;

test("a step ahead ends nothing early, and what is written after it ends on time", () => {
  const clock = new TestClock();
  const time = new RetentionClock(clock);
  const before = time.latest();
  clock.step(3 * DAY_MS);
  const after = time.latest();
  clock.advance(HOUR_MS - 1);
  for (const stamp of [before, after]) expect(time.hasPassed(stamp + HOUR_MS, stamp)).toBe(false);
  expect(time.hasPassed(after + 1000, after)).toBe(true);
  clock.advance(1);
  expect(time.cutoff(HOUR_MS)).toBe(after);
});

test("no record goes early under seeded steps and restarts, and all go once the clock is steady", () => {
  let seed = 11;
  const random = (below: number): number => {
    seed = (seed * 48_271) % 2_147_483_647;
    return seed % below;
  };
  const clock = new TestClock();
  let time = new RetentionClock(clock);
  const records: { stamp: number; writtenAt: number }[] = [];
  for (let round = 0; round < 600; round++) {
    if (random(3) > 0) clock.step(NOW_MS + clock.elapsed() + (random(7) - 3) * DAY_MS - clock.now());
    records.push({ stamp: time.latest(), writtenAt: clock.elapsed() });
    if (random(2) === 0) {
      const history = time.history();
      time = new RetentionClock(clock);
      time.resume(history);
    }
    clock.advance(random(HOUR_MS));
    const ageMs = random(20 * DAY_MS);
    const cutoff = time.cutoff(ageMs);
    expect(records.filter(({ stamp, writtenAt }) => stamp <= cutoff && clock.elapsed() - writtenAt < ageMs)).toEqual(
      [],
    );
  }
  clock.advance(HOUR_MS);
  expect(time.cutoff(HOUR_MS)).toBe(clock.now() - HOUR_MS);
});

test.each([DAY_MS, -DAY_MS])("a replica whose clock is %d ms off neither ends nor backdates a record", (error) => {
  const clock = new TestClock(NOW_MS + error);
  const time = new RetentionClock(clock);
  time.compareWith(NOW_MS);
  clock.advance(2 * HOUR_MS);
  expect(time.cutoff(HOUR_MS)).toBeLessThanOrEqual(NOW_MS + HOUR_MS);
  expect(time.latest()).toBeGreaterThanOrEqual(NOW_MS + 2 * HOUR_MS);
});

function newSite(): (wallMs: number, boot: string, lastUsedAt?: number) => Promise<ClockRecord> {
  const database = SqliteDatabase.inMemory(1024 * 1024);
  onCleanUp(() => database.close());
  return async (wallMs, boot, lastUsedAt) => {
    const record = new ClockRecord(new TestClock(wallMs), boot);
    await record.open(database, async () => lastUsedAt);
    return record;
  };
}

test("state from an earlier release is dated by its last use, through any number of starts", async () => {
  const start = newSite();
  for (const lastUsedAt of [NOW_MS, undefined])
    expect((await start(NOW_MS + 3 * DAY_MS, "boot", lastUsedAt)).time.earliest(HOUR_MS)).toBe(NOW_MS);
});

test("proofs from around a crash of the machine stay refused, whatever the clock reads afterwards", async () => {
  const start = newSite();
  await (await start(NOW_MS - DAY_MS, "first")).close();
  await start(NOW_MS, "second");
  await start(NOW_MS + 20_000, "third");
  const record = await start(NOW_MS - HOUR_MS, "third");
  const dates = [-DAY_MS, -HOUR_MS, 0, 19_000, 20_000];
  expect(dates.map((ms) => record.mayHaveLostProof(NOW_MS + ms))).toEqual([false, false, true, true, false]);
});
