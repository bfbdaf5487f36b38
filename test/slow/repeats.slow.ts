import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../support/binary.ts";
import { AT_ONCE, workerSite } from "../support/hosted.ts";
import {
  agentMessage,
  answered,
  envelope,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../support/messages.ts";
import { Replica, startReplicas } from "../support/replica.ts";
import { answerOk, connect, holdAnswers, type MockAgent, Site } from "../support/site.ts";
import { type Caller, keepsTasks, keyPrincipal } from "../support/task-agent.ts";

afterAll(cleanUp);

function deliveries({ calls }: MockAgent, request: Json): number {
  return calls.filter(({ json }) => json.params.message?.messageId === request.params.message.messageId).length;
}

describe("with the settings that init writes", () => {
  let [shop, agent, ada, bob] = [] as unknown as [Site, MockAgent, Caller, Caller];

  beforeAll(async () => {
    shop = await Site.init("shop");
    ada = keyPrincipal(shop, await shop.must("key", "create", "ada"));
    bob = keyPrincipal(shop, await shop.must("key", "create", "bob"));
    agent = shop.agent();
    await shop.start();
  });

  test("a repeat gets the first reply, but another caller's copy and other content are delivered", async () => {
    const request = sendMessage("", { parts: [{ data: { a: 1, b: 2 } }, { text: "x".repeat(2000) }] });
    const withParts = (...parts: Json[]): Json => sendMessage("", { ...request.params.message, parts });
    const first = await ada(request);
    const again = await ada({ ...withParts({ data: { b: 2, a: 1 } }, { text: "x".repeat(2000) }), id: "other" });
    expect([again.json, deliveries(agent, request)]).toEqual([{ ...first.json, id: "other" }, 1]);
    await bob(request);
    await ada(withParts({ data: { a: 2, b: 1 } }, { text: "x".repeat(2000) }));
    await ada(withParts({ data: { a: 1, b: 2 } }, { text: `${"x".repeat(1999)}y` }));
    expect(deliveries(agent, request)).toBe(4);
  });

  test("a repeat waits for a first copy whose sender has hung up", async () => {
    const [request, drop, answer] = [sendMessage(), new AbortController(), holdAnswers(agent)];
    const first = ada.open(request, { signal: drop.signal }).catch(() => {});
    await eventually(() => deliveries(agent, request) === 1);
    drop.abort();
    await first;
    const copies = [ada(request), ada(request)];
    await bob({ ...request, method: "GetTask", params: { id: "none" } });
    answer();
    expect([(await Promise.all(copies)).map(verdict), deliveries(agent, request)]).toEqual([["200", "200"], 1]);
  });

  test("after kill -9, a large reply is still known, and a message that was running is not delivered again", async () => {
    const [large, running] = [sendMessage(), sendMessage()];
    agent.behaviour = ({ json }) => resultFor(json, { message: agentMessage("x".repeat(1_000_000)) });
    const { text } = await ada(large);
    agent.behaviour = () => new Promise(() => {});
    const cutOff = ada(running).catch(() => {});
    await eventually(() => deliveries(agent, running) === 1);
    await shop.stop("SIGKILL");
    await cutOff;
    agent.behaviour = answerOk;
    await shop.start();
    const unknown = await ada(running);
    expect([verdict(unknown), unknown.headers.get("aac-undelivered")]).toEqual([
      "502 ERR_MESSAGE_ALREADY_DELIVERED",
      "false",
    ]);
    expect([(await ada(large)).text === text, deliveries(agent, large), deliveries(agent, running)]).toEqual([
      true,
      1,
      1,
    ]);
  });

  test.each([-32603, -32000, 7])(
    "after the agent's error %d, a repeat gets that error and is not delivered",
    async (code) => {
      const request = sendMessage();
      agent.behaviour = ({ json }) => ({
        jsonrpc: "2.0",
        id: json.id,
        error: { code, message: "It paid, then failed" },
      });
      const answers = [
        await ada(request),
        await ada(request),
        await ada({ ...request, method: "SendStreamingMessage" }),
      ];
      expect([answers.map(({ code }) => code), deliveries(agent, request)]).toEqual([[code, code, code], 1]);
    },
  );

  test("a message is delivered again only if the agent refused it or was not reached", async () => {
    const [refused, unreached, broken] = [sendMessage(), sendMessage(), sendMessage()];
    agent.behaviour = ({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -32602, message: "Not yet" } });
    await ada(refused);
    agent.behaviour = () => new Response("It fell over", { status: 500 });
    await ada(broken);
    await agent.stop();
    expect((await ada(unreached)).code).toBe("ERR_AGENT_UNREACHABLE");
    agent = shop.agent();
    const answers = [await ada(refused), await ada(unreached), await ada(broken)];
    expect([answers.map(verdict), agent.calls.length]).toEqual([
      ["200", "200", "502 ERR_MESSAGE_ALREADY_DELIVERED"],
      2,
    ]);
  });
});

test.each(["1s", false])("with a2a.repeat_window: %p, a later repeat is delivered", async (window) => {
  const shop = (await Site.init("shop")).edit(({ a2a }) => Object.assign(a2a, { repeat_window: window }));
  const [ada, agent, request] = [
    keyPrincipal(shop, await shop.must("key", "create", "ada")),
    shop.agent(),
    sendMessage(),
  ];
  await shop.start();
  await ada(request);
  await eventually(async () => (await ada(request)).status === 200 && deliveries(agent, request) === 2);
});

test("a repeat at another replica waits for the first copy, and gets its reply", async () => {
  const site = await (await Site.init("shop")).usePostgres();
  const key = await site.must("key", "create", "ada");
  const [replicas, agent, request] = [[Replica.of(site), Replica.of(site)], site.agent(), sendMessage()];
  await startReplicas(...replicas);
  const [atOne, atOther] = replicas.map((replica) => keyPrincipal(replica, key)) as [Caller, Caller];
  const answer = holdAnswers(agent);
  const first = atOne(request);
  await eventually(() => deliveries(agent, request) === 1);
  const second = atOther(request);
  await atOther({ ...request, method: "GetTask", params: { id: "none" } });
  answer();
  expect([(await second).text, deliveries(agent, request)]).toEqual([(await first).text, 1]);
});

test.each(["full", "hosted"])(
  "a %s receiver keeps apart equal messages that a sidecar sends for two people",
  async (profile) => {
    const [buyer, shop] = await Promise.all([
      Site.init("buyer"),
      profile === "full" ? Site.init("shop") : workerSite("shop"),
    ]);
    await connect(buyer, shop);
    if (profile === "full") shop.agent(keepsTasks());
    await Promise.all([buyer.start(), shop.start()]);
    const a2a_request = sendMessage("COMPLETED", {}, AT_ONCE);
    const tasksAfter = async (sub: string): Promise<number> => {
      const { authority, ...sent } = envelope("shop", { a2a_request });
      await buyer.dispatch({
        ...sent,
        authority: { ...authority, human_originator: { ...authority.human_originator, sub } },
      });
      return (await answered(buyer.mirror("shop", rpc("ListTasks", {})))).json.result.totalSize;
    };
    expect([await tasksAfter("ada"), await tasksAfter("bob"), await tasksAfter("ada")]).toEqual([1, 2, 2]);
  },
);
