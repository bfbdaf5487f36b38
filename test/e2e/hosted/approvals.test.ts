// Only an explicit verdict from a task's owner approves, and silence denies.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { eventsAbout, hashOf, heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import type { Json } from "../../support/messages.ts";
import { keyClient, sdkMessage, wireJson } from "../../support/sdk.ts";
import type { Site } from "../../support/site.ts";

const APPROVAL = { approval: true };
const YES = { data: { approve: true } };
let site: Site;
let boss: Requester;

async function settlements(id: string): Promise<Json[]> {
  const events = await eventsAbout(site, id);
  return events.filter(({ type }) => type === "a2a.task.message").map(({ payload }) => payload.settled);
}

function waitingIn(task: Json): Json[] {
  return task.status.message.parts.at(-1).data.waiting;
}

beforeAll(async () => {
  site = await workerSite("desk");
  boss = await Requester.withKey(site, "boss", "--scope", "send,read,approve");
  await site.start();
});
afterAll(cleanUp);

test("the official client is asked for an approval, gives it after kill -9, and verifies the artifact", async () => {
  const client = await keyClient(site, await site.must("key", "create", "sdk", "--scope", "send,read,approve"));
  const opening = client.sendMessage(sdkMessage("Refund order 4182"));
  const { taskId } = await heard(site, "a2a.task.created", ({ caller }) => caller === "key:sdk");
  const id = await reply(site, taskId, "ask_caller", "Refund 900 EUR?", APPROVAL);
  const asked = wireJson(await opening);
  expect(asked.status.state).toBe("TASK_STATE_INPUT_REQUIRED");
  expect(waitingIn(asked)).toEqual([{ id, kind: "approval", prompt: "Refund 900 EUR?", deadline: expect.any(String) }]);

  await site.stop("SIGKILL");
  await site.start();

  const approving = client.sendMessage(
    sdkMessage("", { taskId, parts: [{ data: { approve: true, comment: "fine" } }] }),
  );
  const { settled } = await heard(site, "a2a.task.message", (payload) => payload.taskId === taskId);
  expect(settled).toEqual({ id, kind: "approval", approve: true, comment: "fine", by: "key:sdk" });
  await reply(site, taskId, "complete", "Refunded 900 EUR.");
  const { status, artifacts } = wireJson(await approving);
  expect(status.state).toBe("TASK_STATE_COMPLETED");
  expect(artifacts[0].parts).toEqual([{ text: "Refunded 900 EUR." }]);
  expect(artifacts[0].metadata["aac/sha256"]).toBe(hashOf(artifacts[0].parts));
});

test("text answers a question, and a verdict does not", async () => {
  const task = await boss.open();
  const id = await reply(site, task.id, "ask_caller", "Which city?");
  expect((await boss.answer(task.id, YES)).code).toBe(-32602);
  expect((await boss.answer(task.id, { text: "Oslo" })).json.result.task.status.state).toBe("TASK_STATE_WORKING");
  expect(await settlements(task.id)).toEqual([{ id, kind: "question" }]);
});

test.each<[string, Json[]]>([
  ["text", [{ text: "yes, I approve" }]],
  ["JSON in a text part", [{ text: '{"approve": true}' }]],
  ["a string for a boolean", [{ data: { approve: "true" } }]],
  ["a verdict inside something else", [{ data: [{ approve: true }] }]],
  ["two verdicts", [YES, { data: { approve: false } }]],
  ["a verdict on something else", [{ data: { id: "a-000000000000", approve: true } }]],
])("%s does not approve", async (_, parts) => {
  const { id } = await boss.open();
  await reply(site, id, "ask_caller", "May I?", APPROVAL);
  expect((await boss.answer(id, ...parts)).code).toBe(-32602);
  expect((await boss.task(id)).status.state).toBe("TASK_STATE_INPUT_REQUIRED");
  expect(await settlements(id)).toEqual([]);
});

test("a verdict that nobody asked for never reaches the worker", async () => {
  const { id } = await boss.open();
  expect((await boss.answer(id, YES)).code).toBe(-32602);
  expect(await settlements(id)).toEqual([]);
});

test("a key needs the approve scope, and the scope gives nothing over another's task", async () => {
  const clerk = await Requester.withKey(site, "clerk");
  const { id } = await clerk.open();
  await reply(site, id, "ask_caller", "May I?", APPROVAL);
  expect(await clerk.answer(id, YES)).toMatchObject({ status: 403, code: "ERR_API_KEY_SCOPE" });
  expect((await boss.answer(id, YES)).code).toBe(-32001);
  expect(await settlements(id)).toEqual([]);
});

test("with several waiting, each answer names one", async () => {
  const { id } = await boss.open();
  const question = await reply(site, id, "ask_caller", "Which colour?");
  const approval = await reply(site, id, "ask_caller", "May I?", APPROVAL);
  expect(waitingIn(await boss.task(id)).map((item) => item.id)).toEqual([question, approval]);
  for (const part of [YES, { text: "blue" }]) expect((await boss.answer(id, part)).code).toBe(-32602);

  const { task } = (await boss.answer(id, { data: { id: question, answer: "blue" } })).json.result;
  expect([task.status.state, waitingIn(task).length]).toEqual(["TASK_STATE_INPUT_REQUIRED", 1]);
  await boss.answer(id, { data: { approval, approve: false } });
  expect((await boss.task(id)).status.state).toBe("TASK_STATE_WORKING");
  expect(await settlements(id)).toEqual([
    { id: question, kind: "question" },
    { id: approval, kind: "approval", approve: false, by: "key:boss" },
  ]);
});

test("a deadline denies across a restart, and a late yes does not approve the next request", async () => {
  const { id } = await boss.open();
  const first = await reply(site, id, "ask_caller", "Pay 5?", { ...APPROVAL, deadline_seconds: 1 });
  await site.stop("SIGKILL");
  await site.start();
  const denied = { id: first, kind: "approval", approve: false, expired: true };
  expect((await boss.reaches(id, "WORKING")).history.at(-1).parts[1]).toEqual({ data: { settled: denied } });
  expect((await eventsAbout(site, id)).at(-1).payload).toMatchObject({
    parts: [{ data: { approve: false } }],
    settled: denied,
  });

  const question = await reply(site, id, "ask_caller", "Still there?");
  await boss.answer(id, { text: "yes" });
  const second = await reply(site, id, "ask_caller", "Pay 5000?", APPROVAL);
  for (const late of [YES, { data: { id: first, approve: true } }])
    expect((await boss.answer(id, late)).code).toBe(-32602);
  await boss.answer(id, { data: { id: second, approve: true } });
  expect(await settlements(id)).toEqual([
    denied,
    { id: question, kind: "question" },
    { id: second, kind: "approval", approve: true, by: "key:boss" },
  ]);
});

test.each([true, false])("after a verdict of %p, and a question, a yes must name its approval", async (approve) => {
  const { id } = await boss.open();
  await reply(site, id, "ask_caller", "Pay 5?", APPROVAL);
  await boss.answer(id, { data: { approve } });
  await reply(site, id, "ask_caller", "Still there?");
  await boss.answer(id, { text: "yes" });
  const second = await reply(site, id, "ask_caller", "Pay 5000?", APPROVAL);
  expect((await boss.answer(id, YES)).code).toBe(-32602);
  expect(await settlements(id)).toHaveLength(2);
  await boss.answer(id, { data: { id: second, approve: true } });
  expect((await settlements(id)).at(-1)).toEqual({ id: second, kind: "approval", approve: true, by: "key:boss" });
});
