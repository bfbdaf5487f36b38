import { expect, test } from "bun:test";
import { Lifetime } from "../../src/lib/lifetime.ts";

test("the first reason ends every wait, and those that start later", async () => {
  const [lifetime, reason] = [new Lifetime(), new Error("revoked")];
  const waits = [lifetime.sleep(3_600_000), lifetime.race(new Promise(() => {}))];
  lifetime.end(reason);
  lifetime.end(new Error("too late"));
  const outcomes = await Promise.allSettled([...waits, lifetime.race(Promise.resolve())]);
  expect<unknown>(outcomes).toEqual(Array(3).fill({ status: "rejected", reason }));
  expect(lifetime.signal.reason).toBe(reason);
});

test("a deadline is replaced or released, and one too far for a timer does not fire at once", async () => {
  const late = (): Error => new Error("late");
  const [replaced, released] = [new Lifetime().endAfter(1, late), new Lifetime().endAfter(1, late)];
  replaced.endAfter(2 ** 40, late);
  released.release();
  await expect(new Lifetime().endAfter(5, late).sleep(3_600_000)).rejects.toThrow("late");
  expect([replaced.reason, released.reason]).toEqual([undefined, undefined]);
  replaced.release();
});
