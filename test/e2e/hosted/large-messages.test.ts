// Large messages in a hosted context: their history fits a body, refuses no later message, and is on disk once.
import { afterAll, expect, test } from "bun:test";
import { readdirSync, statSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, eventsAbout, Requester, reply, workerSite } from "../../support/hosted.ts";
import type { Json } from "../../support/messages.ts";
import { holdAnswers, Site } from "../../support/site.ts";

const MB = 1_000_000;
const BRIEF = { configuration: { ...AT_ONCE.configuration, historyLength: 0 } };
const lengthOf = (message: Json): number => message.parts[0].text.length;
afterAll(cleanUp);

function bytesOnDisk(site: Site): number {
  const files = readdirSync(site.path("state")).filter((name) => name.endsWith(".db"));
  return files.reduce((sum, name) => sum + statSync(site.path(`state/${name}`)).size, 0);
}

test("a history leaves room for its message, and waits for memory instead of having the message refused", async () => {
  const site = await Site.init("desk", "--profile", "hosted");
  const agent = site.agent();
  await site.start();
  const caller = await Requester.withKey(site, "chats");
  const { contextId } = await caller.send("a".repeat(5 * MB));
  expect((await caller.send("b".repeat(5 * MB), { contextId })).status.state).toBe("TASK_STATE_COMPLETED");
  expect(JSON.stringify(agent.calls[1]?.json).length).toBeLessThan(6 * MB);

  const release = holdAnswers(agent);
  const opened = [];
  while (opened.length < 12) opened.push(await caller.send("small", { contextId }, BRIEF));
  await eventually(() => agent.calls.length >= 5);
  expect(agent.calls.length).toBeLessThan(9);
  release();
  for (const { id } of opened)
    await eventually(async () => (await caller.task(id, { historyLength: 0 })).status.state === "TASK_STATE_COMPLETED");
  expect(agent.calls.at(-1)?.json.params.metadata["aac/history"].map(lengthOf)).toContain(5 * MB);
});

test("a large message is on disk once, its event is whole, and the file shrinks when the task is removed", async () => {
  const site = (await workerSite("worker")).edit((config) => {
    config.a2a.tasks = { ...config.a2a.tasks, max_per_caller: 6, max_open_per_caller: 6 };
  });
  await site.start();
  const caller = await Requester.withKey(site, "files");
  const ids: string[] = [];
  while (ids.length < 6) ids.push((await caller.send("c".repeat(5 * MB), { metadata: { page: 1 } }, BRIEF)).id);
  const [event] = await eventsAbout(site, ids[0] as string);
  expect([event.payload.parts[0].text.length, event.payload.metadata]).toEqual([5 * MB, { page: 1 }]);
  for (const id of ids) await reply(site, id, "complete");
  await site.stop();
  expect(bytesOnDisk(site)).toBeLessThan(33 * MB);

  await site.start();
  for (const _ of ids) await reply(site, (await caller.open()).id, "complete");
  await eventually(() => bytesOnDisk(site) < 10 * MB, 30_000);
  expect(await eventsAbout(site, ids[0] as string)).toEqual([]);
});
