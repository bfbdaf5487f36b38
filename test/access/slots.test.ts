import { expect, test } from "bun:test";
import type { Caller } from "../../src/access/caller.ts";
import { Slots } from "../../src/access/slots.ts";
import { refusal } from "../support/failures.ts";

const from = (organization: string): Caller => ({ organization }) as Caller;

test("a slot that is given back twice frees one place", async () => {
  const slots = new Slots();
  const take = (): (() => void) => slots.take(from("a.example"), 2, false);
  const giveBack = take();
  take();
  giveBack();
  giveBack();
  take();
  expect(await refusal(take)).toBe("ERR_A2A_OVERLOADED");
});

test("one organization leaves room for another where slots are shared", async () => {
  const slots = new Slots();
  for (let taken = 0; taken < 3; taken++) slots.take(from("a.example"), 4, true);
  expect(await refusal(() => slots.take(from("a.example"), 4, true))).toBe("ERR_A2A_OVERLOADED");
  slots.take(from("b.example"), 4, true);
  expect(slots.used).toBe(4);
});
