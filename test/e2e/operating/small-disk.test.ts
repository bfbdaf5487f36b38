// What the sidecar keeps for its own purposes cannot fill the disk, and a full disk loses no forward.
import { afterAll, describe, expect, test } from "bun:test";
import { readdirSync, statfsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Requester } from "../../support/hosted.ts";
import { resultFor, sendMessage, verdict } from "../../support/messages.ts";
import { dispatchOf, eventsOfChain, forward, obey, receive, SETTLE, withNative } from "../../support/native.ts";
import { connect, Site } from "../../support/site.ts";
import { canMount, startOnSmallDisk } from "../../support/small-disk.ts";

afterAll(cleanUp);

const MB = 1_000_000;

describe.skipIf(!canMount || process.env.AAC_TEST_ENGINE === "postgres")("on a disk of 16 MiB", () => {
  test("the replies that are kept for one caller's repeats leave room for others", async () => {
    const site = await Site.init("orders");
    const [greedy, other] = [await Requester.withKey(site, "greedy"), await Requester.withKey(site, "other")];
    const message = { messageId: "reply", role: "ROLE_AGENT", parts: [{ text: "x".repeat(MB / 2) }] };
    const agent = site.agent(({ json }) => resultFor(json, { message }));
    await startOnSmallDisk(site);
    const sent = Array.from({ length: 24 }, () => sendMessage());
    for (const one of sent) expect(verdict(await greedy.call(one))).toBe("200");
    expect(verdict(await other.call(sendMessage()))).toBe("200");
    const repeats = [await greedy.call(sent[0]), await greedy.call(sent[23])];
    expect([repeats.map(verdict), agent.calls.length]).toEqual([["200", "502 ERR_MESSAGE_ALREADY_DELIVERED"], 25]);
  });

  test.each([
    [undefined, 4],
    [100, 10],
  ])("with keep_files %p, %d of ten rotated audit files of 1 MB stay", async (keep_files, kept) => {
    const site = await Site.init("orders");
    const names = Array.from({ length: 10 }, (_, day) => `audit.jsonl.2020011${day}T000000000Z.gz`);
    for (const name of names) writeFileSync(site.path(`state/${name}`), Buffer.alloc(MB));
    // The plain file is compressed in the same pass in which others are deleted.
    writeFileSync(site.path("state/audit.jsonl.20200201T000000000Z"), "");
    const seen = await startOnSmallDisk(site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { keep_files })));
    await eventually(() => readdirSync(seen).includes("audit.jsonl.20200201T000000000Z.gz"));
    expect(names.filter((name) => readdirSync(seen).includes(name))).toEqual(names.slice(-kept));
    expect(site.log.includes("a rotated audit file was deleted")).toBe(kept < 10);
  });

  test("a forward waits for a peer without A2A whose disk is nearly full", async () => {
    const [relay, last] = await Promise.all([Site.init("relay"), Site.init("last")]);
    await connect(withNative(relay), withNative(last));
    last.edit((config) => delete config.a2a);
    const [agent] = [last.agent(obey), relay.agent(obey)];
    const [seen] = await Promise.all([startOnSmallDisk(last), relay.start()]);
    const { bavail, bsize } = statfsSync(seen);
    writeFileSync(join(seen, "filler"), Buffer.alloc(bavail * bsize - 4 * MB));
    const grant = { path: "/v1/agent/receive", validForMs: 4000 };
    await eventually(async () => (await receive(last, SETTLE, relay.credentials(last, grant))).status === 503);
    agent.calls = [];
    const chain = await receive(relay, { decide: forward("last", SETTLE) }, last.credentials(relay, grant));
    expect([await dispatchOf(relay, chain), agent.calls]).toMatchObject([{ delivery: "undelivered" }, []]);
    expect(eventsOfChain(relay, chain).map(({ event_type }) => event_type)).toContain("forward");
  });
});
