// An organization cannot store past its quota, and a nearly full disk stops new work only.
import { afterAll, expect, test } from "bun:test";
import { statfsSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, eventsAt, Requester, reply, workerSite } from "../../support/hosted.ts";
import { type Answered, envelope, type Json, resultFor, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { canMount, startOnSmallDisk } from "../../support/small-disk.ts";

afterAll(cleanUp);

const [KB, MB] = [1000, 1_000_000];

function withQuota(site: Site, bytes: number, more: Json = {}): Site {
  return site.edit(({ a2a }) => Object.assign(a2a, { tasks: { max_bytes_per_organization: bytes, ...more } }));
}

function store(caller: Requester, bytes: number): Promise<Answered> {
  return caller.call(sendMessage("x".repeat(bytes), {}, AT_ONCE));
}

/** Sends messages until one is refused. Gives how many were taken, and the refusal. */
async function fill(caller: Requester, bytes: number): Promise<[taken: number, refusal: Answered]> {
  for (let taken = 0; taken < 200; taken++) {
    const answer = await store(caller, bytes);
    if (answer.status !== 200) return [taken, answer];
  }
  throw new Error("no message was refused");
}

async function isNear(site: Site, limit: string): Promise<boolean> {
  return (await (await fetch(`${site.made.loopback_url}/metrics`)).text()).includes(
    `aac_limit_near{limit="${limit}"} 1`,
  );
}

test.each(["SQLite", "PostgreSQL"])(
  "on %s, a quota counts messages and results, and spares other work",
  async (engine) => {
    const site = withQuota(await workerSite("orders"), MB);
    if (engine === "PostgreSQL") await site.usePostgres();
    const acme = ["--org", "acme", "--owner", "it@acme.example"];
    const [first, second] = [await Requester.withKey(site, "a", ...acme), await Requester.withKey(site, "b", ...acme)];
    const other = await Requester.withKey(site, "other");
    await site.start();
    const [asked, canceled] = [await first.open(), await first.open()];
    const burst = await Promise.all(Array.from({ length: 20 }, () => store(first, 100 * KB)));
    const [taken, refusal] = await fill(second, 100 * KB);
    expect(burst.filter(({ status }) => status === 200).length + taken).toBe(9);
    expect([verdict(refusal), refusal.headers.get("retry-after")]).toEqual(["429 ERR_RATE_LIMITED", "3600"]);
    expect(refusal.text).toContain("org:acme past a2a.tasks.max_bytes_per_organization");
    expect([(await eventsAt(site)).length, await isNear(site, "storage")]).toEqual([11, true]);

    await reply(site, asked.id, "ask_caller", "Which one?");
    await reply(site, (await other.open()).id, "complete", "y".repeat(MB));
    await reply(site, canceled.id, "progress", "y".repeat(100 * KB));
    expect([verdict(await store(first, 1)), verdict(await store(other, 1))]).toEqual(Array(2).fill(verdict(refusal)));
    expect(verdict(await first.answer(asked.id, { text: "x".repeat(100 * KB) }))).toBe(verdict(refusal));
    expect((await first.answer(asked.id, { text: "This one" })).json.result.task.status.state).toBe(
      "TASK_STATE_WORKING",
    );
    expect((await first.call(rpc("CancelTask", { id: canceled.id }))).json.result.status.state).toBe(
      "TASK_STATE_CANCELED",
    );
    await site.stop();
    await site.start();
    expect(verdict(await store(second, 1))).toBe(verdict(refusal));
  },
);

test("in full, a peer's evidence counts, and the quota is free again after the retention", async () => {
  const [site, peer] = await Promise.all([Site.init("orders"), Site.init("peer")]);
  await connect(site, peer);
  const agent = site.agent(({ json }) => {
    const [id, status] = [crypto.randomUUID(), { state: "TASK_STATE_COMPLETED" }];
    return resultFor(json, { task: { id, contextId: id, status } });
  });
  await withQuota(site, 10 * KB).start();
  const caller = Requester.as(peer, site);
  const [taken, refusal] = await fill(caller, 1);
  expect([verdict(refusal), agent.calls.length]).toEqual(["429 ERR_RATE_LIMITED", taken]);
  expect(taken).toBeWithin(2, 10);
  await site.stop();
  await withQuota(site, 10 * KB, { retention: "1s" }).start();
  await eventually(async () => (await store(caller, 1)).status === 200);
});

test.skipIf(!canMount || process.env.AAC_TEST_ENGINE === "postgres")(
  "a nearly full disk refuses new work in both directions, while reads, cancels and settling go on",
  async () => {
    const [site, peer] = await Promise.all([workerSite("orders"), Site.init("peer")]);
    await connect(site, peer);
    const [caller, peerAgent] = [await Requester.withKey(site, "ci"), peer.agent()];
    const [seen] = await Promise.all([startOnSmallDisk(withQuota(site, 1000 * MB)), peer.start()]);
    const [sent, settled, canceled] = [envelope("peer"), await caller.open(), await caller.open()];
    const outcome = await site.dispatch(sent);

    await Promise.all(Array.from({ length: 40 }, () => store(caller, 500 * KB)));
    const [, refusal] = await fill(caller, 500 * KB);
    expect([verdict(refusal), refusal.headers.get("retry-after")]).toEqual(["503 ERR_STATE_STORE_UNAVAILABLE", "30"]);
    expect(refusal.text).toContain("disk is nearly full");
    const { bavail, bsize } = statfsSync(seen);
    expect(bavail * bsize).toBeGreaterThan(6 * MB);
    // Emptying the log gives some room back, so the disk is filled until it stays near its limit.
    await eventually(() => fill(caller, 500 * KB).then(() => isNear(site, "disk")));
    // Another program then takes all but the last of the reserve, so that even a small message is refused.
    await eventually(() => statSync(join(seen, "working.sqlite-wal")).size < 500 * KB);
    writeFileSync(join(seen, "filler"), Buffer.alloc(statfsSync(seen).bavail * bsize - 4 * MB));
    await eventually(async () => (await store(caller, 1)).status === 503);

    const later = envelope("peer");
    expect([verdict(await site.dispatch(later)), peerAgent.calls.length]).toEqual([verdict(refusal), 1]);
    expect((await site.dispatch(sent)).text).toBe(outcome.text);
    await reply(site, settled.id, "ask_caller", "Which one?");
    expect(verdict(await caller.answer(settled.id, { text: "This one" }))).toBe("200");
    await reply(site, settled.id, "complete", "Done");
    expect((await caller.task(settled.id)).status.state).toBe("TASK_STATE_COMPLETED");
    expect((await caller.call(rpc("CancelTask", { id: canceled.id }))).json.result.status.state).toBe(
      "TASK_STATE_CANCELED",
    );
    expect([(await site.fetch("/readyz")).status, site.log]).toEqual([200, expect.stringContaining('limit="disk"')]);
  },
);
