// Whatever happens to Valkey, no call gets through unchecked, and the replicas recover by themselves.
import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { cleanUp, eventually, onCleanUp } from "../../support/binary.ts";
import { type Answered, answered, sendMessage } from "../../support/messages.ts";
import { type Replica, startReplicas } from "../../support/replica.ts";
import { type MockAgent, Site } from "../../support/site.ts";
import { PASSWORD, startValkey, type ValkeyServer } from "../../support/valkey.ts";
import { valkeyReplica } from "../../support/valkey-replica.ts";

const UNAVAILABLE = "503 ERR_REPLAY_AUTHORITY_UNAVAILABLE";
const QUARANTINED = "503 ERR_REPLAY_AUTHORITY_QUARANTINED";
const NO_STATE = "503 ERR_STATE_STORE_UNAVAILABLE";
const REPLAY = "403 ERR_DPOP_REPLAY";

let server: ValkeyServer;
let site: Site;
let caller: Site;
let agent: MockAgent;
let one: Replica;
let two: Replica;
let key: Record<string, string>;
/** Credentials that `one` accepted before the test began. */
let used: Record<string, string>;

beforeAll(async () => {
  [server, site, caller] = await Promise.all([
    startValkey(),
    Site.init("orders", "--profile", "full"),
    Site.init("caller"),
  ]);
  onCleanUp(server.stop);
  await site.usePostgres();
  await site.add(caller);
  site.edit((config) => {
    config.access.rate_limits = { total: "1000/h" };
  });
  key = { authorization: `Bearer ${await site.must("key", "create", "ann")}` };
  agent = site.agent();
  [one, two] = [valkeyReplica(site, server), valkeyReplica(site, server)];
  await startReplicas(one, two);
});
afterAll(cleanUp);

beforeEach(async () => {
  await Promise.all([one.ready(), two.ready()]);
  used = caller.credentials(site);
  expect(await outcome(one, used)).toBe("ok");
  agent.calls.length = 0;
});

function send(at: Replica, credentials = caller.credentials(site)): Promise<Answered> {
  return answered(at.a2a(sendMessage(), credentials));
}

async function outcome(at: Replica, credentials?: Record<string, string>): Promise<string> {
  const { status, code } = await send(at, credentials);
  return code ? `${status} ${code}` : "ok";
}

/** What a new proof, an API key and the readiness probe get at the same moment. */
function observe(at: Replica): Promise<[proof: string, key: string, readiness: number]> {
  return Promise.all([outcome(at), outcome(at, key), at.readiness().then(({ status }) => status)]);
}

async function expectRecovery(...replicas: Replica[]): Promise<void> {
  expect(agent.calls).toEqual([]);
  for (const replica of replicas) {
    await replica.ready();
    expect([await outcome(replica, used), ...(await observe(replica))]).toEqual([REPLAY, "ok", "ok", 200]);
  }
}

test("a frozen server times out, then counts as down, and has lost nothing when it thaws", async () => {
  const hasty = valkeyReplica(site, server, { operation_timeout_ms: 1000 });
  await startReplicas(hasty);
  server.freeze();
  try {
    expect(await observe(hasty)).toEqual(["503 ERR_REPLAY_AUTHORITY_TIMEOUT", NO_STATE, 503]);
    await eventually(async () => (await outcome(hasty)) === UNAVAILABLE);
  } finally {
    server.thaw();
  }
  await expectRecovery(hasty, two);
  await hasty.stop();
});

test("a dead server closes both, and one that comes back from an older snapshot passes no used proof", async () => {
  await server.admin("SAVE");
  used = caller.credentials(site);
  expect(await outcome(one, used)).toBe("ok");
  agent.calls.length = 0;
  await server.kill();
  for (const replica of [one, two]) expect(await observe(replica)).toEqual([UNAVAILABLE, NO_STATE, 503]);
  expect((await fetch(`${one.made.loopback_url}/healthz`)).status).toBe(200);

  expect(await two.stop()).toBe(0);
  await two.start();
  expect(await observe(two)).toEqual([UNAVAILABLE, NO_STATE, 503]);
  await server.restart();
  await eventually(async () => (await outcome(two, used)) === REPLAY);
  await expectRecovery(one, two);
});

test("an emptied server is quarantined, and afterwards passes no used proof", async () => {
  await server.flush();
  expect(await outcome(two, used)).toBe(QUARANTINED);
  await expectRecovery(one, two);
});

test("the default quarantine is two minutes, says how long is left, and lets API keys through", async () => {
  const patient = valkeyReplica(site, server, { cold_start_quarantine_seconds: undefined });
  await server.flush();
  await patient.start();
  const { status, code, headers } = await send(patient);
  expect([`${status} ${code}`, agent.calls]).toEqual([QUARANTINED, []]);
  expect(Number(headers.get("retry-after"))).toBeWithin(60, 122);
  expect(await observe(patient)).toEqual([QUARANTINED, "ok", 503]);
  await patient.stop();
});

test("a full server is saturated but ready", async () => {
  await server.admin("CONFIG", "SET", "maxmemory", "1");
  const seen = await observe(two);
  await server.admin("CONFIG", "SET", "maxmemory", "0");
  expect(seen).toEqual(["503 ERR_REPLAY_AUTHORITY_SATURATED", NO_STATE, 200]);
  await expectRecovery(two);
});

test("a server that may evict is incompatible, and the log names the setting", async () => {
  await server.admin("CONFIG", "SET", "maxmemory-policy", "allkeys-lru");
  const seen = [await outcome(two), (await two.readiness()).status];
  await server.admin("CONFIG", "SET", "maxmemory-policy", "noeviction");
  expect(seen).toEqual(["503 ERR_REPLAY_AUTHORITY_INCOMPATIBLE", 503]);
  await eventually(() => two.log.includes("set maxmemory-policy noeviction"));
  await expectRecovery(two);
});

test("a wrong password is unavailable, and no password is ever written out", async () => {
  const mistaken = await valkeyReplica(site, server, { url: server.url.replace("s3cret", "mistaken") }).start();
  expect([await observe(mistaken), agent.calls]).toEqual([[UNAVAILABLE, NO_STATE, 503], []]);
  expect(mistaken.log).toContain("the user or password");
  await mistaken.stop();
  const written = [mistaken, one, two].map((replica) => replica.log + JSON.stringify(replica.audit())).join();
  for (const secret of ["mistaken", "s3cret", PASSWORD.slice(7)]) expect(written).not.toContain(secret);
});

test("a server with a new CA is refused until sidecar.tls_ca_file has it, which needs no restart", async () => {
  await server.replaceCa();
  await eventually(() => two.log.includes("sidecar.tls_ca_file"));
  expect(await observe(two)).toEqual([UNAVAILABLE, NO_STATE, 503]);
  for (const replica of [one, two]) writeFileSync(replica.path("outbound-ca.pem"), server.caPem);
  await expectRecovery(one, two);
});

test("without a database, replicas serve the unary profile, and a policy is refused with the way to upgrade", async () => {
  const plain = await Site.init("plain", "--profile", "unary");
  const replicas = [valkeyReplica(plain, server), valkeyReplica(plain, server)] as const;
  const { calls } = plain.agent();
  await startReplicas(...replicas);
  const proof = plain.credentials(plain);
  expect([await outcome(replicas[0], proof), await outcome(replicas[1], proof), calls.length]).toEqual([
    "ok",
    REPLAY,
    1,
  ]);
  expect((await replicas[0].readiness()).json).toMatchObject({ replay_backend: "valkey" });
  expect((await replicas[0].cli("peer", "block", "spiffe://other.example/*")).stderr).toContain(
    "Set sidecar.database_url",
  );
  await plain.must("peer", "block", "spiffe://other.example/*");
  await expect(valkeyReplica(plain, server).start()).rejects.toThrow("aac-sidecar state import");
});
