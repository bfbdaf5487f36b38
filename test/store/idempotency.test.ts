import { afterAll, describe, expect, test } from "bun:test";
import { type Claim, IdempotencyStore, type OutcomeLimits } from "../../src/store/idempotency.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { cleanUp } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { ENGINES } from "../support/engines.ts";
import { refusal } from "../support/failures.ts";

const RETENTION_MS = 120_000;
const DELIVERED = { status: 200, body: Buffer.from("delivered") };

afterAll(cleanUp);

describe.each(ENGINES)("outcomes in %s", (_, open) => {
  async function setUp() {
    const clock = new TestClock();
    const limits: OutcomeLimits = {
      retentionMs: RETENTION_MS,
      maxEntries: 2,
      maxBodyBytes: 300,
      maxReservedBytes: 600,
    };
    const outcomes = await IdempotencyStore.open(await open(), () => limits, new RetentionClock(clock));
    const begin = (id: string) =>
      outcomes.begin({ key: Buffer.from(id), fingerprint: Buffer.from("same"), timeoutMs: 1000 });
    const claim = async (id: string): Promise<Claim> => (await begin(id)).claim as Claim;
    return { clock, limits, outcomes, begin, claim };
  }

  test("retention runs from the claim, to the millisecond, and a retry does not extend it", async () => {
    const { clock, begin, claim } = await setUp();
    const first = await claim("a");
    clock.advance(1000);
    await first.retain(DELIVERED);
    clock.advance(RETENTION_MS - 1001);
    expect((await begin("a")).retained).toEqual(DELIVERED);
    clock.advance(1);
    expect((await begin("a")).claim).toBeDefined();
  });

  test("a wall clock stepped forward expires nothing", async () => {
    const { clock, outcomes, begin, claim } = await setUp();
    await (await claim("a")).retain(DELIVERED);
    clock.step(100 * RETENTION_MS);
    await outcomes.sweep();
    expect((await begin("a")).retained).toEqual(DELIVERED);
  });

  test("an attempt that is still running is never reclaimed", async () => {
    const { clock, outcomes, begin, claim } = await setUp();
    await Promise.all([claim("a"), claim("b")]);
    clock.advance(2 * RETENTION_MS);
    await outcomes.sweep();
    expect(await refusal(() => begin("a"))).toBe("ERR_EGRESS_DISPATCH_IN_PROGRESS");
    expect(await refusal(() => begin("c"))).toStartWith("ERR_EGRESS_IDEMPOTENCY_SATURATED");
  });

  test("a delivery too large to keep is retained as an error that says it was delivered", async () => {
    const { outcomes, begin, claim } = await setUp();
    const kept = await (await claim("a")).retain({ status: 200, body: Buffer.alloc(301) });
    expect([kept.status, JSON.parse(String(kept.body)).error.code]).toEqual([502, "ERR_EGRESS_RESPONSE_TOO_LARGE"]);
    expect((await begin("a")).retained).toEqual(kept);
    expect(outcomes.gauges().egress_oversize_rejections_total).toBe(1);
  });

  test("a claim that is released leaves nothing", async () => {
    const { outcomes, begin, claim } = await setUp();
    await (await claim("a")).release();
    expect(outcomes.entries).toBe(0);
    expect((await begin("a")).claim).toBeDefined();
  });
});
