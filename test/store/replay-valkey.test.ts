import { afterEach, beforeEach, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import type { Proof } from "../../src/authority/proof.ts";
import { CLAIM_RETENTION_MS } from "../../src/authority/replay.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { type Clock, systemClock, unixSeconds } from "../../src/lib/clock.ts";
import { Refusal } from "../../src/lib/errors.ts";
import type { ValkeyOptions } from "../../src/store/valkey/client.ts";
import { ValkeyReplay } from "../../src/store/valkey/replay.ts";
import { eventually } from "../support/binary.ts";
import { startValkey, type ValkeyServer } from "../support/valkey.ts";

const RECEIVER = "spiffe://b.example/agent";
const QUARANTINE_MS = 120_000;
const QUARANTINED = "ERR_REPLAY_AUTHORITY_QUARANTINED";
const UNAVAILABLE = "ERR_REPLAY_AUTHORITY_UNAVAILABLE";
const INCOMPATIBLE = "ERR_REPLAY_AUTHORITY_INCOMPATIBLE";

let server: ValkeyServer;
/** It starts ahead of the server's clock, so that it alone decides when an epoch begins. */
let now: number;
const clock: Clock = { ...systemClock, now: () => now, elapsed: () => now };

beforeEach(async () => {
  server = await startValkey();
  now = (Math.floor(Date.now() / 1000) + 600) * 1000;
});
afterEach(() => server.stop());

function proof(aheadSeconds = 0): Proof {
  const issuedAt = unixSeconds(clock) + aheadSeconds;
  return { presenter: "spiffe://a.example/agent" as SpiffeId, jti: randomUUID(), issuedAt, expiresAt: issuedAt + 60 };
}

function outcome(guard: ValkeyReplay, presented = proof()): Promise<string> {
  return guard.claim(presented).then(
    () => "ok",
    (error: unknown) => Refusal.from(error).code,
  );
}

async function replica(quarantineMs = QUARANTINE_MS, options: Partial<ValkeyOptions> = {}): Promise<ValkeyReplay> {
  return new ValkeyReplay(await server.connect({ namespace: RECEIVER, ...options }), { quarantineMs, clock });
}

async function established(quarantineMs = QUARANTINE_MS, options: Partial<ValkeyOptions> = {}): Promise<ValkeyReplay> {
  const guard = await replica(quarantineMs, options);
  await eventually(async () => (await outcome(guard)) === QUARANTINED);
  now += quarantineMs + 1000;
  return guard;
}

test("an epoch that a clock began while it was ahead is begun again once the clock is corrected", async () => {
  now += 3_600_000;
  const guard = await established();
  now -= 3_600_000;
  expect(await outcome(guard)).toBe(QUARANTINED);
  now += QUARANTINE_MS + 1000;
  expect(await outcome(guard)).toBe("ok");
});

test("a fresh server is quarantined from the first connection, and says for how long", async () => {
  const guard = await replica();
  await eventually(async () => (await server.admin("EXISTS", `aac:1:{${RECEIVER}}:epoch`)) === 1);
  now += QUARANTINE_MS - 4500;
  expect(await guard.ready()).toBe(false);
  expect(await guard.claim(proof()).catch((error) => error)).toMatchObject({ code: QUARANTINED, retryAfterSeconds: 5 });
  now += 4500;
  expect(await guard.ready()).toBe(true);
  expect(await outcome(guard)).toBe("ok");
});

test("a new replica of an established epoch is ready at once, and knows the claims", async () => {
  const [first, used] = [await established(), proof()];
  expect(await outcome(first, used)).toBe("ok");
  const second = await replica();
  expect(await second.ready()).toBe(true);
  expect(await outcome(second, used)).toBe("ERR_DPOP_REPLAY");
  expect(await outcome(second, { ...used, presenter: "spiffe://c.example/agent" as SpiffeId })).toBe("ok");
  expect(await outcome(await replica(QUARANTINE_MS, { namespace: `${RECEIVER}2` }))).toBe(QUARANTINED);
});

test("an agent that connects late shares its site's epoch, and so has no quarantine of its own", async () => {
  await established();
  const valkey = await server.connect({ namespace: `${RECEIVER}2` });
  const [late, used] = [new ValkeyReplay(valkey, { quarantineMs: QUARANTINE_MS, clock, site: RECEIVER }), proof()];
  expect([await outcome(late, used), await outcome(late, used)]).toEqual(["ok", "ERR_DPOP_REPLAY"]);
  await server.flush();
  expect(await outcome(late, used)).toBe(QUARANTINED);
});

test("of many claims of one proof at two replicas, one wins", async () => {
  const [guards, presented] = [[await established(), await replica()], proof()];
  const outcomes = await Promise.all(
    guards.flatMap((guard) => Array.from({ length: 50 }, () => outcome(guard, presented))),
  );
  expect(outcomes.sort()).toEqual([...Array(99).fill("ERR_DPOP_REPLAY"), "ok"]);
});

test("a claim outlasts its proof, even when the server's clock is behind", async () => {
  const [guard, presented] = [await established(), proof(30)];
  await guard.claim(presented);
  const [key = ""] = (await server.admin("KEYS", "*:proof:*")) as string[];
  expect(await server.admin("PEXPIRETIME", key)).toBeGreaterThan((presented.expiresAt + 1) * 1000);
  expect(await server.admin("PTTL", key)).toBeGreaterThan(CLAIM_RETENTION_MS);
});

const LOSSES: Record<string, () => Promise<unknown>> = {
  emptied: () => server.flush(),
  "restarted from an older snapshot": () => server.restart(),
};

for (const [loss, lose] of Object.entries(LOSSES)) {
  test.each([0, 5000, QUARANTINE_MS])(
    `a server ${loss} passes no used proof (quarantine %d ms)`,
    async (quarantineMs) => {
      const guard = await established(quarantineMs);
      // The oldest proof below must be younger than the epoch.
      now += 30_000;
      await server.admin("SAVE");
      const accepted: Proof[] = [];
      for (const presented of [-30, 0, 1, 5, 6, 30].map(proof)) {
        if ((await outcome(guard, presented)) === "ok") accepted.push(presented);
      }
      expect(accepted).toHaveLength({ 0: 2, 5000: 4 }[quarantineMs] ?? 6);
      await lose();
      await eventually(async () => (await outcome(guard)) === QUARANTINED);
      for (let second = 0; second <= 121; second++, now += 1000) {
        for (const presented of accepted) expect(await outcome(guard, presented)).not.toBe("ok");
        expect(await guard.ready()).toBe(
          second >= Math.max(quarantineMs / 1000, Math.min(quarantineMs / 1000, 30) + 1),
        );
      }
      expect(await outcome(guard)).toBe("ok");
    },
  );
}

test("a short quarantine names itself when it refuses a proof dated ahead", async () => {
  expect(await (await established(2000)).claim(proof(3)).catch((error) => error)).toMatchObject({
    code: "ERR_DPOP_TIME",
    detail: expect.stringContaining("cold_start_quarantine_seconds"),
  });
});

/** Makes `replica` follow `primary`. Each test server has a CA of its own. */
async function follow(replica: ValkeyServer, primary: ValkeyServer): Promise<void> {
  await primary.admin("ACL", "SETUSER", "follower", "on", ">secret", "+psync", "+replconf", "+ping");
  await primary.admin("CONFIG", "SET", "repl-diskless-sync-delay", "0");
  const settings = {
    "tls-replication": "yes",
    "tls-ca-cert-file": primary.caFile,
    masteruser: "follower",
    masterauth: "secret",
  };
  await replica.admin("CONFIG", "SET", ...Object.entries(settings).flat());
  await replica.admin("REPLICAOF", "127.0.0.1", String(primary.port));
}

test("a primary that has had a replica must be fenced, and is then not ready without one", async () => {
  const [guard, follower] = [
    await established(0, { url: server.url.replace("valkeys:", "rediss:") }),
    await startValkey(),
  ];
  try {
    await follow(follower, server);
    await eventually(async () => (await outcome(guard)) === INCOMPATIBLE);
    await server.admin("CONFIG", "SET", "min-replicas-to-write", "1");
    await eventually(async () => (await outcome(guard)) === QUARANTINED);
    now += 2000;
    expect([await outcome(guard), await guard.ready()]).toEqual(["ok", true]);
    await follower.admin("REPLICAOF", "NO", "ONE");
    await eventually(async () => !(await guard.ready()));
    expect(await outcome(guard)).toBe(UNAVAILABLE);
  } finally {
    await follower.stop();
  }
});

test("a replica server decides nothing, and its promotion needs a fence and begins a new epoch", async () => {
  const [guard, primary] = [await established(), await startValkey()];
  try {
    await server.admin("REPLICAOF", "127.0.0.1", String(primary.port));
    expect(await outcome(guard)).toBe(UNAVAILABLE);
    await server.admin("REPLICAOF", "NO", "ONE");
    expect(await server.admin("EXISTS", `aac:1:{${RECEIVER}}:epoch`)).toBe(1);
    await eventually(async () => (await outcome(guard)) === INCOMPATIBLE);
    await server.admin("CONFIG", "SET", "min-replicas-to-write", "1");
    expect(await outcome(guard)).toBe(UNAVAILABLE);
    await follow(primary, server);
    await eventually(async () => (await outcome(guard)) === QUARANTINED);
  } finally {
    await primary.stop();
  }
});

test.each(["allkeys-lru", "volatile-ttl"])("%s is incompatible for as long as it is set", async (policy) => {
  const guard = await established();
  await server.admin("CONFIG", "SET", "maxmemory-policy", policy);
  expect([await outcome(guard), await guard.ready()]).toEqual([INCOMPATIBLE, false]);
  await server.admin("CONFIG", "SET", "maxmemory-policy", "noeviction");
  expect(await outcome(guard)).toBe("ok");
});

test("an eviction between two calls begins a new epoch", async () => {
  const [guard, used] = [await established(), proof()];
  await guard.claim(used);
  await server.admin("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", "1");
  await eventually(async () => (await server.admin("DBSIZE")) === 1);
  await server.admin("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", "0");
  expect(await outcome(guard, used)).toBe(QUARANTINED);
});

test("an ACL without INFO is incompatible, and the log says so once", async () => {
  await server.admin("ACL", "SETUSER", "sidecar", "-info");
  const lines: string[] = [];
  const guard = new ValkeyReplay(await server.connect({}, lines), { quarantineMs: 0, clock });
  expect([await outcome(guard), await outcome(guard), await guard.ready()]).toEqual([
    INCOMPATIBLE,
    INCOMPATIBLE,
    false,
  ]);
  expect(lines.filter((line) => line.includes("WARN"))).toHaveLength(1);
});

test("a server whose clock is far ahead would forget too early, so it is incompatible", async () => {
  now = Date.now() - 200_000;
  const guard = await replica(0);
  expect([await outcome(guard), await guard.ready()]).toEqual([INCOMPATIBLE, false]);
});

test("a full server is saturated but ready, and keeps its claims", async () => {
  const [guard, used] = [await established(), proof()];
  await guard.claim(used);
  await server.admin("CONFIG", "SET", "maxmemory", "1");
  expect(await outcome(guard)).toBe("ERR_REPLAY_AUTHORITY_SATURATED");
  expect([await outcome(guard, used), await guard.ready()]).toEqual(["ERR_DPOP_REPLAY", true]);
  await server.admin("CONFIG", "SET", "maxmemory", "0");
  expect(await outcome(guard)).toBe("ok");
});

test("a frozen server times out and keeps its epoch; a dead one is unavailable", async () => {
  const guard = await established(QUARANTINE_MS, { operationTimeoutMs: 200 });
  server.freeze();
  expect([await outcome(guard), await guard.ready()]).toEqual(["ERR_REPLAY_AUTHORITY_TIMEOUT", false]);
  server.thaw();
  await eventually(async () => (await outcome(guard)) === "ok");
  await server.kill();
  expect([await outcome(guard), await guard.ready()]).toEqual([UNAVAILABLE, false]);
});
