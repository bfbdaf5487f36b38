import { expect, test } from "bun:test";
import { parseDuration } from "../../src/lib/clock.ts";

test("durations take units, compounds and a plus sign", () => {
  expect(["90s", "+5m", "1h30m", "7d"].map(parseDuration)).toEqual([90_000, 300_000, 5_400_000, 604_800_000]);
});

test.each(["", "5", "0s", "-5m", "1.5h", "5ms", "5M", "1h 30m", "36526d"])("%j is not a duration", (text) => {
  expect(parseDuration(text)).toBeUndefined();
});
