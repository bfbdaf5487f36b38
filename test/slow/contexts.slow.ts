import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../support/binary.ts";
import { eventsAbout, Requester, reply, workerSite } from "../support/hosted.ts";
import { agentMessage, eventsOf, type Json, resultFor, rpc, sendMessage, verdict } from "../support/messages.ts";
import { connect, type MockAgent, Site } from "../support/site.ts";
import {
  type Caller,
  EventSource,
  keepsTasks,
  keyPrincipal,
  streaming,
  taskIn,
  updateOf,
} from "../support/task-agent.ts";
import { notifying, WebhookServer } from "../support/webhook.ts";

const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

afterAll(cleanUp);

describe.each(["SQLite", "PostgreSQL"])("a context that a caller chooses, in full on %s", (engine) => {
  let [shop, agent, ada, bob] = [] as unknown as [Site, MockAgent, Caller, Caller];
  const seen = (): string => {
    const { contextId, context_id } = agent.calls.at(-1)?.json.params.message ?? {};
    return contextId ?? context_id;
  };
  const start = async (caller: Caller, message: Json): Promise<Json> =>
    (await caller(sendMessage("INPUT_REQUIRED", message))).json.result.task;

  beforeAll(async () => {
    shop = (await Site.init("shop")).edit((config) => Object.assign(config.a2a, { tasks: { max_per_caller: 4 } }));
    if (engine === "PostgreSQL") await shop.usePostgres();
    ada = keyPrincipal(shop, await shop.must("key", "create", "ada"));
    bob = keyPrincipal(shop, await shop.must("key", "create", "bob"));
    agent = shop.agent(keepsTasks());
    await shop.start();
  });

  test("is private to that caller, who sees its own id wherever the task is shown", async () => {
    const hers = await start(ada, { contextId: "1" });
    const herId = seen();
    const his = await start(bob, { contextId: "1" });
    expect([hers.contextId, his.contextId, herId === seen()]).toEqual(["1", "1", false]);
    expect(herId).toMatch(UUID);

    await shop.stop("SIGKILL");
    await shop.start();
    expect((await ada(rpc("GetTask", { id: hers.id }))).json.result.contextId).toBe("1");
    const { tasks } = (await ada(rpc("ListTasks", { contextId: "1" }))).json.result;
    expect(tasks.map(({ id, contextId }: Json) => [id, contextId])).toEqual([[hers.id, "1"]]);
    for (const message of [{ contextId: "1" }, { context_id: "1", taskId: hers.id }]) {
      expect([(await start(ada, message)).contextId, seen()]).toEqual(["1", herId]);
    }
    expect((await ada(sendMessage("WORKING", { taskId: hers.id, contextId: "2" }))).code).toBe(-32602);
    await start(bob, { contextId: herId });
    expect(seen()).not.toBe(herId);
  });

  test("never reaches a conversation that the sidecar has forgotten, or never knew", async () => {
    const { contextId: forgotten } = await start(ada, {});
    expect([(await start(ada, { contextId: forgotten })).contextId, seen()]).toEqual([forgotten, forgotten]);
    for (let n = 0; n < 5; n++) await start(ada, {});
    for (const contextId of [forgotten, "from-before-the-sidecar"]) {
      expect((await start(bob, { contextId })).contextId).toBe(contextId);
      expect(seen()).not.toBe(contextId);
    }
  });

  test("is renamed in each event of a stream, and not inside content", async () => {
    const { behaviour } = agent;
    agent.behaviour = ({ json }) => {
      const { contextId } = json.params.message;
      const task = taskIn("WORKING", { contextId, metadata: { contextId } });
      return new EventSource(json).send({ task }).send(updateOf(task, "COMPLETED")).close().response;
    };
    const parts = [{ data: { contextId: 'a "b"' } }];
    const response = await ada.open(streaming(sendMessage("", { contextId: 'a "b"', parts })));
    const [first, last] = (await Array.fromAsync(eventsOf(response))).map(({ result }) => result);
    agent.behaviour = behaviour;
    expect([first.task.contextId, last.statusUpdate.contextId]).toEqual(['a "b"', 'a "b"']);
    expect([first.task.metadata.contextId, agent.calls.at(-1)?.json.params.message.parts]).toEqual([seen(), parts]);
  });
});

test("a receipt for a message in a chosen context is one that its sender accepts", async () => {
  const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
  await connect(buyer, shop);
  shop.agent(({ json }) => {
    const { contextId } = json.params.message;
    return resultFor(json, { message: agentMessage("ok", { contextId, metadata: { "aac/spent": "120" } }) });
  });
  await Promise.all([buyer.start(), shop.start()]);
  const { stdout, stderr } = await buyer.cli("send", "shop", "hi", "--context", "1", "--predicate", "amount_max=500");
  expect(stdout + stderr).toContain("Spent: 120");
});

test("in hosted, two callers who choose one id share no history, and a webhook gets the caller's id", async () => {
  const hooks = new WebhookServer();
  const desk = (await workerSite("desk")).edit(({ a2a }) =>
    Object.assign(a2a, { push: { allowed_origins: [hooks.url] } }),
  );
  const [ada, bob] = [await Requester.withKey(desk, "ada"), await Requester.withKey(desk, "bob")];
  await desk.start();
  const url = hooks.newUrl();
  const first = await ada.send("my secret", { contextId: "1" }, notifying(url));
  await reply(desk, first.id, "complete", "noted");
  const [second, his] = [await ada.open("again", { contextId: "1" }), await bob.open("what?", { contextId: "1" })];
  const [toHer, toHim] = [
    (await eventsAbout(desk, second.id))[0].payload,
    (await eventsAbout(desk, his.id))[0].payload,
  ];
  expect([second.contextId, his.contextId, second.history[0].contextId]).toEqual(["1", "1", "1"]);
  expect([toHer.history.length, toHim.history, toHer.contextId === toHim.contextId]).toEqual([2, [], false]);
  await hooks.hears(url, "COMPLETED");
  for (const { text } of hooks.sentTo(url))
    expect([text.includes('"contextId":"1"'), text.includes(toHer.contextId)]).toEqual([true, false]);
});

describe("in unary", () => {
  let [shop, agent, buyer, sibling, rival] = [] as unknown as [Site, MockAgent, Site, Site, Site];
  const order = async (from: Site, taskRef: string, message: Json = {}): Promise<string> => {
    const headers = from.credentials(shop, { predicates: { task_ref: taskRef } });
    return verdict(await from.call(shop, sendMessage("hi", message), headers));
  };

  beforeAll(async () => {
    [shop, buyer, rival] = await Promise.all([
      Site.init("shop", "--profile", "unary"),
      Site.init("buyer"),
      Site.init("rival"),
    ]);
    sibling = await Site.init("sibling", "--tenant-of", buyer.folder);
    shop.edit(({ a2a }) => Object.assign(a2a, { tasks: { max_per_caller: 1, retention: "1s" } }));
    for (const site of [buyer, sibling, rival]) await shop.add(site);
    // As the vendor's sample handler does, it names each context after the chain's task_ref.
    agent = shop.agent(({ json, context }) =>
      resultFor(json, { message: agentMessage("the conversation so far", { contextId: context.chain?.taskRef }) }),
    );
    await shop.start();
  });

  test("a reply in another originating tenant's context is withheld, however many contexts came after it", async () => {
    for (const taskRef of ["order-1", "order-2", "order-3"]) expect(await order(buyer, taskRef)).toBe("200");
    expect([await order(rival, "order-1"), await order(sibling, "order-1")]).toEqual([
      "502 ERR_INVALID_AGENT_RESPONSE",
      "200",
    ]);
    const reached = agent.calls.length;
    expect([await order(rival, "mine", { contextId: "ORDER-1" }), agent.calls.length]).toEqual(["200 -32602", reached]);
  });

  test("--shared-contexts passes such a reply on", async () => {
    await order(buyer, "lobby");
    await shop.stop();
    await shop.start({ args: ["--shared-contexts"] });
    await eventually(async () => (await order(rival, "lobby")) === "200");
  });
});
