import { expect, test } from "bun:test";
import type { Principal } from "../../src/authz/principal.ts";
import { ConcurrencyLimit } from "../../src/limits/concurrency.ts";
import { refusal } from "../support/failures.ts";

const from = (organization: string): Principal => ({ organization }) as Principal;

test("a slot that is given back twice frees one place", async () => {
  const slots = new ConcurrencyLimit();
  const take = (): (() => void) => slots.take(from("a.example"), 2, false);
  const giveBack = take();
  take();
  giveBack();
  giveBack();
  take();
  expect(await refusal(take)).toBe("ERR_A2A_OVERLOADED");
});

test("one organization leaves room for another where slots are shared", async () => {
  const slots = new ConcurrencyLimit();
  for (let taken = 0; taken < 3; taken++) slots.take(from("a.example"), 4, true);
  expect(await refusal(() => slots.take(from("a.example"), 4, true))).toBe("ERR_A2A_OVERLOADED");
  slots.take(from("b.example"), 4, true);
  expect(slots.used).toBe(4);
});
