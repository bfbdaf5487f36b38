import { afterAll, describe, expect, test } from "bun:test";
import { CALLERS_SCHEMA } from "../../src/store/callers.ts";
import { IdempotencyStore } from "../../src/store/idempotency.ts";
import { Ledger } from "../../src/store/ledger.ts";
import { LEDGER_SCHEMA } from "../../src/store/ledger-rows.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SendStore } from "../../src/store/sends.ts";
import { cleanUp } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { ENGINES } from "../support/engines.ts";
import { refusal } from "../support/failures.ts";

afterAll(cleanUp);

const DELIVERED = { status: 200, body: Buffer.from("done") };
const LIMITS = { retentionMs: 120_000, maxEntries: 100, maxBodyBytes: 300, maxReservedBytes: 30_000 };

const request = (id: string) => ({ key: Buffer.from(id), fingerprint: Buffer.from("same"), timeoutMs: 1000 });

describe.each(ENGINES)("on %s", (engine, open) => {
  async function setUp() {
    const [database, clock] = [await open(), new TestClock()];
    for (const schema of [LEDGER_SCHEMA, CALLERS_SCHEMA]) await database.migrate(schema);
    const time = new RetentionClock(clock);
    const ledger = new Ledger(
      database,
      time,
      clock,
      () => 0,
      () => {},
    );
    // As in a sidecar, the outcomes have a database of their own on SQLite.
    const outcomes = await IdempotencyStore.open(engine === "SQLite" ? await open() : database, () => LIMITS, time);
    const period = { name: "class default", limit: 100n, expiresAt: clock.now() + 60_000 };
    const send = (id: string, amount: bigint, tokenId = id) =>
      new SendStore(database, ledger).claimAndReserve(outcomes, request(id), {
        send: { tokenId, rootTokenId: "root", audience: "peer", requestHash: id, amount },
        period,
      });
    return { outcomes, send, used: () => ledger.usedIn(period) };
  }

  test("a refused amount leaves no claim, and a request that has a claim or an outcome reserves nothing", async () => {
    const { send, used } = await setUp();
    expect(await refusal(() => send("a", 101n))).toStartWith("ERR_BUDGET_EXCEEDED");
    const { claim } = await send("a", 60n);
    expect(await refusal(() => send("a", 10n, "second"))).toBe("ERR_EGRESS_DISPATCH_IN_PROGRESS");
    await claim?.retain(DELIVERED);
    expect([(await send("a", 10n, "third")).retained, await used()]).toEqual([DELIVERED, 60n]);
  });

  test("a token that was signed before reserves nothing", async () => {
    const { send, used } = await setUp();
    await send("a", 30n, "token");
    expect([(await send("b", 30n, "token")).repeats, await used()]).toEqual([1, 30n]);
  });

  test("of requests that begin together, each key gets one claim", async () => {
    const { outcomes } = await setUp();
    await (await outcomes.begin(request("old"))).claim?.retain(DELIVERED);
    const begun = ["a", "old", "a", "b"].map((id) =>
      outcomes.begin(request(id)).then(
        ({ claim }) => (claim ? "claimed" : "retained"),
        ({ code }) => code,
      ),
    );
    expect(await Promise.all(begun)).toEqual(["claimed", "retained", "ERR_EGRESS_DISPATCH_IN_PROGRESS", "claimed"]);
    expect(outcomes.entries).toBe(3);
  });
});
