import { expect, test } from "bun:test";
import { ConcurrencyLimit } from "../../src/limits/concurrency.ts";
import { refusal } from "../support/failures.ts";

test("a slot that is given back twice frees one place", async () => {
  const slots = new ConcurrencyLimit();
  const take = (): (() => void) => slots.take("a.example", 2, false);
  const giveBack = take();
  take();
  giveBack();
  giveBack();
  take();
  expect(await refusal(take)).toBe("ERR_A2A_OVERLOADED");
});

test("one organization leaves room for another where slots are shared", async () => {
  const slots = new ConcurrencyLimit();
  for (let taken = 0; taken < 3; taken++) slots.take("a.example", 4, true);
  expect(await refusal(() => slots.take("a.example", 4, true))).toBe("ERR_A2A_OVERLOADED");
  slots.take("b.example", 4, true);
  expect(slots.used).toBe(4);
});
