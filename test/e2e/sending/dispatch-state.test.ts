// IdempotencyStore outlast the process, are never evicted, and belong to one owner.
import { Database } from "bun:sqlite";
import { afterAll, expect, test } from "bun:test";
import { chmodSync, existsSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { cleanUp, eventually, freePort } from "../../support/binary.ts";
import { agentMessage, envelope, type Json, resultFor, verdict } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import type { MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const STATE_FILE = "state/a2a-egress.db";
const OUTCOME_BYTES = 262_236;

/** A site that dispatches to itself, under the name `self`. */
async function talkingToItself(egress: Json = {}): Promise<[VendorSite, MockAgent]> {
  const site = await VendorSite.create("solo");
  return [site.destination("self", site).limit({}, egress), site.agent()];
}

/** Stops the sidecar, and starts it as if `seconds` had passed for its outcomes. */
async function restartLater(site: VendorSite, seconds: number): Promise<void> {
  await site.stop();
  const database = new Database(site.path(STATE_FILE));
  database.run("UPDATE outcomes SET claimed_at = claimed_at - ?1, deadline = deadline - ?1", [seconds * 1000]);
  database.close();
  await site.start();
}

test("an outcome survives kill -9, and its id is new again only after the retention", async () => {
  const [site, agent] = await talkingToItself({ retention_seconds: 600 });
  const sent = envelope("self");
  const { text } = await (await site.start()).dispatch(sent);
  await site.stop("SIGKILL");
  expect((await (await site.start()).dispatch(sent)).text).toBe(text);
  await restartLater(site, 480);
  expect((await site.dispatch(sent)).text).toBe(text);
  expect(agent.calls).toHaveLength(1);
  await restartLater(site, 120);
  expect(verdict(await site.dispatch({ ...sent, task_ref: "another" }))).toBe("200");
  expect(agent.calls).toHaveLength(2);
  expect(statSync(site.path(STATE_FILE)).mode & 0o777).toBe(0o600);
});

test("a claim that a crash orphaned is in progress until its deadline, then uncertain, and is never sent again", async () => {
  const peer = new MockPeer(() => new Promise(() => {}));
  const site = await VendorSite.create("solo");
  await site.destination("peer", site, { url: `${peer.url}/a2a/v1`, timeout_ms: 60_000 }).start();
  const sent = envelope("peer");
  const attempt = site.dispatch(sent).catch(() => "cut off");
  await eventually(() => peer.requests.length);
  await site.stop("SIGKILL");
  expect(await attempt).toBe("cut off");
  await site.start();
  expect(verdict(await site.dispatch(sent))).toBe("409 ERR_EGRESS_DISPATCH_IN_PROGRESS");
  await restartLater(site, 60);
  const uncertain = await site.dispatch(sent);
  expect(verdict(uncertain)).toBe("502 ERR_A2A_DISPATCH_UNCERTAIN");
  expect((await site.dispatch(sent)).text).toBe(uncertain.text);
  expect(peer.requests).toHaveLength(1);
});

test.each([
  ["max_entries_per_pair", 2],
  ["max_reserved_cached_bytes_per_pair", 3 * OUTCOME_BYTES - 1],
])("at %s, a new id is refused unclaimed until others expire", async (setting, value) => {
  const [site, agent] = await talkingToItself({ [setting]: value, retention_seconds: 600 });
  await site.start();
  const [one, two, three] = [envelope("self"), envelope("self"), envelope("self")];
  const [first] = [await site.dispatch(one), await site.dispatch(two)];
  const full = await site.dispatch(three);
  expect(verdict(full)).toBe("503 ERR_EGRESS_IDEMPOTENCY_SATURATED");
  expect(full.json.error.detail).toContain(setting);
  expect((await site.dispatch(one)).text).toBe(first?.text);
  expect(site.audit().at(-1)).toMatchObject({
    egress_entries: 2,
    egress_reserved_cached_bytes: 2 * OUTCOME_BYTES,
    egress_saturation_rejections_total: 1,
    egress_cached_hits_total: 1,
  });
  await restartLater(site, 0);
  expect(verdict(await site.dispatch(three))).toBe("503 ERR_EGRESS_IDEMPOTENCY_SATURATED");
  expect(agent.calls).toHaveLength(2);
  await restartLater(site, 600);
  expect(verdict(await site.dispatch(three))).toBe("200");
  expect(site.audit().at(-1)).toMatchObject({ egress_entries: 1, egress_expired_reclaimed_total: 2 });
});

test.skipIf(!existsSync("/dev/full"))(
  "with a failing audit sink, a retry is never told that nothing was done",
  async () => {
    const peer = new MockPeer(() => resultFor({ id: 1 }, { message: agentMessage("ok") }));
    const site = await VendorSite.create("solo");
    const startWith = (sink: string) => site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { sink })).start();
    const sent = envelope("peer");
    site.destination("peer", site, { url: peer.url });
    await startWith("/dev/full");
    const verdicts = [];
    for (const body of [sent, sent, envelope("peer")]) verdicts.push(verdict(await site.dispatch(body)));
    expect(verdicts).toEqual(["500 ERR_OUTCOME_WITHHELD", "500 ERR_OUTCOME_WITHHELD", "503 ERR_AUDIT_UNAVAILABLE"]);
    await site.stop();
    await startWith("none");
    expect([verdict(await site.dispatch(sent)), peer.requests.length]).toEqual(["200", 1]);
  },
);

test("a second owner of the state file is refused, and the first goes on", async () => {
  const [site] = await talkingToItself();
  await site.start();
  site.edit(({ sidecar }) => Object.assign(sidecar, { external_port: freePort(), loopback_port: freePort() }));
  expect(await site.cli()).toMatchObject({ code: 1, stderr: expect.stringContaining("Another process owns") });
  expect(verdict(await site.dispatch(envelope("self")))).toBe("200");
});

// biome-ignore format: one case a line
test.each<[string, string, (site: VendorSite, file: string) => unknown]>([
  ["in a missing folder", "does not exist", (site) => site.limit({}, { state_file: site.path("absent/egress.db") })],
  ["that is no database", "corrupt", (_, file) => writeFileSync(file, "x".repeat(8192), { mode: 0o600 })],
  ["that is empty", "truncated", (_, file) => writeFileSync(file, "", { mode: 0o600 })],
  ["that others may read", "chmod 600", (_, file) => [writeFileSync(file, "x"), chmodSync(file, 0o644)]],
])("a state file %s stops the start", async (_, cause, spoil) => {
  const site = await VendorSite.create("solo");
  spoil(site, site.path(STATE_FILE));
  expect(await site.cli()).toMatchObject({ code: 1, stderr: expect.stringContaining(cause) });
});

test("the vendor's state file is left as it is, and holds up a start while its ids may be retried", async () => {
  const bbolt = Buffer.alloc(4096);
  bbolt.writeUInt32LE(0xed0cdaed, 16);
  const [[young], [old]] = await Promise.all([talkingToItself(), talkingToItself()]);
  for (const site of [young, old]) writeFileSync(site.path(STATE_FILE), bbolt);
  utimesSync(old.path(STATE_FILE), 0, Date.now() / 1000 - 86_401);

  expect(await young.cli()).toMatchObject({ code: 1, stderr: expect.stringContaining("--forget-vendor-retries") });
  await Promise.all([young.start({ args: ["--forget-vendor-retries"] }), old.start()]);
  for (const site of [young, old]) {
    const sent = envelope("self");
    const { status, text } = await site.dispatch(sent);
    await site.stop();
    expect([status, (await (await site.start()).dispatch(sent)).text]).toEqual([200, text]);
    expect(readFileSync(site.path(STATE_FILE))).toEqual(bbolt);
    expect(statSync(site.path(`${STATE_FILE}.sqlite`)).mode & 0o777).toBe(0o600);
  }
});
