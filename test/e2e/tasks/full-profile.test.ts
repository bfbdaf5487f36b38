import { afterAll, beforeAll, expect, spyOn, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { type Answered, answered, asBytes, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { keyClient, type SdkAgent, sdkAgent, sdkEvents, sdkMessage } from "../../support/sdk.ts";
import { post, Site } from "../../support/site.ts";
import { keyPrincipal, streaming } from "../../support/task-agent.ts";

const TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
let shop: Site;
let agent: SdkAgent;
let key: string;

beforeAll(async () => {
  shop = await Site.init("shop");
  key = await shop.must("key", "create", "app");
  // The official server refuses streams unless its card offers them.
  [agent] = await Promise.all([sdkAgent(shop.made.handler_url, { capabilities: {} }), shop.start()]);
});
afterAll(cleanUp);

function send(
  body: unknown,
  headers: Record<string, string> = {},
  path = "/a2a/v1",
  init: RequestInit = {},
): Promise<Answered> {
  return answered(shop.fetch(path, { ...post(body, { "a2a-version": "1.0", "x-api-key": key, ...headers }), ...init }));
}

function inPieces(body: Json): ReadableStream<Uint8Array> {
  const bytes = asBytes(body);
  return new ReadableStream({
    async start(output) {
      output.enqueue(bytes.subarray(0, 9));
      await Bun.sleep(5);
      output.enqueue(bytes.subarray(9));
      output.close();
    },
  });
}

const snakeCase = {
  message: { message_id: "m", role: 1, parts: [{ text: "hello" }] },
  configuration: { history_length: 0 },
};

test.each<[string, () => Promise<Answered>]>([
  ["a chunked POST with no length", () => send("", {}, undefined, { body: inPieces(sendMessage()) })],
  ["a trailing slash", () => send(sendMessage(), {}, "/a2a/v1/")],
  ["A2A-Version: 1.0.1", () => send(sendMessage(), { "a2a-version": "1.0.1" })],
  ["snake_case params", () => send(rpc("SendMessage", snakeCase))],
  ["an unknown member in params", () => send(sendMessage("hello", {}, { novelty: [1] }))],
  ["a request typed with a charset", () => send(sendMessage(), { "content-type": "application/json; charset=UTF-8" })],
  ["the id 0", () => send({ ...sendMessage(), id: 0 })],
  [
    "raw and untyped data parts",
    () => send(sendMessage("", { parts: [{ text: "hello" }, { raw: "AAE=" }, { data: { a: 1 } }] })),
  ],
])("%s gets the official server's reply, which is typed with a charset", async (_, request) => {
  expect((await request()).json.result.task.artifacts[0].parts).toEqual([{ text: "echo: hello" }]);
});

test("of a caller's headers, only traceparent and A2A-Extensions reach the agent", async () => {
  const forged = [
    "x-aac-caller",
    "x-aac-presenter-spiffe-id",
    "x-aac-predicates",
    "x-aac-invoke-signature",
    "x-forwarded-user",
    "cookie",
  ];
  const passed = { traceparent: TRACEPARENT, "a2a-extensions": "https://example.com/ext/v1" };
  expect(
    verdict(await send(sendMessage(), { ...Object.fromEntries(forged.map((name) => [name, "forged"])), ...passed })),
  ).toBe("200");
  expect(agent.requests.at(-1)).toMatchObject({ "x-aac-caller": "key:app", ...passed });
  expect(JSON.stringify(agent.requests.at(-1))).not.toContain("forged");

  await send(sendMessage(), { traceparent: "00-forged" });
  expect(agent.requests.at(-1).traceparent).toMatch(/^00-[0-9a-f]{32}-[0-9a-f]{16}-01$/);
});

const push = { url: "https://hooks.example/" };

test.each<[string, Json, number, string]>([
  [
    "an inline push config",
    sendMessage("", {}, { configuration: { taskPushNotificationConfig: push } }),
    -32003,
    "PUSH_NOTIFICATION_NOT_SUPPORTED",
  ],
  [
    "a push method",
    rpc("CreateTaskPushNotificationConfig", { taskId: "t", ...push }),
    -32003,
    "PUSH_NOTIFICATION_NOT_SUPPORTED",
  ],
  ["the extended card", rpc("GetExtendedAgentCard", undefined), -32004, "UNSUPPORTED_OPERATION"],
  ["a url part", sendMessage("", { parts: [{ url: "https://files.example/a" }] }), -32004, "UNSUPPORTED_OPERATION"],
])("%s is refused with its ErrorInfo", async (_, request, code, reason) => {
  const reached = agent.requests.length;
  const { status, json } = await send(request);
  expect([status, json.error.code, json.error.data[0].reason, agent.requests.length]).toEqual([
    200,
    code,
    reason,
    reached,
  ]);
});

test("a client may stream from an agent that cannot, which hears the message once", async () => {
  // The SDK's server prints its refusal.
  using _ = spyOn(console, "error").mockImplementation(() => {});
  const events = await sdkEvents((await keyClient(shop, key)).sendMessageStream(sdkMessage("only once")));
  expect(events.map(({ task }) => task.status.state)).toEqual(["TASK_STATE_COMPLETED"]);
  expect(agent.executor.heard.filter((text) => text === "only once")).toHaveLength(1);
  expect(verdict(await send(rpc("GetTask", { id: events[0].task.id })))).toBe("200");
});

test("the operator of a 0.3 agent is told what to set", async () => {
  const old = await Site.init("old");
  const caller = keyPrincipal(old, await old.must("key", "create", "app"));
  old.agent(({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -32601, message: "Method not found" } }));
  await old.start();
  expect((await caller(streaming(sendMessage()))).text).toContain('"code":-32601');
  expect(await eventually(() => /WARN.*another version.*/.exec(old.log)?.[0])).toContain("a2a.agent_protocol");
});

test.each([
  ["Streaming is not supported.", 2],
  ["Streaming is not supported by the agent", 2],
  ["Method SendStreamingMessage requires streaming capability.", 2],
  ["Cannot do: Streaming is not supported.", 1],
  ["Streaming is not supported. That is what you wrote", 1],
])("an agent that refuses a stream with %p is called %d times", async (message, times) => {
  const site = await Site.init("plain");
  const agent = site.agent(({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -32004, message } }));
  await site.start();
  await keyPrincipal(site, await site.must("key", "create", "client"))(streaming(sendMessage()));
  expect(agent.calls).toHaveLength(times);
});
