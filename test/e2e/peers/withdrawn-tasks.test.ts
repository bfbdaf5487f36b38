// Work that came in under a leaked key ends when that key is withdrawn, although its caller may still call.
import { afterAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import { answered, type Json, sendMessage } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { keepsTasks } from "../../support/task-agent.ts";

afterAll(cleanUp);

async function takeNewFile(partner: Site, leaky: Site): Promise<string> {
  writeFileSync(partner.path("leaky.json"), await leaky.must("peer", "export"));
  return (await partner.cli("peer", "add", partner.path("leaky.json"), "--name", "leaky", "--replace")).stderr;
}

async function canceledAt(site: Site): Promise<string[]> {
  return (await eventually(() => site.audit().find(({ change }) => change === "tasks.canceled"))).task_ids.sort();
}

test.each(["workload", "root"])("withdrawing a %s key cancels the hosted task that it opened", async (kind) => {
  const [leaky, other, desk] = await Promise.all([Site.init("leaky"), Site.init("other"), workerSite("desk")]);
  await desk.add(leaky);
  await desk.add(other);
  await desk.start();
  const [stolen] = [await Requester.as(leaky, desk).open(), await Requester.as(other, desk).open()];
  const approval = await reply(desk, stolen.id, "ask_caller", "Pay?", { approval: true, deciders: ["operator"] });

  await leaky.must("rotate", kind, "--leaked");
  await takeNewFile(desk, leaky);
  expect(await canceledAt(desk)).toEqual([stolen.id]);
  expect(await heard(desk, "a2a.task.canceled", ({ taskId }) => taskId === stolen.id)).toMatchObject({
    reason: "access_withdrawn",
  });
  expect((await desk.cli("approval", "approve", approval ?? "")).code).toBe(1);
});

test("a task of the new key stays open, unless the leaked key has added a message to it", async () => {
  const [leaky, shop] = await Promise.all([Site.init("leaky"), Site.init("shop")]);
  await connect(leaky, shop);
  const tasks = new Map<string, Json>();
  shop.agent(keepsTasks(tasks));
  await shop.start();
  // The thief goes on signing with the keys that it first read.
  const thief = Requester.as(leaky, shop);
  const stolen = await thief.send("WORKING");
  await leaky.must("rotate", "workload", "--leaked");
  await leaky.start();
  const open = async (): Promise<string> =>
    (await answered(leaky.mirror("shop", sendMessage("INPUT_REQUIRED", {}, AT_ONCE)))).json.result.task.id;
  const [joined, untouched] = [await open(), await open()];
  await thief.send("WORKING", { taskId: joined });

  expect(await takeNewFile(shop, leaky)).toContain("withdraws 2 leaked keys");
  expect(await canceledAt(shop)).toEqual([stolen.id, joined].sort());
  expect([stolen.id, joined, untouched].map((id) => tasks.get(id).status.state)).toEqual([
    "TASK_STATE_CANCELED",
    "TASK_STATE_CANCELED",
    "TASK_STATE_INPUT_REQUIRED",
  ]);
});

test("the agent cannot pass on a chain that a withdrawn key presented without a seal", async () => {
  const [leaky, desk] = await Promise.all([Site.init("leaky"), workerSite("desk")]);
  await connect(leaky, desk);
  const onward = leaky.agent();
  await Promise.all([desk.start(), leaky.start()]);
  const headers = new Headers(leaky.credentials(desk));
  headers.delete("AAC-Seals");
  expect((await desk.a2a(sendMessage("hello", {}, AT_ONCE), Object.fromEntries(headers))).status).toBe(200);
  const { context } = await heard(desk, "a2a.task.created", () => true);
  await leaky.must("rotate", "workload", "--leaked");
  await takeNewFile(desk, leaky);
  await canceledAt(desk);
  await expect(desk.client.send("leaky", "onward", { continue: context })).rejects.toMatchObject({
    code: "ERR_CONTINUATION_AUTHORITY_UNAVAILABLE",
    detail: "the caller's key was withdrawn by its CA",
  });
  expect(onward.calls).toEqual([]);
});
