import { expect, test } from "bun:test";
import { nextLoopIteration, turnForHeavyWork } from "../../src/lib/event-loop.ts";

test("light work goes on between pieces of heavy work, which keep their order", async () => {
  const done: (number | "light")[] = [];
  const heavy = Array.from({ length: 10 }, (_, index) => turnForHeavyWork(10_000)?.then(() => done.push(index)));
  await nextLoopIteration();
  await nextLoopIteration();
  done.push("light");
  await Promise.all(heavy);
  expect(done.indexOf("light")).toBeLessThan(4);
  expect(done.filter((one) => one !== "light")).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
});
