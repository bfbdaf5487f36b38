// What callers and agents of each dialect see on the wire.
import { afterAll, describe, expect, test } from "bun:test";
import { verifyCall } from "../../../src/client/context.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import {
  bearer,
  direct,
  inDialect,
  mirrored,
  payloadOf,
  reasonIn,
  reasonOf,
  rest,
  v03,
} from "../../support/dialects.ts";
import {
  agentMessage,
  answered,
  eventsOf,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { Site } from "../../support/site.ts";
import { EventSource, keyPrincipal, streaming, taskIn, updateOf } from "../../support/task-agent.ts";

afterAll(cleanUp);

const PARTS = [
  { text: "é", metadata: { task_id: "only text" } },
  { raw: "/+8=", mediaType: "image/png", filename: "a.png" },
  { url: "https://files.example/a", mediaType: "application/pdf" },
  { data: { kind: "text", snake_case: null } },
  { data: [1] },
];
const OLD_PARTS = [
  { kind: "text", text: "é", metadata: { task_id: "only text" } },
  { kind: "file", file: { bytes: "/+8=", mimeType: "image/png", name: "a.png" } },
  { kind: "file", file: { uri: "https://files.example/a", mimeType: "application/pdf" } },
  { kind: "data", data: { kind: "text", snake_case: null } },
  { kind: "data", data: { value: [1] }, metadata: { data_part_compat: true } },
];
const oldMessage = (more: Json = {}): Json => ({
  kind: "message",
  messageId: "m",
  role: "user",
  parts: OLD_PARTS,
  ...more,
});

async function siteWith(name: string, settings: Json, ...flags: string[]): Promise<[Site, string]> {
  const site = await Site.init(name, ...flags);
  site.edit(({ a2a }) => Object.assign(a2a, { allowed_url_origins: ["https://files.example"], ...settings }));
  const key = await site.must("key", "create", "app");
  return [await site.start(), key];
}

const hooks = new MockPeer(() => ({}));
const restAgent = new MockPeer();
const [[shop, key], [old, oldKey], [resting, restingKey], [hosted, hostedKey]] = await Promise.all([
  siteWith("shop", { push: { allowed_origins: [hooks.url] } }),
  siteWith("old", { agent_protocol: 0.3 }),
  siteWith("resting", { agent_protocol: "1.0-rest", local_handler_url: `${restAgent.url}/api/` }),
  siteWith("hosted", { agent_protocol: "0.3", push: { allowed_origins: [hooks.url] } }, "--profile", "hosted"),
]);
const agent = shop.agent();
const call = (wire: Json, headers = {}) => answered(direct(shop, wire, { ...bearer(key), ...headers }));

describe("a 0.3 caller", () => {
  test("sends and gets every kind of part, with extensions and long numbers intact", async () => {
    agent.behaviour = ({ json }) =>
      Response.json(resultFor(json, { message: agentMessage("", { messageId: "r", parts: PARTS }) }), {
        headers: { "a2a-extensions": "urn:a" },
      });
    const metadata = { id: (JSON as Json).rawJSON("9223372036854775807") };
    const wire = v03("message/send", { message: oldMessage(), configuration: { blocking: false }, metadata });
    const { json, headers } = await call(wire, { "x-a2a-extensions": "urn:a" });
    expect(json).toEqual({ jsonrpc: "2.0", id: 1, result: oldMessage({ messageId: "r", role: "agent" }) });
    const seen = agent.calls.at(-1);
    expect(seen?.json.params.message).toEqual({ messageId: "m", role: "ROLE_USER", parts: PARTS });
    expect(seen?.json.params.configuration).toEqual({ returnImmediately: true });
    expect(seen?.text).toContain("9223372036854775807");
    expect([seen?.headers.get("a2a-extensions"), headers.get("x-a2a-extensions")]).toEqual(["urn:a", "urn:a"]);
  });

  test("gets a stream whose last update is final", async () => {
    const task = taskIn("SUBMITTED");
    const artifactUpdate = { taskId: task.id, artifact: { artifactId: "a", parts: PARTS }, lastChunk: true };
    const results = [{ task }, updateOf(task, "WORKING"), { artifactUpdate }, updateOf(task, "INPUT_REQUIRED")];
    agent.behaviour = ({ json }) =>
      results.reduce((source, one) => source.send(one), new EventSource(json)).close().response;
    const events = await Array.fromAsync(
      eventsOf(await direct(shop, inDialect("0.3", streaming(sendMessage())), bearer(key))),
    );
    expect(events.map(({ result }) => result)).toMatchObject([
      { kind: "task", id: task.id, status: { state: "submitted" } },
      { kind: "status-update", status: { state: "working" }, final: false },
      { kind: "artifact-update", contextId: "", artifact: { parts: OLD_PARTS }, lastChunk: true },
      { kind: "status-update", status: { state: "input-required" }, final: true },
    ]);
  });

  test.each([
    ["a 1.0 method without a version", -32009, v03("SendMessage", sendMessage().params)],
    ["a method of neither version", -32601, v03("constructor", {})],
    ["a 0.3 method under version 1.0", -32601, { ...v03("tasks/get", { id: "t" }), headers: { "a2a-version": "1.0" } }],
    [
      "a file with bytes and a link",
      -32602,
      v03("message/send", { message: oldMessage({ parts: [{ file: { bytes: "", uri: "x" } }] }) }),
    ],
    [
      "a link to another origin",
      -32004,
      v03("message/send", { message: oldMessage({ parts: [{ file: { uri: "https://other.example" } }] }) }),
    ],
  ])("%s is %d", async (_, code, wire) => {
    const reached = agent.calls.length;
    expect([verdict(await call(wire)), agent.calls.length]).toEqual([`200 ${code}`, reached]);
  });
});

describe("an HTTP+JSON caller", () => {
  test("gets the result without an envelope, in the media type that it accepts", async () => {
    const task = taskIn("COMPLETED");
    agent.behaviour = ({ json }) => resultFor(json, json.params.message ? { task } : task);
    expect((await call(inDialect("1.0-rest", sendMessage()), { "content-type": "application/a2a+json" })).json).toEqual(
      { task },
    );
    const read = await direct(shop, rest("GET", `/tasks/${task.id}/?historyLength=2`), {
      ...bearer(key),
      accept: "application/a2a+json",
    });
    expect([read.headers.get("content-type"), await read.json()]).toEqual(["application/a2a+json", task]);
    expect(agent.calls.at(-1)?.json.params).toEqual({ id: task.id, historyLength: 2 });
  });

  test.each([
    [-32002, 409, "FAILED_PRECONDITION", "TASK_NOT_CANCELABLE"],
    [-32602, 400, "INVALID_ARGUMENT", "INVALID_PARAMS"],
    [7, 500, "INTERNAL", "INTERNAL_ERROR"],
  ])("gets the agent's error %d under HTTP %d", async (code, http, status, reason) => {
    agent.behaviour = ({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code, message: "No" } });
    const answer = await call(inDialect("1.0-rest", streaming(sendMessage())), { accept: "text/event-stream" });
    expect([answer.status, answer.json]).toMatchObject([
      http,
      { error: { code: http, status, message: "No", details: [{ reason }] } },
    ]);
  });

  test("is refused another media type", async () => {
    const plain = { "content-type": "text/plain" };
    expect(verdict(await call(inDialect("1.0-rest", sendMessage()), plain))).toBe("415 415");
    expect(verdict(await call(inDialect("1.0", sendMessage()), plain))).toBe("200 -32005");
  });
});

test("webhooks are managed in HTTP+JSON and in 0.3, and another caller cannot reach them", async () => {
  const task = taskIn("INPUT_REQUIRED");
  agent.behaviour = ({ json }) => resultFor(json, json.params.message ? { task } : task);
  await call(inDialect("1.0", sendMessage()));
  const [base, url] = [`/tasks/${task.id}/pushNotificationConfigs`, `${hooks.url}/managed`];
  const method = (name: string, params: Json): Json => v03(`tasks/pushNotificationConfig/${name}`, params);
  const config = { id: "b", url, authentication: { schemes: ["Bearer"], credentials: "c" } };
  const requests = [
    [rest("POST", base, { id: "a", url }), { id: "a", url, taskId: task.id }],
    [
      method("set", { taskId: task.id, pushNotificationConfig: config }),
      { taskId: task.id, pushNotificationConfig: config },
    ],
    [
      rest("GET", `${base}/b`),
      { id: "b", url, taskId: task.id, authentication: { scheme: "Bearer", credentials: "c" } },
    ],
    [
      method("get", { id: task.id, pushNotificationConfigId: "a" }),
      { taskId: task.id, pushNotificationConfig: { id: "a", url } },
    ],
    [rest("DELETE", `${base}/a`), {}],
    [method("list", { id: task.id }), [{ taskId: task.id, pushNotificationConfig: config }]],
    [method("delete", { id: task.id, pushNotificationConfigId: "b" }), null],
    [rest("GET", base), { configs: [], nextPageToken: "" }],
  ];
  const other = bearer(await shop.must("key", "create", "other"));
  for (const [wire, expected] of requests) {
    expect(await reasonOf(direct(shop, wire, other))).toBe("TASK_NOT_FOUND");
    const { json } = await call(wire);
    expect(json.jsonrpc ? json.result : json).toEqual(expected);
  }
  expect(reasonIn((await call(rest("POST", base, { task_id: "another", url }))).json)).toBe("INVALID_PARAMS");
});

test("a hosted 0.3 handler serves a 0.3 caller, whose webhook gets the task in 0.3 and stays hidden", async () => {
  const handler = hosted.agent(({ json }) => resultFor(json, oldMessage({ role: "agent" })));
  const url = `${hooks.url}/hosted`;
  const wire = v03("message/send", { message: oldMessage(), configuration: { pushNotificationConfig: { url } } });
  const { result } = (await answered(direct(hosted, wire, bearer(hostedKey)))).json;
  const finished = { kind: "task", id: result.id, status: { state: "completed" }, artifacts: [{ parts: OLD_PARTS }] };
  expect(result).toMatchObject(finished);
  expect([handler.calls[0]?.json.method, handler.calls[0]?.text.includes(url)]).toEqual(["message/send", false]);
  const notified = await eventually(() =>
    hooks.requests.find((one) => one.url === url && one.text.includes("completed")),
  );
  expect(JSON.parse(notified.text)).toMatchObject(finished);
});

describe("a 0.3 agent", () => {
  const caller = keyPrincipal(old, oldKey);
  const behind = old.agent();

  test("gets only what was checked, and its task comes back in 1.0", async () => {
    const task = {
      kind: "task",
      id: "t1",
      contextId: "c1",
      status: { state: "input-required" },
      history: [oldMessage()],
    };
    behind.behaviour = ({ json }) => resultFor(json, task);
    const request = sendMessage(
      "",
      { messageId: "m", parts: PARTS, taskId: "", sessionId: "unchecked" },
      { id: "unchecked" },
    );
    expect((await caller(request)).json.result).toEqual({
      task: {
        id: "t1",
        contextId: "c1",
        status: { state: "TASK_STATE_INPUT_REQUIRED" },
        history: [{ messageId: "m", role: "ROLE_USER", parts: PARTS }],
      },
    });
    expect(behind.calls[0]?.json).toEqual(
      rpc("message/send", { message: oldMessage(), configuration: { blocking: true } }),
    );
    expect((await caller(rpc("ListTasks", {}))).json.result.tasks).toMatchObject([{ id: "t1" }]);
  });

  test("is not made to unwrap data that was checked as it stood", async () => {
    const data = { value: { total: 9 } };
    await caller(sendMessage("", { parts: [{ data, metadata: { data_part_compat: true } }] }));
    expect(behind.calls.at(-1)?.json.params.message.parts).toEqual([{ kind: "data", data, metadata: {} }]);
  });

  test("cannot give one caller another's context under another spelling", async () => {
    const other = keyPrincipal(old, await old.must("key", "create", "other"));
    behind.behaviour = ({ json }) => resultFor(json, oldMessage({ role: "agent", context_id: "c1" }));
    expect(verdict(await other(sendMessage()))).toBe("200 -32006");
  });

  test("is told in 0.3 to cancel the task of a revoked key", async () => {
    behind.behaviour = ({ json }) =>
      resultFor(json, { kind: "task", id: "t1", contextId: "c1", status: { state: "canceled" } });
    await old.must("key", "revoke", "app");
    expect(
      (await eventually(() => behind.calls.find(({ json }) => json.method === "tasks/cancel"))).json.params,
    ).toEqual({ id: "t1" });
  });

  test("fails doctor until agent_protocol names its protocol", async () => {
    behind.behaviour = ({ json }) => {
      const code = json.method === "tasks/get" ? -32001 : -32601;
      return { jsonrpc: "2.0", id: json.id, error: { code, message: "No" } };
    };
    expect(await old.cli("doctor")).toMatchObject({ code: 0, stdout: expect.stringContaining("it answers A2A 0.3") });
    old.edit(({ a2a }) => Object.assign(a2a, { agent_protocol: "1.0" }));
    expect(await old.cli("doctor")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining('a2a.agent_protocol: "0.3"'),
    });
    behind.behaviour = () => new Response("<html>", { status: 500 });
    expect(await old.cli("doctor")).toMatchObject({ code: 1, stdout: expect.stringContaining("it gives HTTP 500") });
  });
});

describe("an HTTP+JSON agent", () => {
  const caller = keyPrincipal(resting, restingKey);
  const begin = async (id: string): Promise<void> => {
    restAgent.behaviour = () => ({ task: taskIn("WORKING", { id }) });
    expect((await caller(sendMessage())).json.result.task.id).toBe(id);
  };

  test("is read with a signed GET, and its errors come back in JSON-RPC", async () => {
    await begin("run:é 1");
    const error = { code: 404, message: "Gone", details: [{ "@type": "x", reason: "TASK_NOT_FOUND" }] };
    restAgent.behaviour = () => Response.json({ error }, { status: 404 });
    expect(verdict(await caller(rpc("GetTask", { id: "run:é 1", history_length: 1 })))).toBe("200 -32001");
    const { url = "", headers = new Headers() } = restAgent.requests.at(-1) ?? {};
    expect(url).toBe(`${restAgent.url}/api/tasks/run%3A%C3%A9%201?historyLength=1`);
    expect(verifyCall(resting.secret, { method: "GET", url, headers, body: "" }).caller).toBe("key:app");

    // A 404 without a reason may mean a wrong path, so it is no proof that the task is gone.
    restAgent.behaviour = () => Response.json({ error: { code: 404, message: "Not found" } }, { status: 404 });
    expect(verdict(await caller(rpc("GetTask", { id: "run:é 1" })))).toBe("200 -32006");
  });

  test.each([".", "..", "other/pushNotificationConfigs", "other:subscribe", "other%2F"])(
    "is never sent the task id %p, which it could read as another path",
    async (id) => {
      await begin(id);
      const reached = restAgent.requests.length;
      expect([verdict(await caller(rpc("GetTask", { id }))), restAgent.requests.length]).toEqual([
        "200 -32602",
        reached,
      ]);
    },
  );
});

test("an external agent is called under its interface's tenant, and a 0.3 one is not asked for a list", async () => {
  const external: MockPeer = new MockPeer(({ url }) => {
    const described = { name: "External", description: "", version: "1" };
    const interfaces = [
      { url: `${external.url}/rest`, protocolBinding: "HTTP+JSON", protocolVersion: "1.0", tenant: "t1" },
    ];
    if (url.endsWith("/new.json")) return { ...described, supportedInterfaces: interfaces };
    return url.endsWith("/old.json") ? { ...described, url: external.url, protocolVersion: "0.3.0" } : { tasks: [] };
  });
  for (const name of ["new", "old"]) await shop.must("peer", "add", `${external.url}/${name}.json`, "--name", name);
  const list = rest("GET", "/tasks?pageSize=2");
  expect((await answered(mirrored(shop, "new", list))).json).toEqual({ tasks: [] });
  expect(external.requests.at(-1)?.url).toBe(`${external.url}/rest/t1/tasks?pageSize=2`);
  expect(await reasonOf(mirrored(shop, "old", list))).toBe("UNSUPPORTED_OPERATION");
});

test("the card has 0.3's members for the clients that may need them", async () => {
  const card = async (path: string, headers = {}): Promise<Json> =>
    (await answered(shop.fetch(`/.well-known/${path}`, { headers }))).json;
  const current = await card("agent-card.json", { "a2a-version": "1.0" });
  expect(current.supportedInterfaces.map((one: Json) => Object.values(one).join(" "))).toEqual([
    `${shop.made.url}/a2a/v1 JSONRPC 1.0`,
    `${shop.made.url}/a2a/rest HTTP+JSON 1.0`,
    `${shop.made.url}/a2a/v1 JSONRPC 0.3`,
  ]);
  const added = { url: `${shop.made.url}/a2a/v1`, protocolVersion: "0.3.0", preferredTransport: "JSONRPC" };
  expect(await card("agent-card.json")).toEqual({ ...current, ...added, signatures: expect.any(Array) });
  const { security, securitySchemes } = await card("agent.json");
  expect(security).toContainEqual({ bearer: ["a2a"] });
  expect(securitySchemes).toMatchObject({
    bearer: { type: "http", scheme: "Bearer" },
    apiKey: { type: "apiKey", in: "header" },
  });
});

test("an added agent serves every dialect under its own path, and to its neighbours' mirror", async () => {
  await hosted.must("agent", "add", "added", "--handler", "none");
  const secret = await hosted.must("key", "create", "second", "--for", "added");
  const params = { configuration: { returnImmediately: true } };
  const wires = [
    inDialect("1.0-rest", sendMessage("", {}, params)),
    v03("message/send", { message: oldMessage(), configuration: { blocking: false } }),
  ];
  for (const wire of wires) {
    const prefixed = { ...wire, path: `/agents/added${wire.path}` };
    for (const sending of [direct(hosted, prefixed, bearer(secret)), mirrored(hosted, "added", wire)])
      expect(payloadOf((await answered(sending)).json).status.state).toMatch(/submitted|working/i);
  }
});

test("the unary profile serves no other dialect, and refuses their settings", async () => {
  const [strict, peer] = await Promise.all([Site.init("strict", "--profile", "unary"), Site.init("peer")]);
  await strict.add(peer);
  await strict.start();
  const as = (wire: Json): Promise<unknown> =>
    reasonOf(direct(strict, wire, peer.credentials(strict, { path: wire.path })));
  expect(await as(inDialect("0.3", sendMessage()))).toBe("VERSION_NOT_SUPPORTED");
  expect(await as(inDialect("1.0-rest", sendMessage()))).toBe("ERR_ROUTE_NOT_FOUND");
  const settings = { agent_protocol: "0.3", forward_headers: ["x-a"], allowed_url_origins: ["https://a.example"] };
  const { stderr } = await strict.edit(({ a2a }) => Object.assign(a2a, settings)).cli("check");
  for (const name of Object.keys(settings)) expect(stderr).toMatch(new RegExp(`${name}.*outside the unary profile`));
});
