// Strangers cannot make the audit grow without bound, and every reader follows it into its rotated and compressed files.
import { afterAll, expect, test } from "bun:test";
import { appendFileSync, readdirSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { FollowedFile } from "../../../src/cli/audit/follow.ts";
import { cleanUp, cli, eventually, tempFolder } from "../../support/binary.ts";
import { consoleLink, runOn } from "../../support/console.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import { answered, type Json, sendMessage } from "../../support/messages.ts";
import { post, type Site } from "../../support/site.ts";

afterAll(cleanUp);

function rotatedFiles(site: Site): string[] {
  return readdirSync(site.path("state")).filter((name) => name.startsWith("audit.jsonl."));
}

function taskIdsIn(lines: string): string[] {
  return lines.split("\n").flatMap((line) => (line.endsWith("}") ? (JSON.parse(line).task_id ?? []) : []));
}

async function rotatingSite(settings: Json = {}): Promise<[Site, open: (count: number) => Promise<string[]>]> {
  const site = await workerSite("orders");
  const caller = await Requester.withKey(site, "ci");
  await site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { rotate_bytes: 1000 }, settings)).start();
  const open = async (count: number): Promise<string[]> => {
    const ids: string[] = [];
    while (ids.length < count) ids.push((await caller.open()).id);
    return ids;
  };
  return [site, open];
}

test("anonymous refusals are summed up past a rate, without losing their number, a rare code or a known caller", async () => {
  const site = await workerSite("orders");
  const reader = await Requester.withKey(site, "reader", "--scope", "read");
  await site.start();
  const refused = await Promise.all(Array.from({ length: 300 }, () => answered(site.a2a(sendMessage(), {}))));
  const rare = await answered(site.a2a(sendMessage(), { authorization: "Bearer wrong" }));
  for (let count = 0; count < 5; count++) await reader.call(sendMessage());
  await site.stop();
  const events = site.audit();
  const codes = events.filter(({ event_type }) => event_type === "a2a_ingress").map((event) => event.failure_code);
  const sums = events.filter(({ event_type }) => event_type === "refusals");
  const flood = refused[0]?.code;
  expect(codes).toEqual([...Array(100).fill(flood), rare.code, ...Array(5).fill("ERR_API_KEY_SCOPE")]);
  expect(sums.reduce((total, { count }) => total + count, 0)).toBe(200);
  expect(await site.must("audit", "--type", "refusals")).toMatch(new RegExp(`code=${flood} count=\\d+`));
  const { unverified_refusals: kinds } = JSON.parse(await site.must("audit", "--tree", "--json"));
  expect(kinds.flatMap(({ code, count }: Json) => (code === flood ? count : []))).toEqual([100, 200]);
});

test("audit, audit --follow, the console and a backup give every event once, across rotation and compression", async () => {
  const [site, open] = await rotatingSite();
  const ids = await open(10);
  await eventually(() => rotatedFiles(site).length > 1 && rotatedFiles(site).every((name) => name.endsWith(".gz")));
  const [follower, { origin, hash }] = [runOn(site, "audit", "--follow", "--json"), await consoleLink(site)];
  await eventually(() => taskIdsIn(follower.output).length >= ids.length);
  ids.push(...(await open(30)));
  await eventually(() => taskIdsIn(follower.output).length >= ids.length);
  expect(taskIdsIn(follower.output)).toEqual(ids);
  const { session } = (await answered(fetch(`${origin}/api/session`, post({ secret: hash.slice(1) }, { origin }))))
    .json;
  const headers = { authorization: `Bearer ${session}` };
  await eventually(async () =>
    (await answered(fetch(`${origin}/api/view?period=1h`, { headers }))).json.sections.pairs.includes(">40<"),
  );
  expect(taskIdsIn(await site.must("audit", "--json"))).toEqual(ids);

  const [file, folder] = [join(tempFolder(), "backup.tar.gz"), join(tempFolder(), "restored")];
  await site.must("backup", file);
  await cli(["restore", file, folder]);
  const named = readdirSync(join(folder, "state")).filter((name) => name.startsWith("audit.jsonl"));
  const listed = await cli(["audit", "--json", ...named], { cwd: join(folder, "state") });
  expect([taskIdsIn(listed.stdout), listed.stderr]).toEqual([ids, ""]);
});

test("keep_files removes the oldest, and a file that another process writes is not rotated", async () => {
  const [site, open] = await rotatingSite({ keep_files: 2 });
  const ids = await open(20);
  await eventually(() => rotatedFiles(site).length === 2 && rotatedFiles(site).every((name) => name.endsWith(".gz")));
  const kept = taskIdsIn(await site.must("audit", "--json"));
  expect(kept).toEqual(ids.slice(-kept.length));
  const before = rotatedFiles(site);
  appendFileSync(site.path("state/audit.jsonl"), "\n");
  await open(6);
  await eventually(() => site.log.includes("another process changes"));
  expect(rotatedFiles(site)).toEqual(before);
});

test("the console's reader takes its backlog from compressed files, and misses no file between two looks", async () => {
  const path = join(tempFolder(), "audit.jsonl");
  const line = (id: number): string =>
    `${JSON.stringify({ timestamp_unix_seconds: 1, event_type: "admin", result: "success", task_id: String(id) })}\n`;
  const rotated = (second: number): string => `${path}.20270101T00000${second}000Z`;
  writeFileSync(`${rotated(0)}.gz`, Bun.gzipSync(line(0)));
  writeFileSync(`${rotated(1)}.gz`, Bun.gzipSync(line(1) + line(2)));
  writeFileSync(path, line(3));
  const followed = new FollowedFile(path, 2 * line(0).length + 5);
  const read = async (): Promise<unknown[]> =>
    (await Array.fromAsync(followed.batches(() => true))).flat().map((event) => event.text("task_id"));
  expect([await read(), followed.isPartial]).toEqual([["2", "3"], true]);
  appendFileSync(path, line(4));
  renameSync(path, rotated(2));
  writeFileSync(`${rotated(3)}.gz`, Bun.gzipSync(line(5)));
  writeFileSync(path, line(6));
  expect([await read(), await read()]).toEqual([["4", "5", "6"], []]);
});
