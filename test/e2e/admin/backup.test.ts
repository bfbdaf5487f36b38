// A backup of a busy site restores whole, and the restored site starts suspended.
import { afterAll, beforeAll, expect, test } from "bun:test";
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { backUpUnderLoad, restoredSite } from "../../support/backups.ts";
import { cleanUp, cli, run, tempFolder } from "../../support/binary.ts";
import { jsonOf } from "../../support/console.ts";
import { example, runShell } from "../../support/docs.ts";
import { eventsAt, Requester, workerSite } from "../../support/hosted.ts";
import { answered, sendMessage } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

let site: Site;
let archive: string;

beforeAll(async () => {
  site = await (await workerSite("desk")).start();
  await (await Requester.withKey(site, "ana")).open();
  archive = join(tempFolder(), "desk.tar.gz");
  await site.must("backup", archive);
});

/** The archive again, after `change` has been at its unpacked files. */
async function altered(change: (folder: string) => unknown): Promise<string> {
  const [folder, file] = [tempFolder(), join(tempFolder(), "altered.tar.gz")];
  await run(["tar", "-xzf", archive, "-C", folder]);
  change(folder);
  const entries = readdirSync(folder, { recursive: true, withFileTypes: true }).filter((entry) => !entry.isDirectory());
  const names = entries.map((entry) => join(entry.parentPath, entry.name).slice(folder.length + 1));
  await run(["tar", "-czf", file, "-C", folder, ...names]);
  return file;
}

function written(content: Uint8Array | string): string {
  const file = join(tempFolder(), "file");
  writeFileSync(file, content);
  return file;
}

test("backups under load fail no call, and restore with all that was acknowledged before them", () =>
  backUpUnderLoad(2));

test("the archive is private, holds the keys, and is never overwritten", async () => {
  const names = (await run(["tar", "-tzf", archive])).stdout.trim().split("\n");
  expect(statSync(archive).mode & 0o777).toBe(0o600);
  expect(names).toContainValues([
    "keep/ca.key",
    "sidecar/root.key",
    "agent/pairing.secret",
    "state/policy.json",
    "state/audit.jsonl",
  ]);
  expect(names.filter((name) => /sock|wal|tmp|lock/.test(name))).toEqual([]);
  const before = readFileSync(archive);
  expect(await site.cli("backup", archive)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("never overwrites"),
  });
  expect(readFileSync(archive).equals(before)).toBe(true);
  expect(site.audit()).toContainEqual(expect.objectContaining({ event_type: "admin", action: "state.copy" }));
});

test("the manual's commands run", async () => {
  const script = ["backup", "restore"].map((name) => example("docs/guides/backups.md", name)).join("");
  const { code, stderr } = await runShell(script, site.folder);
  expect([code, stderr]).toEqual([0, expect.stringContaining("The site is suspended")]);
});

test("the sidecar still owns its databases after a backup", async () => {
  const second = await cli(["-config", site.made.config]);
  expect([second.code, second.stderr]).toEqual([1, expect.stringContaining("Another process owns")]);
});

test("a restored site says why it is suspended, keeps its open tasks, and forgets no later proof or cursor", async () => {
  const [old, peer] = await Promise.all([workerSite("moving"), Site.init("peer")]);
  await old.add(peer);
  await old.start();
  const key = await old.must("key", "create", "ana");
  const task = await Requester.as(peer, old).open("keep me");
  const file = join(tempFolder(), "moving.tar.gz");
  await old.must("backup", file);
  const credentials = peer.credentials(old);
  const atOnce = { configuration: { returnImmediately: true } };
  expect((await answered(old.a2a(sendMessage("later", {}, atOnce), credentials))).status).toBe(200);
  const { cursor } = (await old.paired("/v1/agent/events", {})).json;
  await old.stop();
  // Proofs are dated in whole seconds.
  await Bun.sleep(1000);

  const restored = await (await restoredSite(old, file)).start();
  expect(restored.log).toContain("restored from a backup");
  expect(await restored.must("status")).toMatch(/Suspended since .*\n.*no revocation, spending or dispatch id after/);
  const refused = await answered(restored.a2a(sendMessage(), { authorization: `Bearer ${key}` }));
  expect(refused.json.error.code).toBe("ERR_ACCESS_DENIED");
  // An ordinary suspension cancels open tasks within this time.
  await Bun.sleep(500);
  await restored.must("resume");
  expect((await Requester.as(peer, restored).task(task.id)).status.state).toBe("TASK_STATE_SUBMITTED");
  expect((await answered(restored.a2a(sendMessage("later", {}, atOnce), credentials))).status).toBeWithin(400, 500);
  const fresh = await Requester.as(peer, restored).open("new");
  const { events } = (await restored.paired("/v1/agent/events", { after: cursor })).json;
  expect(events.map((event: { payload: { taskId: string } }) => event.payload.taskId)).toEqual([fresh.id]);
  expect(await eventsAt(restored)).toHaveLength(2);
});

test("a killed site is backed up with its log, and paths outside its folder move into the restored one", async () => {
  const [killed, elsewhere] = [await workerSite("killed"), tempFolder()];
  renameSync(killed.path("sidecar/root.key"), join(elsewhere, "root.key"));
  killed.edit(({ sidecar, tenant, a2a }) => {
    tenant.signing_key_file = join(elsewhere, "root.key");
    sidecar.state_dir = join(elsewhere, "state");
    sidecar.telemetry.sink = killed.path("audit.jsonl");
    a2a.egress_idempotency.state_file = join(elsewhere, "outcomes.db");
  });
  await killed.start();
  const task = await (await Requester.withKey(killed, "ana")).open();
  await killed.stop("SIGKILL");
  const file = join(tempFolder(), "killed.tar.gz");
  await killed.must("backup", file);
  const restored = await restoredSite(killed, file);
  expect(JSON.parse(readFileSync(join(elsewhere, "state/policy.json"), "utf8")).suspended).toBeUndefined();
  for (const folder of [elsewhere, killed.folder]) rmSync(folder, { recursive: true });
  await restored.start();
  expect((await jsonOf(restored, "task", "list")).tasks).toMatchObject([{ id: task.id }]);
  expect(existsSync(restored.path(`outside${elsewhere}/outcomes.db`))).toBe(true);
});

test("a link in the agent's folder is not followed", async () => {
  rmSync(site.path("agent/local-token"));
  symlinkSync(site.path("keep/ca.key"), site.path("agent/local-token"));
  const { files, left_out } = await jsonOf(site, "backup", join(tempFolder(), "linked.tar.gz"));
  expect([files.includes("agent/local-token"), left_out]).toEqual([false, [expect.stringContaining("it is a link")]]);
});

test("restore refuses a bad archive, and leaves nothing behind", async () => {
  const whole = readFileSync(archive);
  const flipped = Buffer.from(whole);
  flipped.writeUInt8(flipped.readUInt8(whole.length >> 1) ^ 1, whole.length >> 1);
  const manifestOf = (folder: string): string => join(folder, "aac-backup.json");
  const cases: [string, string][] = [
    [written(whole.subarray(0, -20)), "is damaged"],
    [written(flipped), "is damaged"],
    [written(""), "is damaged"],
    [written("not an archive\n"), "is damaged"],
    [join(tempFolder(), "absent"), "does not exist"],
    [await altered((folder) => writeFileSync(join(folder, "state/policy.json"), "{}")), "does not match its checksum"],
    [await altered((folder) => rmSync(join(folder, "keep/ca.key"))), "keep/ca.key is missing"],
    [await altered((folder) => writeFileSync(join(folder, "trust/more.pem"), "")), "does not list trust/more.pem"],
    [await altered((folder) => symlinkSync(tempFolder(), join(folder, "link"))), "other than plain files"],
    [await altered((folder) => writeFileSync(manifestOf(folder), '{"version": 2}')), "from a newer release"],
  ];
  for (const [file, reason] of cases) {
    const target = join(tempFolder(), "site");
    const { code, stderr } = await cli(["restore", file, target]);
    expect([code, stderr, existsSync(target)]).toEqual([1, expect.stringContaining(reason), false]);
  }
});

test("restore takes an empty folder, and never one that holds something", async () => {
  const target = join(tempFolder(), "site");
  mkdirSync(target);
  expect((await cli(["restore", archive, target])).code).toBe(0);
  expect(statSync(join(target, "keep/ca.key")).mode & 0o777).toBe(0o600);
  writeFileSync(join(target, "keep/ca.key"), "mine");
  expect(await cli(["restore", archive, target])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("never overwrites"),
  });
  expect(readFileSync(join(target, "keep/ca.key"), "utf8")).toBe("mine");
});

test("doctor finds a damaged database, and backup refuses to copy it", async () => {
  const integrity = async (): Promise<unknown> =>
    JSON.parse((await site.cli("doctor", "--json")).stdout).findings.filter(
      ({ check }: { check: string }) => check === "integrity",
    );
  expect(await integrity()).toMatchObject([{ status: "ok", message: expect.stringContaining("2 databases") }]);
  await site.stop();
  const path = site.path("state/working.sqlite");
  writeFileSync(path, readFileSync(path).fill(0x55, 3 * 4096, 6 * 4096));
  expect(await integrity()).toMatchObject([
    { status: "failed", message: expect.stringContaining(`${path} is damaged`) },
  ]);
  const file = join(tempFolder(), "damaged.tar.gz");
  expect([(await site.cli("backup", file)).stderr, existsSync(file)]).toEqual([
    expect.stringContaining("is damaged"),
    false,
  ]);
});
