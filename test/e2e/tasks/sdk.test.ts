import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest } from "@a2a-js/sdk";
import type { Client } from "@a2a-js/sdk/client";
import { cleanUp, eventually } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import {
  keyClient,
  mirrorClient,
  type SdkAgent,
  sdkAgent,
  sdkEvents,
  sdkMessage,
  wireJson,
} from "../../support/sdk.ts";
import { connect, Site } from "../../support/site.ts";

let agent: SdkAgent;
let shop: Site;
const clients = {} as Record<"mirror" | "key", Client>;

beforeAll(async () => {
  const buyer = await Site.init("buyer");
  shop = await Site.init("shop");
  await connect(buyer, shop);
  const key = await shop.must("key", "create", "app");
  [agent] = await Promise.all([sdkAgent(shop.made.handler_url), buyer.start(), shop.start()]);
  clients.mirror = await mirrorClient(buyer, "shop");
  clients.key = await keyClient(shop, key);
});
afterAll(cleanUp);

function outline(event: Json): string {
  const status = (event.task ?? event.statusUpdate)?.status;
  return status?.state.replace("TASK_STATE_", "") ?? event.artifactUpdate.artifact.parts[0].text;
}

describe.each([
  ["mirror", "key"],
  ["key", "mirror"],
] as const)("the official client by %s, and the official server", (way, otherWay) => {
  test("stream a task over two turns, and a second caller sees none of it", async () => {
    const [client, other] = [clients[way], clients[otherWay]];
    const first = await sdkEvents(client.sendMessageStream(sdkMessage("ask")));
    expect(first.map(outline)).toEqual(["SUBMITTED", "WORKING", "INPUT_REQUIRED"]);
    const { id, contextId } = first[0].task;

    const reached = agent.requests.length;
    for (const attempt of [
      () => other.getTask(GetTaskRequest.fromJSON({ id })),
      () => other.cancelTask(CancelTaskRequest.fromJSON({ id })),
      () => sdkEvents(other.resubscribeTask(SubscribeToTaskRequest.fromJSON({ id }))),
      () => other.sendMessage(sdkMessage("Oslo", { taskId: id })),
      () => sdkEvents(other.sendMessageStream(sdkMessage("Oslo", { referenceTaskIds: [id] }))),
    ]) {
      await expect(attempt()).rejects.toThrow("Task not found");
    }
    await other.sendMessage(sdkMessage("Oslo", { contextId }));
    expect(JSON.stringify(agent.requests.slice(reached))).not.toContain(id);
    expect(JSON.stringify(agent.requests.slice(reached))).not.toContain(contextId);
    expect(JSON.stringify(await other.listTasks(ListTasksRequest.fromJSON({})))).not.toContain(id);

    const second = await sdkEvents(client.sendMessageStream(sdkMessage("Paris", { taskId: id, contextId })));
    expect(second.map(outline)).toEqual(["INPUT_REQUIRED", "WORKING", "echo: Paris", "COMPLETED"]);
    const { tasks, totalSize } = await client.listTasks(ListTasksRequest.fromJSON({ contextId }));
    expect([tasks.map((task) => task.id), totalSize]).toEqual([[id], 1]);
  });

  test("exchange a blocking send, and a plain message", async () => {
    const task = wireJson(await clients[way].sendMessage(sdkMessage("hello")));
    expect(task.artifacts[0].parts).toEqual([{ text: "echo: hello" }]);
    const [event, ...more] = await sdkEvents(clients[way].sendMessageStream(sdkMessage("say")));
    expect([event.message.parts, more]).toEqual([[{ text: "said" }], []]);
  });

  test("start a task at once, subscribe to it and cancel it", async () => {
    const client = clients[way];
    const { id } = wireJson(
      await client.sendMessage(sdkMessage("wait", {}, { configuration: { returnImmediately: true } })),
    );
    const stream = client.resubscribeTask(SubscribeToTaskRequest.fromJSON({ id }));
    await stream.next();
    const canceled = wireJson(await client.cancelTask(CancelTaskRequest.fromJSON({ id })));
    expect(canceled.status.state).toBe("TASK_STATE_CANCELED");
    expect((await sdkEvents(stream)).map(outline)).toEqual(["CANCELED"]);
  });

  test("keep a task whose stream was dropped after its first event", async () => {
    const client = clients[way];
    const drop = new AbortController();
    const { value } = await client.sendMessageStream(sdkMessage("wait"), { signal: drop.signal }).next();
    drop.abort();
    const id = (value as Json).payload.value.id;
    const state = async (): Promise<string> =>
      outline({ task: wireJson(await client.getTask(GetTaskRequest.fromJSON({ id }))) });
    expect(await state()).toBe("WORKING");
    agent.executor.finish(id);
    await eventually(async () => (await state()) === "COMPLETED");
  });
});
