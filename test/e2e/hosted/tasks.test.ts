// A worker with no server of its own gets durable tasks, and their callers get all of A2A.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { statSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import {
  AT_ONCE,
  eventsAbout,
  eventsAt,
  hashOf,
  heard,
  Requester,
  reply,
  textsOf,
  workerSite,
} from "../../support/hosted.ts";
import { type Answered, eventsOf, type Json, rpc, sendMessage } from "../../support/messages.ts";
import { keyClient, sdkEvents, sdkMessage, wireJson } from "../../support/sdk.ts";
import type { Site } from "../../support/site.ts";
import { streaming } from "../../support/task-agent.ts";

const LABEL = { "aac/ai-label": "An AI agent wrote this." };
let site: Site;
let ada: Requester;
let eve: Requester;

function created(text: string): Promise<Json> {
  return heard(site, "a2a.task.created", ({ parts }) => parts[0].text === text);
}

beforeAll(async () => {
  site = await workerSite("desk");
  [ada, eve] = [await Requester.withKey(site, "ada"), await Requester.withKey(site, "eve")];
  await site.start();
});
afterAll(cleanUp);

describe("a task", () => {
  test("goes from submitted to completed, with its history in order", async () => {
    const { id, contextId, status } = await ada.open("refund 4182");
    expect(status.state).toBe("TASK_STATE_SUBMITTED");
    expect(await created("refund 4182")).toMatchObject({ taskId: id, contextId, caller: "key:ada", history: [] });
    await reply(site, id, "progress", "looking");
    expect((await ada.task(id)).status).toMatchObject({ state: "TASK_STATE_WORKING", message: { metadata: LABEL } });
    await ada.answer(id, { text: "and hurry" });
    await reply(site, id, "progress", "found it");
    await reply(site, id, "complete", "refunded");

    const task = await ada.task(id);
    expect(task).toMatchObject({ status: { state: "TASK_STATE_COMPLETED" }, metadata: LABEL });
    expect(textsOf(task.history)).toEqual(["refund 4182", "looking", "and hurry", "found it"]);
    expect(task.history.map((one: Json) => one.role)).toEqual(["ROLE_USER", "ROLE_AGENT", "ROLE_USER", "ROLE_AGENT"]);
    const parts = [{ text: "refunded" }];
    expect(task.artifacts).toMatchObject([
      { name: "output", parts, metadata: { ...LABEL, "aac/sha256": hashOf(parts) } },
    ]);
    expect(textsOf((await ada.task(id, { historyLength: 1 })).history)).toEqual(["found it"]);
    expect(await ada.task(id, { historyLength: 0 })).not.toHaveProperty("history");
  });

  test("holds a blocking send until the worker ends it, and a failure has an error part", async () => {
    const pending = ada.send("doomed");
    const { taskId } = await created("doomed");
    await reply(site, taskId, "progress");
    await reply(site, taskId, "fail", "no such order");
    expect((await pending).status).toMatchObject({
      state: "TASK_STATE_FAILED",
      message: {
        parts: [{ text: "no such order" }, { data: { error: { type: "agent_failed", message: "no such order" } } }],
      },
    });
  });

  test("is handed to a waiting caller when the sidecar stops", async () => {
    const pending = ada.send("interrupted");
    const { taskId } = await created("interrupted");
    expect(await site.stop()).toBe(0);
    await site.start();
    expect(await pending).toEqual(await ada.task(taskId));
  });

  test("is canceled once, and then takes nothing from either side", async () => {
    const { id } = await ada.open();
    for (const _ of [1, 2])
      expect((await ada.call(rpc("CancelTask", { id }))).json.result.status.state).toBe("TASK_STATE_CANCELED");
    expect(await eventsAbout(site, id)).toMatchObject([{ type: "a2a.task.canceled", payload: { reason: "caller" } }]);
    await expect(reply(site, id, "complete")).rejects.toMatchObject({ status: 409, code: "ERR_TASK_TERMINAL" });
    expect((await ada.answer(id, { text: "more" })).code).toBe(-32004);
    expect((await ada.call(rpc("SubscribeToTask", { id }))).code).toBe(-32004);
  });

  test("cannot be canceled once it is complete", async () => {
    const { id } = await ada.open();
    await reply(site, id, "complete");
    expect((await ada.call(rpc("CancelTask", { id }))).code).toBe(-32002);
  });

  test("does not exist for another caller", async () => {
    const { id, contextId } = await ada.open();
    for (const method of ["GetTask", "CancelTask", "SubscribeToTask"])
      expect((await eve.call(rpc(method, { id }))).text).toBe((await eve.call(rpc(method, { id: "none" }))).text);
    expect((await eve.answer(id, { text: "mine" })).code).toBe(-32001);
    const own = await eve.open("mine", { contextId });
    expect((await eventsAbout(site, own.id))[0].payload.history).toEqual([]);
    expect(await eventsAbout(site, id)).toHaveLength(1);
  });

  test("takes one message at a time", async () => {
    const { id } = await ada.open();
    const first = ada.send("first", { taskId: id });
    await heard(site, "a2a.task.message", ({ taskId }) => taskId === id);
    expect((await ada.answer(id, { text: "second" })).code).toBe(-32004);
    await reply(site, id, "complete");
    expect(textsOf((await first).history)).toEqual(["hello", "first"]);
  });

  test("is listed for its owner alone, newest first, in pages", async () => {
    const bob = await Requester.withKey(site, "bob");
    const ids: string[] = [];
    for (const text of ["1", "2", "3"]) ids.unshift((await bob.open(text)).id);
    const list = async (params: Json): Promise<Json> => (await bob.call(rpc("ListTasks", params))).json.result;
    const first = await list({ pageSize: 2 });
    const second = await list({ pageSize: 2, pageToken: first.nextPageToken });
    expect([...first.tasks, ...second.tasks].map((task) => task.id)).toEqual(ids);
    expect(second).toMatchObject({ totalSize: 3, nextPageToken: "" });
    await reply(site, ids[1] as string, "complete");
    expect((await list({ status: "TASK_STATE_COMPLETED", includeArtifacts: true })).tasks).toMatchObject([
      { id: ids[1], artifacts: [{ name: "output" }] },
    ]);
  });
});

describe("streams", () => {
  test("the official client gets every update of a send, the artifact before the end", async () => {
    const client = await keyClient(site, await site.must("key", "create", "sdk"));
    const pending = sdkEvents(client.sendMessageStream(sdkMessage("stream me")));
    const { taskId } = await created("stream me");
    await reply(site, taskId, "progress", "half");
    await reply(site, taskId, "complete", "whole");
    expect(await pending).toMatchObject([
      { task: { id: taskId } },
      { statusUpdate: { status: { state: "TASK_STATE_WORKING", message: { parts: [{ text: "half" }] } } } },
      { artifactUpdate: { artifact: { parts: [{ text: "whole" }] }, lastChunk: true } },
      { statusUpdate: { status: { state: "TASK_STATE_COMPLETED" } } },
    ]);
  });

  test("a send's stream ends at a question, and a subscription goes on to the end", async () => {
    const send = eventsOf(await ada.call.open(streaming(sendMessage())));
    const { id } = (await send.next()).value.result.task;
    const subscription = eventsOf(await ada.call.open(rpc("SubscribeToTask", { id })));
    await subscription.next();
    await reply(site, id, "ask_caller");
    const states = async (events: AsyncIterable<Json>): Promise<string[]> =>
      Array.fromAsync(events, ({ result }) => result.statusUpdate.status.state.slice("TASK_STATE_".length));
    expect(await states(send)).toEqual(["INPUT_REQUIRED"]);
    await ada.answer(id, { text: "Oslo" });
    await ada.call(rpc("CancelTask", { id }));
    expect(await states(subscription)).toEqual(["INPUT_REQUIRED", "WORKING", "CANCELED"]);
  });
});

describe("a context", () => {
  test("carries its earlier turns to the worker", async () => {
    const { id, contextId } = await ada.open("turn 1");
    await reply(site, id, "complete", "answer 1");
    const second = await ada.open("turn 2", { contextId });
    expect(textsOf((await created("turn 2")).history)).toEqual(["turn 1", "answer 1"]);
    await reply(site, second.id, "complete", "answer 2");
    await ada.open("turn 3", { contextId });
    expect(textsOf((await created("turn 3")).history)).toEqual(["turn 1", "answer 1", "turn 2", "answer 2"]);
  });

  test("is not stored again with each turn", async () => {
    const own = await workerSite("long");
    const caller = await Requester.withKey(own, "ada");
    await own.start();
    const { contextId } = await caller.open("a long text ".repeat(100_000));
    for (let turn = 0; turn < 20; turn++) await caller.open("short", { contextId });
    await own.stop();
    const files = [...new Bun.Glob("state/*").scanSync({ cwd: own.folder, absolute: true })];
    expect(files.reduce((bytes, file) => bytes + statSync(file).size, 0)).toBeLessThan(10_000_000);
  });
});

describe("a repeated message", () => {
  test("gives the existing task and no new work, also when its copies arrive together", async () => {
    const request = sendMessage("once", {}, AT_ONCE);
    const answers = await Promise.all([1, 2, 3, 4].map((id) => ada.call({ ...request, id })));
    expect(answers.map(({ json }) => json.id)).toEqual([1, 2, 3, 4]);
    const [id, ...others] = new Set(answers.map(({ json }) => json.result.task.id));
    expect(others).toEqual([]);
    const announced = async (): Promise<Json[]> =>
      (await eventsAt(site)).filter(({ payload }) => payload.parts?.[0].text === "once");
    expect(await announced()).toHaveLength(1);
    await reply(site, id, "complete");
    expect((await ada.call(request)).json.result.task).toMatchObject({ id, status: { state: "TASK_STATE_COMPLETED" } });
    expect(await announced()).toEqual([]);
  });

  test("is a new one if its content or its caller differs", async () => {
    const same = { messageId: "same" };
    const tasks = [await ada.open("a", same), await ada.open("b", same), await eve.open("a", same)];
    expect(new Set(tasks.map((task) => task.id)).size).toBe(3);
  });
});

describe("the reply route", () => {
  test.each([
    ["an unknown intent", { intent: "finish", parts: [{ text: "x" }] }],
    ["no parts", { intent: "complete", parts: [] }],
    ["an approval outside a question", { intent: "progress", parts: [{ text: "x" }], approval: true }],
    ["a deadline of zero", { intent: "ask_caller", parts: [{ text: "x" }], deadline_seconds: 0 }],
    ["parts that cannot be hashed", '{"intent":"complete","parts":[{"data":1e999}]}'],
    ["broken JSON", "{"],
  ])("refuses %s and leaves the task as it was", async (_, body) => {
    const task = await ada.open();
    expect(await site.paired(`/v1/agent/tasks/${task.id}/reply`, body)).toMatchObject({
      status: 400,
      code: "ERR_INVALID_REQUEST",
    });
    expect(await ada.task(task.id)).toEqual(task);
  });

  test("knows no other task, and nobody but the paired agent", async () => {
    await expect(reply(site, "none", "complete")).rejects.toMatchObject({ status: 404, code: "ERR_TASK_NOT_FOUND" });
    for (const path of [`tasks/${(await ada.open()).id}/reply`, "events"]) {
      const init = { method: "POST", body: "{}", headers: { "content-type": "application/json" } };
      expect((await fetch(`${site.made.loopback_url}/v1/agent/${path}`, init)).status).toBe(401);
    }
  });

  test("gives an artifact whose hash holds for the parts as the official client reads them", async () => {
    const client = await keyClient(site, await site.must("key", "create", "hasher"));
    const pending = client.sendMessage(sdkMessage("hash me"));
    const parts = `[{"text":"Grüße \\u2028 😀","mediaType":""},{"raw":"-_8","filename":"a.bin"},{"data":{"z":1.0,"a":[12345678901234567890]}}]`;
    await site.paired(
      `/v1/agent/tasks/${(await created("hash me")).taskId}/reply`,
      `{"intent":"complete","parts":${parts}}`,
    );
    const [artifact] = wireJson(await pending).artifacts;
    expect(artifact.parts).toHaveLength(3);
    expect(artifact.metadata["aac/sha256"]).toBe(hashOf(artifact.parts));
  });
});

describe("events", () => {
  test("a long poll wakes for the next one", async () => {
    const after = (await eventsAt(site)).at(-1)?.id;
    const pending = site.paired("/v1/agent/events", { after, wait_seconds: 60 });
    const { id } = await ada.open();
    const { events, cursor } = (await pending).json;
    expect(events).toMatchObject([{ id: cursor, createdAt: expect.any(String), payload: { taskId: id } }]);
    expect((await site.paired("/v1/agent/events", { after: cursor, wait_seconds: 0.05 })).json).toEqual({
      events: [],
      cursor,
    });
  });

  test.each(["nonsense", "000000000000-1"])("the cursor %p is refused rather than skipping any", async (after) => {
    expect(await site.paired("/v1/agent/events", { after })).toMatchObject({
      status: 400,
      code: "ERR_INVALID_REQUEST",
    });
  });

  test("the library's iterator loses and repeats none, and no acknowledged task is lost, across kill -9", async () => {
    const after = (await eventsAt(site)).at(-1)?.id;
    const stop = new AbortController();
    const seen: string[] = [];
    const reading = (async () => {
      for await (const { payload } of site.client.events({ after, signal: stop.signal })) seen.push(payload.taskId);
    })();
    const opened: string[] = [];
    for (const signal of ["SIGKILL", "SIGTERM"] as const) {
      opened.push(...(await Promise.all(Array.from({ length: 60 }, async () => (await ada.open()).id))));
      await site.stop(signal);
      await site.start();
    }
    opened.push((await ada.open()).id);
    await eventually(() => seen.length >= opened.length);
    stop.abort();
    await reading;
    expect(seen).toEqual(opened.toSorted());
    for (const id of opened) expect((await ada.task(id)).status.state).toBe("TASK_STATE_SUBMITTED");
  });
});

describe("limits", () => {
  test("open tasks are capped for each caller, a wait ends with the task, and the label can be off", async () => {
    const small = (await workerSite("small")).edit(({ a2a }) =>
      Object.assign(a2a, {
        tasks: { max_open_per_caller: 2, max_per_caller: 2 },
        max_wait_seconds: 1,
        ai_label: false,
      }),
    );
    const [one, other] = [await Requester.withKey(small, "one"), await Requester.withKey(small, "other")];
    await small.start();
    const [first, waited] = [await one.open(), await one.send()];
    expect(waited.status.state).toBe("TASK_STATE_SUBMITTED");
    const refused = await one.call(sendMessage());
    expect(refused).toMatchObject({ status: 429, code: "ERR_RATE_LIMITED" });
    expect(refused.json.error.detail).toContain("a2a.tasks.max_open_per_caller");
    expect(await eventsAt(small)).toHaveLength(2);
    await other.open();

    await reply(small, waited.id, "complete");
    expect(JSON.stringify(await one.task(waited.id))).not.toContain("ai-label");
    await one.open();
    expect([await one.task(first.id), await one.task(waited.id)]).toEqual([first, undefined]);
  });

  test("a task refuses a reply past the body limits, a 33rd question and a 1,001st message", async () => {
    const { id } = await ada.open();
    const data = JSON.parse(`${"[".repeat(26)}${"]".repeat(26)}`);
    await expect(site.client.replyToTask(id, { intent: "complete", parts: [{ data }] })).rejects.toMatchObject({
      status: 413,
    });
    const note = (): Promise<Answered> =>
      ada.call(sendMessage("note", { taskId: id }, { configuration: { returnImmediately: true, historyLength: 0 } }));
    for (let sent = 2; sent < 1000; sent++) await note();
    expect([(await note()).code, (await note()).code]).toEqual([undefined, -32004]);
    await Promise.all(Array.from({ length: 32 }, () => reply(site, id, "ask_caller")));
    await expect(reply(site, id, "ask_caller")).rejects.toMatchObject({ status: 400 });
  });

  test("retention forgets a finished task and old events, cancels an idle task, and keeps one that waits", async () => {
    const brief = (await workerSite("brief")).edit(({ a2a }) => Object.assign(a2a, { tasks: { retention: "2s" } }));
    const caller = await Requester.withKey(brief, "ada");
    await brief.start();
    const start = (await brief.paired("/v1/agent/events", {})).json.cursor;
    const [done, idle, waiting] = [await caller.open(), await caller.open(), await caller.open()];
    await reply(brief, waiting.id, "ask_caller");
    await reply(brief, done.id, "complete");

    await caller.reaches(idle.id, "CANCELED");
    expect(await heard(brief, "a2a.task.canceled", () => true)).toMatchObject({ taskId: idle.id, reason: "abandoned" });
    await eventually(async () => (await caller.task(done.id)) === undefined);
    expect((await caller.task(waiting.id)).status.state).toBe("TASK_STATE_INPUT_REQUIRED");
    expect((await brief.paired("/v1/agent/events", { after: start })).status).toBe(410);
  });
});

test("a stranger that names a context in another spelling gets none of its turns, even when its caller is near the cap", async () => {
  const small = await workerSite("small");
  await small.edit((config) => Object.assign(config.a2a, { tasks: { max_per_caller: 4 } })).start();
  const [owner, stranger] = [await Requester.withKey(small, "owner"), await Requester.withKey(small, "stranger")];
  const first = await owner.open("hello", { contextId: "C1" });
  for (const contextId of ["C2", "C3"]) await owner.open("hello", { contextId });
  const other = await stranger.open("hello", { contextId: "c1" });
  expect((await eventsAbout(small, other.id))[0].payload.history).toEqual([]);
  expect((await owner.answer(first.id, { text: "more" })).code).toBeUndefined();
});
