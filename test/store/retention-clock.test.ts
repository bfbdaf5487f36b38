import { expect, test } from "bun:test";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { NOW_MS, TestClock } from "../support/clock.ts";

test.each([3_600_000, -3_600_000])("a step of %d ms expires nothing early, and is believed later", (step) => {
  const clock = new TestClock();
  const retention = new RetentionClock(clock, 60_000);
  clock.step(step);
  expect(retention.earliest()).toBe(NOW_MS + Math.min(step, 0));
  expect(retention.latest()).toBe(NOW_MS + Math.max(step, 0));
  clock.advance(60_001);
  expect([retention.earliest(), retention.latest()]).toEqual([clock.now(), clock.now()]);
});
