// No caller can make the sidecar hold more than its share of bytes, or shut another out by trying.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { connect, type TLSSocket } from "node:tls";
import { signPairing } from "../../../src/client/pairing.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Requester, reply, workerSite } from "../../support/hosted.ts";
import {
  agentMessage,
  answered,
  asBytes,
  envelope,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { answerOk, holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import { keepsTasks, keyPrincipal } from "../../support/task-agent.ts";

const LARGE = "x".repeat(8_000_000);
const OVERLOADED = "503 ERR_A2A_OVERLOADED";
const BRIEF = { configuration: { returnImmediately: true, historyLength: 0 } };
let full: Site;
let agent: MockAgent;
let desk: Site;

beforeAll(async () => {
  [full, desk] = await Promise.all([Site.init("full"), workerSite("desk")]);
  agent = full.agent();
  await Promise.all([full.start(), desk.start()]);
});
afterAll(cleanUp);

/** Sends a request, and reads no more of the answer than its status. */
function leaveUnread(site: Site, key: string, request: Json): Promise<[status: string, socket: TLSSocket]> {
  const { hostname: host, port } = new URL(site.made.url);
  const body = JSON.stringify(request);
  const headers = `Host: ${host}\r\nAuthorization: Bearer ${key}\r\nA2A-Version: 1.0\r\nContent-Type: application/json`;
  return new Promise((resolve, reject) => {
    const socket = connect({ host, port: Number(port), ca: site.ca }).on("error", reject);
    socket.write(`POST /a2a/v1 HTTP/1.1\r\n${headers}\r\nContent-Length: ${body.length}\r\n\r\n${body}`);
    socket.once("data", (chunk) => resolve([chunk.toString("latin1", 9, 12), socket.pause()]));
  });
}

test("six large sends are held at once, and more are refused before the agent until they end", async () => {
  const [heavy, other] = [await Requester.withKey(full, "heavy"), await Requester.withKey(full, "other")];
  const release = holdAnswers(agent);
  const held = Array.from({ length: 6 }, () => heavy.call(sendMessage(LARGE)));
  await eventually(() => agent.calls.length === 6);
  const refused = await heavy.call(sendMessage(LARGE));
  expect([verdict(refused), refused.headers.get("retry-after")]).toEqual([OVERLOADED, "1"]);
  const ofNoLength = await heavy.call.open("", {
    body: new Blob([asBytes(sendMessage(LARGE))]).stream().pipeThrough(new TransformStream()),
  });
  expect([ofNoLength.status, agent.calls.length]).toEqual([503, 6]);

  held.push(heavy.call(sendMessage("small")), other.call(sendMessage(LARGE)));
  await eventually(() => agent.calls.length === 8);
  release();
  expect((await Promise.all(held)).map(verdict)).toEqual(Array(8).fill("200"));
  expect(verdict(await heavy.call(sendMessage(LARGE)))).toBe("200");
  agent.calls.length = 0;
});

test("large replies to many small sends all arrive", async () => {
  const reader = await Requester.withKey(full, "reader");
  agent.behaviour = ({ json }) => resultFor(json, { message: agentMessage(LARGE) });
  const release = holdAnswers(agent);
  const lengths = Array.from(
    { length: 12 },
    async () => (await reader.call(sendMessage())).json.result.message.parts[0].text.length,
  );
  await eventually(() => agent.calls.length === 12);
  release();
  expect(await Promise.all(lengths)).toEqual(Array(12).fill(LARGE.length));
  agent.behaviour = answerOk;
});

test.each(["GetTask", "SubscribeToTask"])("unread answers to %s count until their caller leaves", async (method) => {
  const key = await desk.must("key", "create", method);
  const [slow, other] = [new Requester(keyPrincipal(desk, key)), await Requester.withKey(desk, `other-${method}`)];
  const { id } = await slow.send(LARGE, {}, BRIEF);
  const unread: [string, TLSSocket][] = [];
  while (unread.length < 20 && unread.at(-1)?.[0] !== "503")
    unread.push(await leaveUnread(desk, key, rpc(method, { id })));
  expect(unread.at(-1)?.[0]).toBe("503");
  expect((await other.open(LARGE)).history[0].parts[0].text.length).toBe(LARGE.length);
  for (const [, socket] of unread) socket.destroy();
  expect((await eventually(() => slow.task(id))).history[0].parts[0].text.length).toBe(LARGE.length);
});

test("handler runs count with their message until they end", async () => {
  const site = await Site.init("runs", "--profile", "hosted");
  const handler = site.agent();
  const release = holdAnswers(handler);
  await site.start();
  const [heavy, other] = [await Requester.withKey(site, "heavy"), await Requester.withKey(site, "other")];
  const more = async (): Promise<string> => verdict(await heavy.call(sendMessage(LARGE, {}, BRIEF)));
  for (let sent = 0; sent < 5; sent++) expect(await more()).toBe("200");
  expect(await more()).toBe(OVERLOADED);
  await other.open();
  await eventually(() => handler.calls.length === 6);
  expect((await heavy.call(rpc("ListTasks", { historyLength: 0 }))).json.result.totalSize).toBe(5);
  release();
  await eventually(async () => (await more()) === "200");
});

test("a page of tasks ends before it passes a body's worth", async () => {
  const lister = await Requester.withKey(desk, "lister");
  for (let sent = 0; sent < 3; sent++) {
    const { id } = await lister.open();
    await reply(desk, id, "complete", "x".repeat(5_000_000));
  }
  // Artifacts that are not asked for are not read.
  expect((await lister.call(rpc("ListTasks", {}))).json.result.tasks).toHaveLength(3);
  const first = (await lister.call(rpc("ListTasks", { includeArtifacts: true }))).json.result;
  const second = (await lister.call(rpc("ListTasks", { pageToken: first.nextPageToken }))).json.result;
  expect([first.tasks.length, second.tasks.length, second.nextPageToken]).toEqual([1, 2, ""]);
});

test.each([
  [256, "200"],
  [257, "200 -32600"],
])("a number of %d digits gets %s", async (digits, expected) => {
  const counter = await Requester.withKey(desk, `digits${digits}`);
  const body = JSON.stringify(sendMessage("", { parts: [{ data: "N" }] }, BRIEF)).replace('"N"', "9".repeat(digits));
  expect(verdict(await counter.call(body))).toBe(expected);
});

/** Resumes a paused socket, and gives the rest of what arrives on it. */
async function restOf(socket: TLSSocket): Promise<string> {
  let text = "";
  socket.on("data", (chunk) => (text += chunk.toString("latin1"))).resume();
  await eventually(() => socket.destroyed || text.endsWith("\r\n0\r\n\r\n"));
  socket.destroy();
  return text;
}

async function unreadTask(method: string): Promise<{ site: Site; socket: TLSSocket }> {
  const site = await (await workerSite("slow")).start();
  const key = await site.must("key", "create", "reader");
  const { id } = await new Requester(keyPrincipal(site, key)).send(LARGE, {}, BRIEF);
  return { site, socket: (await leaveUnread(site, key, rpc(method, { id })))[1] };
}

test("a stop waits for a large reply that is still being read", async () => {
  const { site, socket } = await unreadTask("GetTask");
  const exit = site.stop();
  // Longer than the second that a small reply gets.
  await Bun.sleep(1500);
  expect((await restOf(socket)).slice(-7)).toBe("\r\n0\r\n\r\n");
  expect(await exit).toBe(0);
});

test("a stream that is ended inside an event is cut, so that the half is not taken for the whole", async () => {
  const { site, socket } = await unreadTask("SubscribeToTask");
  await site.must("key", "revoke", "reader");
  await eventually(() => site.audit().some((event) => event.failure_code === "ERR_API_KEY_INVALID"));
  expect((await restOf(socket)).includes("\n\n")).toBe(false);
  expect([(await site.fetch("/healthz")).status, site.log]).toEqual([200, expect.not.stringMatching(/error/i)]);
});

test("a body of many small values counts for what it takes once parsed", async () => {
  const dense = await Requester.withKey(full, "dense");
  const message = (): Json => sendMessage("", { parts: [{ data: Array(99_000).fill({}) }] });
  agent.behaviour = answerOk;
  const [before, release] = [agent.calls.length, holdAnswers(agent)];
  const held = Array.from({ length: 7 }, () => dense.call(message()));
  await eventually(() => agent.calls.length === before + 7);
  expect([verdict(await dense.call(message())), agent.calls.length]).toEqual([OVERLOADED, before + 7]);
  release();
  expect((await Promise.all(held)).map(verdict)).toEqual(Array(7).fill("200"));
});

test("the agent's own large sends wait for room, and all arrive", async () => {
  const sender = await Site.init("sender");
  await Promise.all([sender.add(full), full.add(sender)]);
  await sender.start();
  agent.behaviour = answerOk;
  const [before, release] = [agent.calls.length, holdAnswers(agent)];
  const sends = Array.from({ length: 5 }, () => answered(sender.mirror("full", sendMessage(LARGE))));
  await eventually(() => agent.calls.length === before + 3);
  const small = answered(sender.mirror("full", sendMessage("small")));
  await eventually(() => agent.calls.length === before + 4);
  expect(agent.calls.at(-1)?.json.params.message.parts[0].text).toBe("small");
  release();
  expect((await Promise.all([...sends, small])).map(verdict)).toEqual(Array(6).fill("200"));
});

test("the agent's small dispatches of no stated length do not wait for each other", async () => {
  const sender = await Site.init("chunked");
  await Promise.all([sender.add(full), full.add(sender)]);
  await sender.start();
  const [before, release] = [agent.calls.length, holdAnswers(agent)];
  const path = "/v1/agent/a2a/dispatch";
  const sends = Array.from({ length: 8 }, () => {
    const bytes = asBytes(envelope("full"));
    const covered = { "content-type": "application/json", "x-aac-envelope-schema": "aac.a2a.egress.v1" };
    const headers = signPairing(sender.secret, { path, headers: covered, body: bytes }, Date.now());
    const body = new Blob([bytes]).stream().pipeThrough(new TransformStream());
    return answered(fetch(sender.made.loopback_url + path, { method: "POST", headers, body }));
  });
  await eventually(() => agent.calls.length === before + 8);
  release();
  expect((await Promise.all(sends)).map(verdict)).toEqual(Array(8).fill("200"));
});

test("pages of reused tasks wait for room, and all arrive", async () => {
  const key = await full.must("key", "create", "pages");
  const lister = new Requester(keyPrincipal(full, key));
  const tasks = new Map<string, Json>();
  agent.behaviour = keepsTasks(tasks);
  await eventually(async () => verdict(await lister.call(sendMessage("WORKING"))) === "200");
  for (let sent = 0; sent < 99; sent++) await lister.call(sendMessage("COMPLETED"));
  for (const task of tasks.values()) task.metadata = { notes: "x".repeat(64_000) };
  const list = rpc("ListTasks", { pageSize: 100 });
  expect((await lister.call(list)).json.result.tasks).toHaveLength(100);

  // Each list first asks the agent about the open task, so all are admitted before any page is built.
  const [before, release] = [agent.calls.length, holdAnswers(agent)];
  const sockets: TLSSocket[] = [];
  const lists = Array.from({ length: 16 }, async () => {
    const [status, socket] = await leaveUnread(full, key, list);
    sockets.push(socket);
    return status;
  });
  await eventually(() => agent.calls.length === before + 16);
  release();
  await eventually(() => sockets.length > 0);
  await Bun.sleep(700);
  // The caller's share holds seven such pages, and may be passed by one.
  expect(sockets.length).toBeLessThanOrEqual(8);
  await eventually(() => sockets.filter((socket) => socket.destroy()).length === 16);
  expect(await Promise.all(lists)).toEqual(Array(16).fill("200"));
});
