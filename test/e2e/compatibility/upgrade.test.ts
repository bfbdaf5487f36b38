// The current executable opens a site that 0.1.0 made and used, and nothing that the site held is lost.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { BINARY, cleanUp, cli } from "../../support/binary.ts";
import { eventsAt, Requester, reply } from "../../support/hosted.ts";
import { type Answered, answered, envelope, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { releasedBinary } from "../../support/released.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { keepsTasks, sendsTo } from "../../support/task-agent.ts";

const RELEASED = { binary: releasedBinary("0.1.0") };

async function upgrade(site: Site, signal: NodeJS.Signals): Promise<void> {
  await site.stop(signal);
  site.binary = BINARY;
  await site.start();
}

describe.each(["SIGTERM", "SIGKILL"] as const)("a site in the full profile that 0.1.0 left at %s", (signal) => {
  const [sent, mirrored] = [envelope("peer"), sendMessage()];
  let site: Site;
  let peer: Site;
  let blocked: Site;
  let agent: MockAgent;
  let peerAgent: MockAgent;
  let owner: Requester;
  let stranger: Requester;
  let before: { task: Json; outcome: Answered; usedProof: Record<string, string>; invitation: string; audit: Json[] };

  beforeAll(async () => {
    const made = (name: string): Promise<Site> => Site.initWith(RELEASED, name);
    [site, peer, blocked] = await Promise.all([made("site"), made("peer"), made("blocked")]);
    await connect(site, peer);
    await site.add(blocked);
    await site.must("peer", "block", "blocked");
    [owner, stranger] = [await Requester.withKey(site, "owner"), await Requester.withKey(site, "stranger")];
    [agent, peerAgent] = [site.agent(keepsTasks()), peer.agent()];
    await Promise.all([site.start(), peer.start()]);

    const usedProof = peer.credentials(site);
    expect(verdict(await answered(site.a2a(sendMessage("COMPLETED"), usedProof)))).toBe("200");
    expect(verdict(await answered(site.mirror("peer", mirrored)))).toBe("200");
    before = {
      usedProof,
      task: await owner.send("INPUT_REQUIRED"),
      outcome: await site.dispatch(sent),
      invitation: await site.must("invite", "create"),
      audit: site.audit(),
    };
    await upgrade(site, signal);
  });
  afterAll(cleanUp);

  test("starts and passes the check with nothing to warn of", async () => {
    expect(await site.cli("check")).toMatchObject({ code: 0, stderr: "" });
    expect(site.log).not.toMatch(/WARN|ERROR/);
  });

  test("keeps its keys, and each task keeps its owner", async () => {
    expect(await owner.task(before.task.id)).toEqual(before.task);
    expect((await stranger.call(rpc("GetTask", { id: before.task.id }))).code).toBe(-32001);
  });

  test("answers repeats without sending them again", async () => {
    const delivered = sendsTo(peerAgent).length;
    const [retry, repeat] = [await site.dispatch(sent), await answered(site.mirror("peer", mirrored))];
    expect([verdict(retry), retry.text, verdict(repeat)]).toEqual(["200", before.outcome.text, "200"]);
    expect(sendsTo(peerAgent)).toHaveLength(delivered);
  });

  test("still refuses a used proof and a blocked peer", async () => {
    const calls = agent.calls.length;
    const refusals = [await answered(site.a2a(sendMessage("COMPLETED"), before.usedProof)), await blocked.call(site)];
    expect(refusals.map(verdict)).toEqual(["403 ERR_DPOP_REPLAY", "403 ERR_ACCESS_DENIED"]);
    expect(agent.calls).toHaveLength(calls);
  });

  test("keeps its peers and its open invitation", async () => {
    const guest = await Site.init("guest");
    await guest.must("invite", "accept", before.invitation);
    const answers = [
      await site.dispatch(envelope("peer")),
      await peer.dispatch(envelope("site", { a2a_request: sendMessage("COMPLETED") })),
      await guest.call(site, sendMessage("COMPLETED")),
    ];
    expect(answers.map(verdict)).toEqual(["200", "200", "200"]);
  });

  test("keeps its audit file, and reads it", async () => {
    expect(site.audit().slice(0, before.audit.length)).toEqual(before.audit);
    const listed = await cli(["audit", site.path("state/audit.jsonl")]);
    expect(listed).toMatchObject({ code: 0, stdout: expect.stringContaining(sent.task_ref) });
  });
});

describe("a hosted site that 0.1.0 left", () => {
  afterAll(cleanUp);

  test("keeps its events, and finishes a task that was waiting for an approval", async () => {
    const site = await Site.initWith(RELEASED, "desk", "--profile", "hosted", "--handler", "none");
    const boss = await Requester.withKey(site, "boss", "--scope", "send,read,approve");
    await site.start();
    const { id } = await boss.open("Refund order 4182");
    await reply(site, id, "ask_caller", "Refund 900 EUR?", { approval: true });
    const [task, events] = [await boss.task(id), await eventsAt(site)];
    const { cursor } = (await site.paired("/v1/agent/events", {})).json;

    await upgrade(site, "SIGKILL");
    expect([await boss.task(id), await eventsAt(site)]).toEqual([task, events]);
    await boss.answer(id, { data: { approve: true } });
    const later = (await site.paired("/v1/agent/events", { after: cursor })).json.events;
    expect(later).toMatchObject([{ type: "a2a.task.message", payload: { taskId: id, settled: { approve: true } } }]);
    await reply(site, id, "complete", "Refunded.");
    expect((await boss.reaches(id, "COMPLETED")).artifacts[0].parts).toEqual([{ text: "Refunded." }]);
  });
});
