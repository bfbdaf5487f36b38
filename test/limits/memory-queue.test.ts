import { expect, test } from "bun:test";
import { Lifetime } from "../../src/lib/lifetime.ts";
import { MemoryQueue } from "../../src/limits/memory-queue.ts";

const MIB = 1024 * 1024;

test("a holder past its share waits in order, keeps nobody out, and leaves nothing behind if it gives up", async () => {
  const queue = new MemoryQueue();
  const served: string[] = [];
  const acquire = (name: string, holder: string, mib: number, lifetime = new Lifetime()) =>
    queue.acquire(holder, mib * MIB, lifetime).then(
      (permit) => served.push(name) && permit,
      () => 0 as const,
    );
  const first = await acquire("first", "a", 8);
  await acquire("huge", "a", 256);
  const impatient = new Lifetime();
  const waiting = [acquire("gives up", "a", 8, impatient), acquire("second", "a", 8), acquire("third", "a", 1)];
  await acquire("other", "b", 1);
  impatient.end(new Error("time is up"));
  await waiting[0];
  expect(served).toEqual(["first", "huge", "other"]);
  if (first) first.shrinkTo(MIB);
  await Promise.all(waiting);
  expect(served).toEqual(["first", "huge", "other", "second", "third"]);
});
