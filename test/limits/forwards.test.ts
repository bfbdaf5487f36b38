import { expect, test } from "bun:test";
import { PendingForwards } from "../../src/limits/forwards.ts";

test.each([
  ["4,096 forwards", 4096, 1],
  ["64 MiB of payloads", 64, 1024 * 1024],
])("%s leave no room until they end", async (_, count, bytes) => {
  const pending = new PendingForwards();
  const { promise: work, resolve: end } = Promise.withResolvers<void>();
  const forwards = Array.from({ length: count }, () => {
    pending.assertRoom();
    return pending.during(bytes, work);
  });
  expect(() => pending.assertRoom()).toThrow(expect.objectContaining({ code: "ERR_A2A_OVERLOADED" }));
  end();
  await Promise.all(forwards);
  expect([pending.count, pending.bytes]).toEqual([0, 0]);
});
