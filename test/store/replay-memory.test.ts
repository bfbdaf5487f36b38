import { afterAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import type { Proof } from "../../src/authority/proof.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { unixSeconds } from "../../src/lib/clock.ts";
import { type ForgottenProofs, isForgotten, withForgotten } from "../../src/store/forgotten-proofs.ts";
import { ReplayJournal } from "../../src/store/replay-journal.ts";
import { MemoryReplay, type MemoryReplayOptions } from "../../src/store/replay-memory.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { cleanUp, onCleanUp, tempFolder } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";

afterAll(cleanUp);

function proofAt(clock: TestClock, workload = "a.example/agent", jti: string = crypto.randomUUID()): Proof {
  const issuedAt = unixSeconds(clock);
  return { presenter: `spiffe://${workload}` as SpiffeId, jti, issuedAt, expiresAt: issuedAt + 60 };
}

function guard(clock: TestClock, options: Partial<MemoryReplayOptions> = {}): MemoryReplay {
  return new MemoryReplay({ maxEntries: 100, isShared: () => false, journal: undefined, clock, ...options });
}

test("a proof is claimed once, and one presenter cannot use up another's jti", async () => {
  const clock = new TestClock();
  const replay = guard(clock);
  await replay.claim(proofAt(clock, "a.example/agent", "1"));
  await replay.claim(proofAt(clock, "b.example/agent", "1"));
  expect(await refusal(() => replay.claim(proofAt(clock, "a.example/agent", "1")))).toBe("ERR_DPOP_REPLAY");
});

test("a full store refuses instead of evicting, and has room again after the retention", async () => {
  const clock = new TestClock();
  const [replay, proof] = [guard(clock, { maxEntries: 1 }), proofAt(clock)];
  await replay.claim(proof);
  clock.advance(119_000);
  expect(await refusal(() => replay.claim(proofAt(clock)))).toStartWith("ERR_REPLAY_AUTHORITY_SATURATED");
  expect(await refusal(() => replay.claim(proof))).toBe("ERR_DPOP_REPLAY");
  clock.advance(11_000);
  await replay.claim(proofAt(clock));
  expect(replay.size).toBe(1);
});

test("one organization cannot fill a shared store, under however many names", async () => {
  const clock = new TestClock();
  const replay = guard(clock, { isShared: () => true });
  for (let index = 0; index < 100; index++) await replay.claim(proofAt(clock, `a.example/${index}`)).catch(() => {});
  expect(replay.size).toBe(75);
  await replay.claim(proofAt(clock, "b.example/agent"));
});

test.each([1, 1000])("without a journal, a proof from %d ms before the start is refused", async (ms) => {
  const clock = new TestClock();
  const proof = proofAt(clock);
  clock.advance(ms);
  expect(await refusal(() => guard(clock).claim(proof))).toStartWith("ERR_DPOP_REPLAY: it was issued 1 s before");
});

test("the call that makes the store forget a claim cannot repeat it", async () => {
  const clock = new TestClock();
  const [replay, proof] = [guard(clock), proofAt(clock)];
  await replay.claim(proof);
  clock.advance(130_000);
  expect(await refusal(() => replay.claim(proof))).toStartWith("ERR_DPOP_REPLAY");
});

test.each([
  ["forward, then back", [3_600_000, -3_600_000], 20_000],
  ["back while time passes", [-200_000, 0], 200_000],
  ["back after the claim was forgotten", [0, -200_000], 200_000],
])("a clock stepped %s lets no proof pass twice", async (_, [before = 0, after = 0], passes) => {
  const clock = new TestClock();
  const [replay, proof] = [guard(clock), proofAt(clock)];
  await replay.claim(proof);
  clock.step(before);
  clock.advance(passes);
  await replay.claim(proofAt(clock));
  clock.step(after);
  expect(await refusal(() => replay.claim(proof))).toStartWith("ERR_DPOP_REPLAY");
});

test("a start an hour ahead shuts nobody out once the clock is corrected, and lets no earlier proof in", async () => {
  const clock = new TestClock();
  const earlier = proofAt(clock);
  clock.advance(1000);
  clock.step(3_600_000);
  const [replay, ownCall] = [guard(clock), proofAt(clock)];
  await replay.claim(ownCall);
  clock.advance(200_000);
  await replay.claim(proofAt(clock));
  clock.step(-3_600_000);
  await replay.claim(proofAt(clock));
  for (const proof of [earlier, ownCall])
    expect(await refusal(() => replay.claim(proof))).toStartWith("ERR_DPOP_REPLAY");
  clock.advance(3_400_000);
  expect(await refusal(() => replay.claim(ownCall))).toStartWith("ERR_DPOP_REPLAY");
});

test("however many proofs were forgotten while the clock was ahead, the true time stays open", () => {
  const sparse = (from: number, step: number): number[] => Array.from({ length: 300 }, (_, at) => from + at * step);
  const [before, ahead] = [sparse(0, 86_400), sparse(300 * 86_400 + 3600, 20)];
  const forgotten = [...before, ...ahead].reduce<ForgottenProofs>((all, expiry) => withForgotten(all, [expiry]), []);
  expect([forgotten.length, isForgotten(forgotten, 300 * 86_400)]).toEqual([64, false]);
  expect([...before, ...ahead].every((expiry) => isForgotten(forgotten, expiry))).toBe(true);
});

describe("with a journal", () => {
  function machine(): {
    clock: TestClock;
    start(boot?: string): Promise<{ replay: MemoryReplay; store: SqliteDatabase }>;
  } {
    const [clock, path] = [new TestClock(), join(tempFolder(), "working.sqlite")];
    let store: SqliteDatabase | undefined;
    onCleanUp(() => store?.close());
    const start = async (boot = "first boot"): Promise<{ replay: MemoryReplay; store: SqliteDatabase }> => {
      await store?.close();
      store = SqliteDatabase.open(path);
      return { store, replay: guard(clock, { journal: await ReplayJournal.open(store, boot, unixSeconds(clock)) }) };
    };
    return { clock, start };
  }

  test("restarts keep the used proofs, and accept an unused one from before", async () => {
    const { clock, start } = machine();
    const proofs = [proofAt(clock), proofAt(clock), proofAt(clock)];
    for (const [index, proof] of proofs.entries()) {
      const { replay } = await start();
      for (const used of proofs.slice(0, index))
        expect(await refusal(() => replay.claim(used))).toBe("ERR_DPOP_REPLAY");
      await replay.claim(proof);
      clock.advance(5000);
    }
  });

  test("after a reboot, which may have lost claims, every earlier proof is refused", async () => {
    const { clock, start } = machine();
    await start();
    const unused = proofAt(clock);
    clock.advance(5000);
    for (let restarts = 0; restarts < 2; restarts++) {
      const { replay } = await start("second boot");
      expect(await refusal(() => replay.claim(unused))).toContain("before the receiver's record");
    }
  });

  test("a claim that a start with a wrong clock dropped is not accepted after the next start", async () => {
    const { clock, start } = machine();
    const used = proofAt(clock);
    await (await start()).replay.claim(used);
    clock.step(86_400_000);
    await start();
    clock.step(-86_400_000);
    const { replay } = await start();
    expect(await refusal(() => replay.claim(used))).toStartWith("ERR_DPOP_REPLAY");
    clock.advance(1000);
    await replay.claim(proofAt(clock));
  });

  test("forgotten claims leave the file", async () => {
    const { clock, start } = machine();
    const { replay, store } = await start();
    for (let round = 0; round < 5; round++) {
      await Promise.all([replay.claim(proofAt(clock)), replay.claim(proofAt(clock))]);
      clock.advance(131_000);
    }
    expect(await store.read((tx) => tx.all("SELECT * FROM replay_claims"))).toHaveLength(2);
  });

  test("a claim that cannot be written is refused", async () => {
    const { clock, start } = machine();
    const { replay, store } = await start();
    await store.close();
    expect(await refusal(() => replay.claim(proofAt(clock)))).toBe("ERR_REPLAY_AUTHORITY_UNAVAILABLE");
  });
});
