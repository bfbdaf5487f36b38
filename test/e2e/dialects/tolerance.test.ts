// Ordinary replies and messages of real agents pass, and what is unsafe still does not.
import { afterAll, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { bearer, direct, v03 } from "../../support/dialects.ts";
import {
  agentMessage,
  answered,
  envelope,
  eventsOf,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { answerOk, connect, Site } from "../../support/site.ts";
import {
  callerBy,
  EventSource,
  keepsTasks,
  keyPrincipal,
  onSends,
  sendsTo,
  streaming,
  taskIn,
  updateOf,
} from "../../support/task-agent.ts";

afterAll(cleanUp);

const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
shop.edit(({ a2a }) =>
  Object.assign(a2a, { allowed_url_origins: ["https://files.example"], forward_headers: ["X-User-Token"] }),
);
await connect(buyer, shop);
const key = await shop.must("key", "create", "app");
const agent = shop.agent();

/** One behaviour serves as the shop's agent and as an external agent. */
let behaviour: (call: Json) => unknown = answerOk;
agent.behaviour = (call) => behaviour(call);
const external: MockPeer = new MockPeer(({ text }) => {
  const supportedInterfaces = [{ url: external.url, protocolBinding: "JSONRPC", protocolVersion: "1.0" }];
  const card = {
    name: "External",
    description: "",
    version: "1",
    supportedInterfaces,
    capabilities: { streaming: true },
  };
  return text ? behaviour({ json: JSON.parse(text) }) : card;
});
await buyer.must("peer", "add", `${external.url}/`, "--name", "external");
await Promise.all([buyer.start(), shop.start()]);

const byKey = keyPrincipal(shop, key);
const toExternal = callerBy((body) => buyer.mirror("external", body));
const ways = [
  ["by key", byKey],
  ["through two sidecars", callerBy((body) => buyer.mirror("shop", body))],
  ["to an external agent", toExternal],
] as const;
const failing = ({ id }: Json, error: Json): Json => ({ jsonrpc: "2.0", id, error });
const LARGE = [0, 1].map((at) => ({ artifactId: `file-${at}`, parts: [{ raw: "AAAA".repeat(1_100_000) }] }));

describe.each(ways)("%s", (_, caller) => {
  const done = (more: Json): Json => ({ task: taskIn("COMPLETED", more) });

  test.each([
    ["the user's message in a status", () => done({ status: { state: 3, message: sendMessage().params.message } })],
    [
      "empty and missing lists",
      () => done({ artifacts: [{ artifactId: "a", parts: [] }, {}], history: [{ parts: [{}] }] }),
    ],
    [
      "null members",
      () => ({
        task: null,
        message: agentMessage("", { taskId: null, parts: [{ text: "a", data: null, url: null }] }),
      }),
    ],
    ["a task without a state", () => done({ status: {} })],
    ["a task that asks for consent", () => ({ task: taskIn("AUTH_REQUIRED") })],
    ["a link", () => ({ message: agentMessage("", { parts: [{ url: "https://anywhere.example/a" }] }) })],
    [
      "a placeholder for a credential",
      () => ({ message: agentMessage("Bearer YOUR_ACCESS_TOKEN_HERE", { metadata: { "x-aac-bitrate": 1 } }) }),
    ],
  ])("%s is passed on unchanged", async (_, make) => {
    const result = make();
    behaviour = onSends(({ json }) =>
      Response.json(resultFor(json, result), { headers: { "content-type": "application/a2a+json" } }),
    );
    expect((await caller(sendMessage())).json.result).toEqual(result);
  });

  test.each([
    [200, { trace: "PRIVATE" }],
    [400, "PRIVATE"],
    [500, [{ untyped: "PRIVATE" }]],
    [404, null],
  ])("an error under HTTP %d keeps its code and message, and loses untyped data", async (status, data) => {
    behaviour = onSends(({ json }) =>
      Response.json(failing(json, { code: -32005, message: "Only PDF", data }), { status }),
    );
    const answer = await caller(sendMessage());
    expect([answer.status, answer.json.error]).toEqual([200, { code: -32005, message: "Only PDF" }]);
  });

  test("events of the server's own are skipped, and none that holds A2A", async () => {
    const task = taskIn("WORKING");
    behaviour = onSends(({ json }) => {
      const source = new EventSource(json).write('event: ping\ndata: {"at":1}\n\nevent: task\n').send({ task });
      return source.write("event: heartbeat\ndata: 12:00\n\n").send(updateOf(task, "COMPLETED")).close().response;
    });
    const events = await Array.fromAsync(eventsOf(await caller.open(streaming(sendMessage()))));
    expect(events.map(({ result }) => result)).toEqual([{ task }, updateOf(task, "COMPLETED")]);
  });

  test.each([
    ["a part with two contents", () => ({ message: agentMessage("", { parts: [{ text: "PRIVATE", url: "x" }] }) })],
    ["an unknown state", () => done({ status: { state: "PRIVATE" } })],
    ["an API key", () => ({ message: agentMessage(`PRIVATE ${key}`) })],
  ])("%s reaches a stock client as -32006", async (_, make) => {
    behaviour = onSends(({ json }) => resultFor(json, make()));
    const answer = await caller(sendMessage());
    expect([verdict(answer), answer.text.includes("PRIVATE")]).toEqual(["200 -32006", false]);
  });

  test("a CancelTask that worked is reported so, although its task is too large to pass on", async () => {
    const tasks = new Map<string, Json>();
    behaviour = keepsTasks(tasks);
    const { id, contextId } = (await caller(sendMessage("INPUT_REQUIRED"))).json.result.task;
    tasks.set(id, { artifacts: LARGE, ...tasks.get(id) });
    const summary = { id, contextId, status: { state: "TASK_STATE_CANCELED" }, metadata: { "aac/summary": true } };
    expect((await caller(rpc("CancelTask", { id }))).json.result).toEqual(summary);
  });
});

test("a CancelTask with an unreadable reply is not reported as done unless the task is canceled", async () => {
  behaviour = keepsTasks();
  const { task } = (await byKey(sendMessage("WORKING"))).json.result;
  behaviour = ({ json }) => resultFor(json, { ...task, artifacts: LARGE });
  expect(verdict(await byKey(rpc("CancelTask", { id: task.id })))).toBe("200 -32006");
});

test("ListTasks gives a summary of each task that cannot be passed on", async () => {
  const [caller, tasks] = [keyPrincipal(shop, await shop.must("key", "create", "lister")), new Map<string, Json>()];
  const keeping = keepsTasks(tasks);
  behaviour = keeping;
  const faults = [{}, { artifacts: LARGE }, { history: [agentMessage(key)] }, { history: "none" }, {}];
  for (const fault of faults)
    Object.assign(tasks.get((await caller(sendMessage("COMPLETED"))).json.result.task.id), fault);
  const ids = [...tasks.keys()];
  behaviour = (call) =>
    call.json.params.id === ids[4] ? failing(call.json, { code: -32603, message: "No" }) : keeping(call);
  const listed: Json[] = [];
  let pageToken = "";
  do {
    const { result } = (await caller(rpc("ListTasks", { pageToken }))).json;
    listed.push(...result.tasks);
    pageToken = result.nextPageToken;
  } while (pageToken);
  const shown = ids
    .map((id) => listed.find((one) => one.id === id))
    .map((one) => [one.status.state, one.metadata?.["aac/summary"]]);
  expect(shown).toEqual([undefined, true, true, true, true].map((isSummary) => ["TASK_STATE_COMPLETED", isSummary]));
});

test("an external agent's page keeps its readable tasks", async () => {
  const [good, bad] = [taskIn("COMPLETED"), taskIn("FAILED")];
  behaviour = ({ json }) =>
    resultFor(json, { tasks: [good, { ...bad, history: [agentMessage(key)] }, "junk"], totalSize: 3 });
  expect((await toExternal(rpc("ListTasks", {}))).json.result).toEqual({
    tasks: [good, { ...bad, metadata: { "aac/summary": true } }],
    totalSize: 3,
  });
});

test("a calling sidecar still gets the error envelope and plain JSON, which 0.1.0 reads", async () => {
  behaviour = onSends(() => "not A2A");
  expect(verdict(await buyer.call(shop))).toBe("502 ERR_INVALID_AGENT_RESPONSE");
  expect(verdict(await buyer.dispatch(envelope("shop")))).toBe("502 ERR_A2A_REMOTE_REJECTED");
  const subscribing = rpc("SubscribeToTask", { id: "none" });
  expect(verdict(await buyer.call(shop, subscribing, { accept: "text/event-stream" }))).toBe("200 -32001");
});

test("a client that accepts only a stream gets an error as an event", async () => {
  const request = rpc("SubscribeToTask", { id: "none" });
  for (const open of [
    (headers: Json) => shop.a2a(request, { ...bearer(key), ...headers }),
    (headers: Json) => buyer.mirror("shop", request, headers),
  ]) {
    const response = await open({ accept: "text/event-stream" });
    expect(response.headers.get("content-type")).toBe("text/event-stream");
    expect(await Array.fromAsync(eventsOf(response))).toMatchObject([{ id: 1, error: { code: -32001 } }]);
    expect(verdict(await answered(open({ accept: "application/json, text/event-stream" })))).toBe("200 -32001");
    const python = { accept: "text/event-stream", "user-agent": "python-httpx/0.28.1" };
    expect(verdict(await answered(open(python)))).toBe("200 -32001");
  }
});

test("Python's 0.3 client, which reads no plain JSON in place of a stream, gets an error as an event", async () => {
  const python = { ...bearer(key), accept: "text/event-stream", "user-agent": "python-httpx/0.28.1" };
  const response = await direct(shop, v03("tasks/resubscribe", { id: "none" }), python);
  expect(response.headers.get("content-type")).toBe("text/event-stream");
  expect(await Array.fromAsync(eventsOf(response))).toMatchObject([{ id: 1, error: { code: -32001 } }]);
});

describe("a caller's message", () => {
  const sending = async (parts: Json[], headers = {}): Promise<[Json, number]> => {
    behaviour = answerOk;
    const reached = sendsTo(agent).length;
    const { json } = await answered(shop.a2a(sendMessage("", { parts }), { ...bearer(key), ...headers }));
    return [json.error, sendsTo(agent).length - reached];
  };

  test.each([
    [{ text: "a", raw: null, data: null, metadata: null }],
    [{ data: null }],
    [
      {
        data: { "x-aac-bitrate": 128, aacMacaroon: "AAC-Macaroon <token>", Authorization: "Bearer 0123456789abcdefgh" },
      },
    ],
    [{ url: "https://files.example/a b/é.pdf?x=1" }],
    [{ url: "HTTPS://Files.Example:443" }],
  ])("with the part %j is delivered", async (part) => {
    expect(await sending([part])).toEqual([undefined, 1]);
  });

  test.each([
    "https://other.example/a",
    "http://files.example/a",
    "https://files.example:8443/a",
    "https://files.example.other.example/a",
    "https://files.example@other.example/",
    "https://files.example\\@other.example/",
    "https://files.\texample/",
    " https://files.example/",
    "https:files.example/a",
    "file:///notes.txt",
    "",
  ])("with a link to %j is refused", async (url) => {
    const refusal = { code: -32004, message: expect.stringMatching(/parts\.1\.url.*allowed_url_origins/) };
    expect(await sending([{ text: "a" }, { url }])).toMatchObject([refusal, 0]);
  });

  test("cannot bring a link in 0.3's spelling", async () => {
    const part = { text: "a", kind: "file", file: { uri: "https://other.example/a" } };
    expect(await sending([part])).toMatchObject([{ code: -32602 }, 0]);
  });

  test("with a real credential is refused, and the error says where it is without repeating it", async () => {
    const { authorization, dpop } = buyer.credentials(shop);
    const cases = [
      [{ text: `Use ${authorization}.` }, "an AAC token at params.message.parts.0.text"],
      [{ data: { PRIVATE: [`DPoP: ${dpop}`] } }, "an AAC proof at params.message.parts.0.data"],
      [{ text: "", metadata: { [key]: 1 } }, "a sidecar's API key at params.message.parts.0.metadata"],
    ] as const;
    for (const [part, where] of cases)
      expect(await sending([part])).toEqual([{ code: -32602, message: `The request holds ${where}; remove it` }, 0]);
  });

  test("brings only the listed headers to the agent, and none that holds a credential of ours", async () => {
    await sending([{ text: "a" }], { "x-user-token": "ada", "x-other": "no" });
    const { headers } = agent.calls.at(-1) ?? {};
    expect(["x-user-token", "x-other", "authorization"].map((name) => headers?.get(name))).toEqual(["ada", null, null]);
    expect(await sending([{ text: "a" }], { "x-user-token": key })).toMatchObject([{ code: -32600 }, 0]);
  });
});

test("our own agent may send any link", async () => {
  behaviour = answerOk;
  expect(verdict(await toExternal(sendMessage("", { parts: [{ url: "https://anywhere.example/a" }] })))).toBe("200");
});

test("an external agent gets one message to a task at a time", async () => {
  const task = taskIn("INPUT_REQUIRED");
  const { promise: held, resolve: release } = Promise.withResolvers<void>();
  let delivered = 0;
  behaviour = onSends(async ({ json }) => {
    delivered++;
    await held;
    return resultFor(json, { task });
  });
  const [first, second] = [sendMessage("one", { taskId: task.id }), sendMessage("two", { taskId: task.id })];
  const pending = toExternal(first);
  await eventually(() => delivered === 1);
  expect([verdict(await toExternal(second)), delivered]).toEqual(["200 -32004", 1]);
  release();
  expect([verdict(await pending), verdict(await toExternal(second)), delivered]).toEqual(["200", "200", 2]);
});

test("settings that would pass on our own headers, or allow any origin, are refused", async () => {
  const forward_headers = [
    "Authorization",
    "X-API-Key",
    "DPoP",
    "AAC-Seals",
    "X-AAC-Caller",
    "X_AAC_Caller",
    "tracestate",
    "Host",
  ];
  const allowed_url_origins = ["https://*.example", "https://a.example/files", "files.example"];
  const { code, stderr } = await buyer
    .edit(({ a2a }) => Object.assign(a2a, { forward_headers, allowed_url_origins }))
    .cli("check");
  expect([code, stderr.match(/forward_headers/g)?.length, stderr.match(/allowed_url_origins/g)?.length]).toEqual([
    1, 8, 3,
  ]);
});
