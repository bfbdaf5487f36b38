// Quota is spent only on messages that give the agent work, and no caller can use up what all share.
import { afterAll, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, Requester, workerSite } from "../../support/hosted.ts";
import { envelope, eventsOf, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { sdkAgent } from "../../support/sdk.ts";
import { answerOk, connect, holdAnswers, Site } from "../../support/site.ts";
import { streaming } from "../../support/task-agent.ts";

const LIMITED = "429 ERR_RATE_LIMITED";

afterAll(cleanUp);

function limit(site: Site, rate_limits: Json): Site {
  return site.edit(({ access }) => Object.assign(access, { rate_limits }));
}

/** A sidecar with a handler and limits, and a peer that may call it. */
async function limitedSite(profile: string, rateLimits: Json): Promise<[Site, Site]> {
  const [site, peer] = await Promise.all([Site.init("bob", "--profile", profile), Site.init("alice")]);
  await connect(limit(site, rateLimits), peer);
  return [await site.start(), peer];
}

test("each limit refuses with its name and Retry-After, and what it refuses counts towards no other", async () => {
  const site = limit(await workerSite("bob"), { per_caller: "2/h", per_organization: "3/h", total: "5/h" });
  const key = (name: string, org: string): Promise<Requester> =>
    Requester.withKey(site, name, "--org", org, "--owner", "ada@partner.example");
  const [a1, a2, b1, c1] = await Promise.all([key("a1", "A"), key("a2", "A"), key("b1", "B"), key("c1", "C")]);
  await site.start();
  const outcomes: string[] = [];
  for (const caller of [a1, a1, a1, a2, a2, b1, b1, c1]) {
    const answer = await caller.call(sendMessage("hello", {}, AT_ONCE));
    outcomes.push(answer.json.error?.detail.replace("access.rate_limits.", "") ?? "ok");
    if (answer.status === 200) continue;
    expect(verdict(answer)).toBe(LIMITED);
    expect(Number(answer.headers.get("retry-after"))).toBeWithin(1, 3601);
  }
  expect(outcomes).toEqual(["ok", "ok", "per_caller", "ok", "per_organization", "ok", "ok", "total"]);
  expect((await a1.call(rpc("ListTasks", {}))).json.result.totalSize).toBe(2);
});

test.each(["unary", "full", "hosted"])(
  "in %s, refused and repeated messages use no quota and give no work",
  async (profile) => {
    const [site, peer] = await limitedSite(profile, { per_caller: "2/h" });
    const agent = site.agent();
    for (const refused of [sendMessage("", { parts: [] }), sendMessage("hello", { taskId: "none" }), "{"])
      expect((await peer.call(site, refused)).code).toBeNumber();
    const request = sendMessage();
    const { result } = (await peer.call(site, request)).json;
    for (const id of [2, 3])
      expect((await peer.call(site, { ...request, id })).json).toEqual({ jsonrpc: "2.0", id, result });
    const changed = sendMessage("other content", { messageId: request.params.message.messageId });
    expect([verdict(await peer.call(site, changed)), verdict(await peer.call(site))]).toEqual(["200", LIMITED]);
    expect((await peer.call(site, request)).json.result).toEqual(result);
    expect(agent.calls).toHaveLength(2);
  },
);

describe("in front of an agent's own server", () => {
  test("a repeat that makes the agent work again is counted", async () => {
    const [site, peer] = await limitedSite("full", { per_caller: "2/h" });
    const agent = site.agent(({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -32602, message: "No" } }));
    const request = sendMessage();
    const outcomes = [await peer.call(site, request), await peer.call(site, request), await peer.call(site, request)];
    expect([outcomes.map(({ status }) => status), agent.calls.length]).toEqual([[200, 200, 429], 2]);
  });

  test("a repeated stream follows its task, and another caller's copy is a message of its own", async () => {
    const [site, peer] = await limitedSite("full", { per_caller: "1/h" });
    const { executor } = await sdkAgent(site.made.handler_url);
    const request = streaming(sendMessage("wait"));
    const open = async ({ call }: Requester): Promise<[string, AsyncGenerator<Json>]> => {
      const events = eventsOf(await call.open(request));
      return [(await events.next()).value.result.task.id, events];
    };
    const [id] = await open(Requester.as(peer, site));
    const [again, events] = await open(Requester.as(peer, site));
    expect([again, executor.heard]).toEqual([id, ["wait"]]);
    expect((await open(await Requester.withKey(site, "other")))[0]).not.toBe(id);
    executor.finish();
    expect((await Array.fromAsync(events)).at(-1).result.statusUpdate.status.state).toBe("TASK_STATE_COMPLETED");
  });
});

describe("a sender that is told 429", () => {
  test("waits and sends again", async () => {
    const [site, peer] = await limitedSite("full", { per_caller: "1/2s" });
    const agent = site.agent();
    await peer.start();
    const answers = await Promise.all([peer.dispatch(envelope("bob")), peer.dispatch(envelope("bob"))]);
    expect([answers.map(verdict), agent.calls.length]).toEqual([["200", "200"], 2]);
    expect(site.audit().some((event) => event.failure_code === "ERR_RATE_LIMITED")).toBe(true);
  });

  test("gives up at once if the wait would pass its deadline", async () => {
    const [site, peer] = await limitedSite("full", { per_caller: "1/h" });
    site.agent();
    await (await peer.start()).dispatch(envelope("bob"));
    expect((await peer.dispatch(envelope("bob"))).json.error.detail).toContain("429 ERR_RATE_LIMITED");
  });
});

test("one organization can take neither every slot nor the whole replay store", async () => {
  const [site, greedy, modest] = await Promise.all([Site.init("bob"), Site.init("greedy"), Site.init("modest")]);
  site.edit((config) => {
    config.a2a.max_concurrent_requests = 8;
    config.replay_protection.memory_max_entries = 40;
  });
  await Promise.all([site.add(greedy), site.add(modest)]);
  const agent = site.agent(answerOk);
  await site.start();

  const release = holdAnswers(agent);
  const refused: string[] = [];
  const held = Array.from({ length: 8 }, () => greedy.call(site).then((answer) => refused.push(verdict(answer))));
  await eventually(() => agent.calls.length + refused.length === 8);
  expect(new Set(refused)).toEqual(new Set(["503 ERR_A2A_OVERLOADED"]));
  const waiting = modest.call(site);
  await eventually(() => agent.calls.some(({ context }) => context.caller === modest.id));
  release();
  await Promise.all([waiting, ...held]);

  await eventually(async () => (await greedy.call(site)).code === "ERR_REPLAY_AUTHORITY_SATURATED");
  expect(verdict(await modest.call(site))).toBe("200");
});
