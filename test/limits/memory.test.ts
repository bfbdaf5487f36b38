import { expect, test } from "bun:test";
import { Lifetime } from "../../src/lib/lifetime.ts";
import { FREE_BYTES, MemoryLimit, MemoryReservation } from "../../src/limits/memory.ts";
import { meteredReply, meteredResponse } from "../../src/limits/metered-bodies.ts";
import { refusal } from "../support/failures.ts";

const BODY = 8 * 1024 * 1024;

function holding(budget: MemoryLimit, holder: string, bytes: number): MemoryReservation {
  const hold = new MemoryReservation(budget, holder);
  hold.take(bytes);
  return hold;
}

test("a caller of many agents holds only its share of the site's budget, and gives it all back", () => {
  const site = new MemoryLimit(() => BODY, undefined, 4);
  const agents = Array.from({ length: 100 }, () => new MemoryLimit(() => BODY, site));
  const holds = agents.flatMap((agent) => (agent.fits("greedy", BODY) ? [holding(agent, "greedy", BODY)] : []));
  // The site has room for 32 bodies, and one holder stays under three quarters of that.
  expect(holds.length).toBe(23);
  expect(agents.at(-1)?.fits("another", BODY)).toBe(true);
  for (const hold of holds) hold.release();
  expect(site.used).toBe(0);
});

test.each([1_000_000, BODY, 2 ** 28])("with a limit of %d, a full share leaves a body for another", async (limit) => {
  const budget = new MemoryLimit(() => limit);
  const holds: MemoryReservation[] = [];
  while (budget.fits("a", limit)) holds.push(holding(budget, "a", limit));
  expect(holds.length).toBeGreaterThanOrEqual(5);
  expect(await refusal(() => holding(budget, "a", limit))).toStartWith("ERR_A2A_OVERLOADED");
  const small = holding(budget, "a", FREE_BYTES);
  small.reply(limit);
  for (const hold of [...holds, small, holding(budget, "b", limit)]) hold.release();
  expect([budget.used, budget.accountOf("a")]).toEqual([0, undefined]);
});

test("a request stays counted until the work that it started has ended, and its reply does not", () => {
  const budget = new MemoryLimit(() => BODY);
  const call = holding(budget, "a", 100_000);
  const run = call.fork(50_000);
  call.reply(BODY);
  call.release();
  call.reply(BODY);
  expect(budget.used).toBe(150_000);
  run.release();
  expect(budget.used).toBe(0);
});

test("replies of no stated length that outgrow a share all arrive, and pass it by one body at most", async () => {
  const budget = new MemoryLimit(() => BODY);
  const chunk = new Uint8Array(BODY / 8);
  let most = 0;
  const read = async (): Promise<number> => {
    const hold = new MemoryReservation(budget, "a");
    const body = new ReadableStream({
      start(output) {
        for (let sent = 0; sent < 8; sent++) output.enqueue(chunk);
        output.close();
      },
    });
    let length = 0;
    for await (const piece of (await meteredResponse(new Response(body), hold, new Lifetime())).body ?? []) {
      length += piece.length;
      most = Math.max(most, budget.used);
    }
    hold.release();
    return length;
  };
  expect(await Promise.all(Array.from({ length: 100 }, read))).toEqual(Array(100).fill(BODY));
  expect(most).toBeLessThanOrEqual(7 * BODY);
  expect(budget.used).toBe(0);
});

test.each(["before", "after"])("a reply that is never started is let go if its caller leaves %s it is made", (when) => {
  const budget = new MemoryLimit(() => BODY);
  const [hold, caller] = [new MemoryReservation(budget, "a"), new AbortController()];
  if (when === "before") caller.abort();
  meteredReply(new Uint8Array(BODY), hold, { signal: caller.signal });
  hold.release();
  expect(budget.used).toBe(when === "before" ? 0 : BODY);
  caller.abort();
  expect(budget.used).toBe(0);
});
