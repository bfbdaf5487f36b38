import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { TaskPushNotificationConfig } from "@a2a-js/sdk";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Requester } from "../../support/hosted.ts";
import { answered, envelope, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { keyClient, type SdkAgent, sdkAgent, sdkMessage, wireJson } from "../../support/sdk.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { keepsTasks } from "../../support/task-agent.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

let hooks: WebhookServer;
beforeAll(() => {
  hooks = new WebhookServer();
});
afterAll(cleanUp);

async function pushingSite(name: string): Promise<Site> {
  return (await Site.init(name, "--profile", "full")).edit((config) => {
    config.a2a.push = { allowed_origins: [hooks.url] };
  });
}

describe("in front of the official server, which has no push of its own", () => {
  let site: Site;
  let agent: SdkAgent;
  let key: string;
  beforeAll(async () => {
    site = await pushingSite("shop");
    agent = await sdkAgent(site.made.handler_url);
    key = await site.must("key", "create", "app");
    await site.start();
  });

  const subscriptions = (): number => agent.requests.filter(({ accept }) => accept === "text/event-stream").length;

  test("the official client's webhook gets each event of a working task, across a restart", async () => {
    const [client, url] = [await keyClient(site, key), hooks.newUrl()];
    const { id } = wireJson(
      await client.sendMessage(sdkMessage("wait", {}, { configuration: { returnImmediately: true } })),
    );
    const made = await client.createTaskPushNotificationConfig(
      TaskPushNotificationConfig.fromJSON({ taskId: id, url }),
    );
    expect(made).toMatchObject({ taskId: id, url });
    await eventually(() => subscriptions() === 1);
    await site.stop();
    await site.start();
    await eventually(() => subscriptions() === 2);
    await client.getTask({ id, tenant: "" });
    agent.executor.finish(id);
    expect((await hooks.hears(url, "COMPLETED")).slice(-2)).toEqual(["artifact", "COMPLETED"]);
    await client.deleteTaskPushNotificationConfig({ taskId: id, id: made.id, tenant: "" });
    const listed = await client.listTaskPushNotificationConfig({ taskId: id, tenant: "", pageSize: 0, pageToken: "" });
    expect(listed.configs).toEqual([]);
  });

  test("a config in a blocking send covers the task's later turns, and repeating it doubles nothing", async () => {
    const [client, url] = [await keyClient(site, key), hooks.newUrl()];
    const params = { configuration: { taskPushNotificationConfig: { url } } };
    const { id } = wireJson(await client.sendMessage(sdkMessage("ask", {}, params)));
    await client.sendMessage(sdkMessage("Paris", { taskId: id }, params));
    const states = await hooks.hears(url, "COMPLETED");
    expect([states[0], new Set(states).size]).toEqual(["INPUT_REQUIRED", states.length]);
    expect(
      hooks
        .sentTo(url)
        .map(({ text }) => text)
        .join(),
    ).toContain("echo: Paris");
  });
});

describe("in front of an agent that cannot stream", () => {
  const tasks = new Map<string, Json>();
  let site: Site;
  let peer: Site;
  let agent: MockAgent;
  let caller: Requester;
  beforeAll(async () => {
    [site, peer] = await Promise.all([pushingSite("desk"), pushingSite("buyer")]);
    agent = site.agent((call) =>
      call.json.method === "SubscribeToTask"
        ? { jsonrpc: "2.0", id: call.json.id, error: { code: -32004, message: "No streams" } }
        : keepsTasks(tasks)(call),
    );
    peer.agent();
    await connect(site, peer);
    await Promise.all([site.start(), peer.start()]);
    caller = Requester.as(peer, site);
  });

  test.each(["taskPushNotificationConfig", "task_push_notification_config", "pushNotificationConfig"])(
    "the task is polled for its owner, and the agent never sees %s",
    async (name) => {
      const url = hooks.newUrl();
      const configuration = { returnImmediately: true, [name]: { url, token: "tok-1" } };
      const { id } = await caller.send("WORKING", {}, { configuration });
      await eventually(
        () => agent.calls.filter(({ json }) => json.method === "GetTask" && json.params.id === id).length > 1,
      );
      tasks.get(id).status = { state: "TASK_STATE_COMPLETED" };
      expect(await hooks.hears(url, "COMPLETED")).toEqual(["WORKING", "COMPLETED"]);
      expect(agent.calls.map(({ text }) => text).join()).not.toMatch(/secret-hook|tok-1|notification/i);
      expect(new Set(agent.calls.map(({ context }) => context.caller))).toEqual(new Set([peer.id]));
    },
  );

  test("the budget of a task that only its webhook hears about is settled when it finishes", async () => {
    const url = hooks.newUrl();
    const funded = peer.credentials(site, { predicates: { amount_max: "500" } });
    const { id } = (await answered(site.a2a(sendMessage("WORKING", {}, notifying(url)), funded))).json.result.task;
    // While a caller's limits are open, the agent must say whose authority a send uses.
    expect(verdict(await answered(site.mirror("buyer", sendMessage())))).toBe("409 ERR_AUTHORITY_AMBIGUOUS");
    tasks.get(id).status = { state: "TASK_STATE_COMPLETED" };
    await hooks.hears(url, "COMPLETED");
    expect(verdict(await answered(site.mirror("buyer", sendMessage())))).toBe("200");
  });

  test("a finished task takes a config, and sends nothing to it", async () => {
    const [{ id: taskId }, url, later] = [await caller.send("COMPLETED"), hooks.newUrl(), hooks.newUrl()];
    expect(verdict(await caller.call(rpc("CreateTaskPushNotificationConfig", { taskId, id: "a", url })))).toBe("200");
    await caller.send("COMPLETED", {}, notifying(later));
    expect([await hooks.hears(later, "COMPLETED"), hooks.sentTo(url)]).toEqual([["COMPLETED"], []]);
    expect(verdict(await caller.call(rpc("GetTaskPushNotificationConfig", { taskId, id: "a" })))).toBe("200");
  });

  test("our own agent cannot give a peer a webhook, which would reach it around the sidecar", async () => {
    const sent = agent.calls.length;
    const send = sendMessage("WORKING", {}, notifying(hooks.newUrl()));
    for (const request of [send, rpc("ListTaskPushNotificationConfigs", { taskId: "t" })]) {
      expect((await answered(peer.mirror("desk", request))).code).toBe(-32003);
      expect((await peer.dispatch(envelope("desk", { a2a_request: request }))).code).toBe(-32003);
    }
    expect(agent.calls.length).toBe(sent);
  });

  test("a webhook ends when the key that registered it is withdrawn, though its owner may still call", async () => {
    const [leaky, url] = [await Site.init("leaky"), hooks.newUrl()];
    await site.add(leaky);
    const { id } = await Requester.as(leaky, site).send("WORKING", {}, notifying(url));
    await hooks.hears(url, "WORKING");
    await leaky.must("rotate", "workload", "--leaked");
    writeFileSync(site.path("leaky.json"), await leaky.must("peer", "export"));
    await site.must("peer", "add", site.path("leaky.json"), "--name", "leaky", "--replace");
    tasks.get(id).status = { state: "TASK_STATE_COMPLETED" };
    await eventually(() => site.audit().some((event) => event.task_id === id && event.step === "dropped"));
    expect(hooks.states(url)).toEqual(["WORKING"]);
  });

  test("a peer that is blocked hears nothing more", async () => {
    const url = hooks.newUrl();
    hooks.answers.set(url, () => new Response(null, { status: 500 }));
    const { id } = await caller.send("WORKING", {}, notifying(url));
    await site.must("peer", "block", "buyer");
    await eventually(() => site.audit().some((event) => event.task_id === id && event.step === "dropped"));
    expect(hooks.states(url).filter((state) => state !== "WORKING")).toEqual([]);
  });
});
