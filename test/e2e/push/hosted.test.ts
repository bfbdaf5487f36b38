import { afterAll, beforeAll, expect, test } from "bun:test";
import { createHash } from "node:crypto";
import { createLocalJWKSet, decodeJwt, jwtVerify } from "jose";
import { parse } from "yaml";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import { Requester, reply, workerSite } from "../../support/hosted.ts";
import { answered, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import type { PeerRequest } from "../../support/mock-peer.ts";
import type { Site } from "../../support/site.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

let site: Site;
let hooks: WebhookServer;
/** An origin that is not allowed, and must hear nothing. */
let elsewhere: WebhookServer;
let ada: Requester;
let bob: Requester;

beforeAll(async () => {
  [hooks, elsewhere] = [new WebhookServer(), new WebhookServer()];
  const settings = parse(
    example("docs/guides/push.md", "settings").replace("https://hooks.partner.example", hooks.url),
  );
  site = (await workerSite("desk")).edit((config) => Object.assign(config.a2a, settings.a2a));
  [ada, bob] = [await Requester.withKey(site, "ada"), await Requester.withKey(site, "bob")];
  await site.start();
});
afterAll(cleanUp);

const create = (params: Json): Json => rpc("CreateTaskPushNotificationConfig", params);
const idOf = ({ headers }: PeerRequest): unknown => decodeJwt(headers.get("aac-push-signature") ?? "").jti;
const failing = (status: number) => (): Response => new Response(null, { status });
const pushEvents = (taskId: string): Json[] =>
  site.audit().filter((event) => event.event_type === "push" && event.task_id === taskId);

test("every change reaches the webhook in order, with its credentials and the card key's signature", async () => {
  const url = hooks.newUrl();
  const secrets = { token: "tok-1", authentication: { scheme: "Bearer", credentials: "cred-1" } };
  const { id } = await ada.send("go", {}, notifying(url, secrets));
  await reply(site, id, "progress", "half");
  const seenByAgent = (await site.paired("/v1/agent/events", {})).text;
  await reply(site, id, "complete", "done");
  expect(await hooks.hears(url, "COMPLETED")).toEqual(["SUBMITTED", "WORKING", "artifact", "COMPLETED"]);

  const keys = createLocalJWKSet((await (await site.fetch("/.well-known/jwks.json")).json()) as Json);
  for (const { headers, text } of hooks.sentTo(url)) {
    expect(Object.fromEntries(headers)).toMatchObject({
      authorization: "Bearer cred-1",
      "x-a2a-notification-token": "tok-1",
      "content-type": "application/a2a+json",
    });
    const expected = { issuer: site.made.url, audience: url, typ: "aac-push+jwt" };
    const { payload } = await jwtVerify(headers.get("aac-push-signature") ?? "", keys, expected);
    expect(payload).toMatchObject({
      task_id: id,
      request_body_sha256: createHash("sha256").update(text).digest("hex"),
    });
  }
  await eventually(() => pushEvents(id).length === 4);
  expect(seenByAgent).toContain(id);
  expect(seenByAgent + site.log + JSON.stringify(site.audit())).not.toMatch(/secret-hook|tok-1|cred-1/);
  expect(
    ((await (await site.fetch("/.well-known/agent-card.json")).json()) as Json).capabilities.pushNotifications,
  ).toBe(true);
});

test("a config can be created, read, listed and deleted, and only by the task's owner", async () => {
  const [{ id: taskId }, url, other] = [await ada.open(), hooks.newUrl(), hooks.newUrl()];
  const config = { id: "a", taskId, url };
  expect((await ada.call(create(config))).json.result).toEqual(config);
  await ada.call(create({ task_id: taskId, id: "b", url: other }));
  const get = rpc("GetTaskPushNotificationConfig", { taskId, id: "a" });
  const list = (more: Json = {}): Json => rpc("ListTaskPushNotificationConfigs", { taskId, ...more });
  const remove = rpc("DeleteTaskPushNotificationConfig", { taskId, id: "a" });
  for (const request of [create(config), get, list(), remove, sendMessage("x", { taskId }, notifying(url))])
    expect(verdict(await bob.call(request))).toBe("200 -32001");

  expect((await ada.call(get)).json.result).toEqual(config);
  expect((await ada.call(list({ pageSize: 1 }))).json.result).toEqual({ configs: [config], nextPageToken: "a" });
  expect((await ada.call(list({ pageToken: "a" }))).json.result).toMatchObject({
    configs: [{ id: "b" }],
    nextPageToken: "",
  });
  for (const _ of [1, 2]) expect(verdict(await ada.call(remove))).toBe("200");
  expect(verdict(await ada.call(get))).toBe("200 -32001");
  await reply(site, taskId, "fail", "no");
  expect([await hooks.hears(other, "FAILED"), hooks.sentTo(url)]).toEqual([["FAILED"], []]);
});

test.each<[string, () => Json]>([
  ["another origin", () => ({ url: elsewhere.newUrl() })],
  ["an allowed origin as the user name", () => ({ url: `${hooks.url}@${elsewhere.url.slice(7)}/` })],
  ["a user name", () => ({ url: hooks.newUrl().replace("//", "//me@") })],
  ["a blob URL of an allowed origin", () => ({ url: `blob:${hooks.newUrl()}` })],
  ["a line break in its token", () => ({ url: hooks.newUrl(), token: "a\r\nx: y" })],
  ["a space in its scheme", () => ({ url: hooks.newUrl(), authentication: { scheme: "a b", credentials: "c" } })],
  ["no URL", () => ({})],
])("a config with %s is refused, and no task is made", async (_, make) => {
  const { id: taskId } = await bob.open();
  const count = async (): Promise<number> => (await bob.call(rpc("ListTasks", {}))).json.result.totalSize;
  const before = await count();
  expect(verdict(await bob.call(create({ taskId, ...make() })))).toBe("200 -32602");
  const configuration = { returnImmediately: true, task_push_notification_config: make() };
  expect(verdict(await bob.call(sendMessage("x", {}, { configuration })))).toBe("200 -32602");
  expect([await count(), elsewhere.requests]).toEqual([before, []]);
});

test("a caller of A2A 0.3 gets the whole task in 0.3's shape, and finds its config without naming it", async () => {
  const [url, key] = [hooks.newUrl(), await site.must("key", "create", "older")];
  const call = async (method: string, params: Json): Promise<Json> =>
    (await answered(site.a2a(rpc(method, params), { authorization: `Bearer ${key}`, "a2a-version": "" }))).json.result;
  const message = { kind: "message", messageId: "m", role: "user", parts: [{ kind: "text", text: "go" }] };
  const pushNotificationConfig = {
    url,
    token: "tok-3",
    authentication: { schemes: ["Bearer"], credentials: "cred-3" },
  };
  const { id } = await call("message/send", { message, configuration: { blocking: false, pushNotificationConfig } });
  expect(await call("tasks/pushNotificationConfig/get", { id })).toMatchObject({ taskId: id, pushNotificationConfig });
  await call("tasks/pushNotificationConfig/set", { taskId: id, pushNotificationConfig });
  await reply(site, id, "complete", "done");
  expect(await hooks.hears(url, "completed")).toEqual(["submitted", "completed"]);
  const { headers, text } = hooks.sentTo(url)[1] as PeerRequest;
  expect(JSON.parse(text)).toMatchObject({
    kind: "task",
    id,
    artifacts: [{ parts: [{ kind: "text", text: "done" }] }],
  });
  expect([headers.get("content-type"), headers.get("authorization")]).toEqual(["application/json", "Bearer cred-3"]);
  await call("tasks/pushNotificationConfig/delete", { id, pushNotificationConfigId: id });
  expect(await call("tasks/pushNotificationConfig/list", { id })).toEqual([]);
});

test("a key that cannot read gets no webhook, and a task takes ten", async () => {
  const sender = await Requester.withKey(site, "sender", "--scope", "send");
  await eventually(
    async () => verdict(await sender.call(sendMessage("x", {}, notifying(hooks.newUrl())))) === "403 ERR_API_KEY_SCOPE",
  );
  const { id: taskId } = await ada.open();
  const verdicts = await Promise.all(
    Array.from({ length: 11 }, async () => verdict(await ada.call(create({ taskId, url: hooks.newUrl() })))),
  );
  expect(verdicts.sort()).toEqual([...Array(10).fill("200"), "200 -32004"]);
});

test("a redirect is not followed, and a failed notification is repeated before any later one", async () => {
  const url = hooks.newUrl();
  const failures = [Response.redirect(elsewhere.newUrl(), 307), failing(503)()];
  hooks.answers.set(url, () => failures.shift() ?? new Response());
  const { id } = await ada.send("go", {}, notifying(url));
  await reply(site, id, "fail", "no");
  expect(await hooks.hears(url, "FAILED")).toEqual(["SUBMITTED", "SUBMITTED", "SUBMITTED", "FAILED"]);
  expect([new Set(hooks.sentTo(url).map(idOf)).size, elsewhere.requests]).toEqual([2, []]);
});

test("a notification whose body the webhook refuses does not hold up the next", async () => {
  const url = hooks.newUrl();
  hooks.answers.set(url, failing(413));
  const { id } = await ada.send("go", {}, notifying(url));
  await reply(site, id, "fail", "no");
  expect(await hooks.hears(url, "FAILED")).toEqual(["SUBMITTED", "FAILED"]);
  expect(pushEvents(id)[0]).toMatchObject({ step: "dropped", failure_detail: "HTTP 413", destination: hooks.url });
});

test.each(["revoke", "rotate"])("notifications stop after key %s", async (command) => {
  const [caller, url] = [await Requester.withKey(site, command), hooks.newUrl()];
  await eventually(async () => verdict(await caller.call(rpc("ListTasks", {}))) === "200");
  const { id } = await caller.send("go", {}, notifying(url));
  await eventually(() => pushEvents(id).length === 1);
  await site.must("key", command, command);
  if (command === "rotate") await reply(site, id, "complete", "private");
  expect(await eventually(() => pushEvents(id)[1])).toMatchObject({
    step: "dropped",
    failure_detail: "access_withdrawn",
  });
  expect(hooks.states(url)).toEqual(["SUBMITTED"]);
});

test("webhooks and what waits for them survive kill -9", async () => {
  const url = hooks.newUrl();
  hooks.answers.set(url, failing(500));
  const { id } = await ada.send("go", {}, notifying(url));
  await reply(site, id, "progress", "half");
  await eventually(() => pushEvents(id).length > 0);
  await ada.task(id);
  await site.stop("SIGKILL");
  const failed = hooks.sentTo(url).length;
  hooks.answers.delete(url);
  await site.start();
  await reply(site, id, "fail", "no");
  expect((await hooks.hears(url, "FAILED")).slice(failed)).toEqual(["SUBMITTED", "WORKING", "FAILED"]);
});
