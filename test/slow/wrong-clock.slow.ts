// A wrong wall clock may refuse calls while it lasts. Once it is corrected, nothing is lost, repeated or locked.
import { afterAll, expect, test } from "bun:test";
import { cleanUp, eventually } from "../support/binary.ts";
import { FakeWallClock } from "../support/faketime.ts";
import { AT_ONCE, eventsAt, heard, Requester, reply, workerSite } from "../support/hosted.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../support/messages.ts";
import { dispatchOf, forward, obey, startChain, withNative } from "../support/native.ts";
import { connect, Site } from "../support/site.ts";
import { notifying, WebhookServer } from "../support/webhook.ts";

afterAll(cleanUp);

/** Long enough for a sweep of expired state, which comes every five seconds. */
const SWEEP_MS = 5600;

test.concurrent.each([
  ["a start", "SQLite"],
  ["a step", "SQLite"],
  ["a start", "PostgreSQL"],
])("%s 400 days ahead loses nothing on %s", async (kind, engine) => {
  const [site, peer, hooks] = [await workerSite("desk"), await workerSite("supplier"), new WebhookServer()];
  if (engine === "PostgreSQL") await site.usePostgres();
  site.edit(({ a2a }) => {
    a2a.push = { allowed_origins: [hooks.url] };
  });
  await connect(site, peer);
  const [ada, clock] = [
    await Requester.withKey(site, "ada", "--scope", "send,read,approve", "--expires", "30d"),
    new FakeWallClock(site),
  ];
  await Promise.all([clock.start(), peer.start()]);

  const hook = hooks.newUrl();
  hooks.answers.set(hook, () => new Response(null, { status: 503 }));
  const { id: waiting } = await ada.send("refund", {}, notifying(hook));
  await reply(site, waiting, "ask_caller", "May I?", { approval: true, deadline_seconds: 3600 });
  const finished = await ada.open();
  await reply(site, finished.id, "complete");
  const grant = { predicates: { amount_max: "5" } };
  const used = peer.credentials(site, grant);
  const funded = (await answered(site.a2a(sendMessage("pay", {}, AT_ONCE), used))).json.result.task;
  const order = envelope("supplier", { a2a_request: sendMessage("order", {}, AT_ONCE) });
  const first = await site.dispatch(order);
  const events = await eventsAt(site);
  const { presenterTokenId } = events.find(({ payload }) => payload.taskId === funded.id).payload.context.chain;
  const evidence = async (): Promise<Json> => JSON.parse(await site.must("evidence", "--task", funded.id)).records;
  const records = await evidence();

  if (kind === "a step") clock.set("+400d");
  else await site.stop("SIGKILL").then(() => clock.start("+400d"));
  await Bun.sleep(SWEEP_MS);
  if (kind === "a step") clock.set("+0");
  else await site.stop().then(() => clock.start());

  expect([verdict(first), (await site.dispatch(order)).text]).toEqual(["200", first.text]);
  expect(await eventsAt(peer)).toHaveLength(1);
  expect(verdict(await answered(site.a2a(sendMessage("pay again", {}, AT_ONCE), used)))).toBe("403 ERR_DPOP_REPLAY");
  expect((await eventsAt(site)).map(({ id }) => id)).toEqual(events.map(({ id }) => id));
  expect((await ada.task(finished.id)).status.state).toBe("TASK_STATE_COMPLETED");
  expect([records.length, await evidence()]).toEqual([1, records]);
  const spent = await site.paired("/v1/agent/spend", {
    presenter_token_id: presenterTokenId,
    id: "payment",
    amount: "2",
  });
  expect(spent.json).toMatchObject({ left: "3" });
  expect((await ada.answer(waiting, { data: { approve: true } })).json.result.task.status.state).toBe(
    "TASK_STATE_WORKING",
  );
  hooks.answers.delete(hook);
  expect(new Set(await hooks.hears(hook, "WORKING"))).toEqual(new Set(["SUBMITTED", "INPUT_REQUIRED", "WORKING"]));
  await reply(peer, (await eventsAt(peer))[0].payload.taskId, "complete");
  await heard(site, "a2a.sent_task.updated", ({ state }) => state === "TASK_STATE_COMPLETED");
  expect(verdict(await peer.call(site, sendMessage("hello", {}, AT_ONCE)))).toBe("200");
});

test.concurrent("a boot an hour ahead lets peers in as soon as the clock is corrected", async () => {
  const [site, peer] = await Promise.all([Site.init("desk"), Site.init("caller")]);
  await connect(site, peer);
  const [agent, clock, earlier] = [site.agent(), new FakeWallClock(site), peer.credentials(site)];
  await Bun.sleep(1000);
  await clock.start("+1h");
  expect([verdict(await peer.call(site)), agent.calls]).toEqual(["403 ERR_TOKEN_EXPIRED", []]);
  clock.set("+0");
  expect(verdict(await peer.call(site))).toBe("200");
  expect([verdict(await answered(site.a2a(sendMessage(), earlier))), agent.calls.length]).toEqual([
    "403 ERR_DPOP_REPLAY",
    1,
  ]);
});

test.concurrent("a deadline that passes while the sidecar is down admits no verdict, and ends in a denial", async () => {
  const site = await workerSite("desk");
  const [ada, clock] = [await Requester.withKey(site, "ada", "--scope", "send,read,approve"), new FakeWallClock(site)];
  await clock.start();
  const { id } = await ada.open();
  await reply(site, id, "ask_caller", "May I?", { approval: true, deadline_seconds: 4 });
  await site.stop();
  await clock.start("+1h");
  expect((await ada.answer(id, { data: { approve: true } })).json.error.message).toContain("passed its deadline");
  const { history } = await ada.reaches(id, "WORKING");
  expect(JSON.stringify(history)).toContain("passed its deadline and was denied");
});

test.concurrent("a waiting forward outlasts a wrong clock at its sender, and then at its receiver", async () => {
  const [relay, last] = await Promise.all([Site.init("relay"), Site.init("last")]);
  await connect(withNative(relay), withNative(last));
  relay.agent(obey);
  const [atLast, relayClock, lastClock] = [last.agent(obey), new FakeWallClock(relay), new FakeWallClock(last)];
  await relayClock.start();
  const chain = await startChain(relay, forward("last"));
  await eventually(() => relay.log.includes("will be tried again"));
  relayClock.set("+400d");
  await Bun.sleep(1000);
  await lastClock.start("+400d");
  relayClock.set("+0");
  await eventually(() => last.audit().some((event) => event.failure_code === "ERR_TOKEN_EXPIRED"));
  lastClock.set("+0");
  expect([(await dispatchOf(relay, chain)).result, atLast.calls.length]).toEqual(["success", 1]);
});
