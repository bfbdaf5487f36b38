import { expect, test } from "bun:test";
import { REMEMBERED, RecentReplies } from "../../src/backends/proxy/recent-replies.ts";
import { TestClock } from "../support/clock.ts";

function replyOf(bytes: number): { status: number; body: Uint8Array } {
  return { status: 200, body: new Uint8Array(bytes) };
}

test("a reply is forgotten after its time, and a large one is never kept", () => {
  const clock = new TestClock();
  const recent = new RecentReplies(clock);
  recent.add("small", replyOf(10));
  recent.add("large", replyOf(REMEMBERED.replyBytes + 1));
  clock.advance(REMEMBERED.forMs - 1);
  expect([recent.get("small")?.body.length, recent.get("large")]).toEqual([10, undefined]);
  clock.advance(1);
  expect(recent.get("small")).toBeUndefined();
});

test.each([0, REMEMBERED.replyBytes])("replies of %i bytes push out the oldest", (bytes) => {
  const recent = new RecentReplies(new TestClock());
  const count = REMEMBERED.totalBytes / Math.max(bytes, 256);
  for (let key = 0; key <= count; key++) recent.add(String(key), replyOf(bytes));
  expect([recent.get("0"), recent.get(String(count))?.body.length]).toEqual([undefined, bytes]);
});
