// What A2A 1.0 requires of a server and a proxy could break, on both bindings. The official compatibility kit checks
// these too, so the requests have its habits: snake_case names, one message id for many messages, and a trailing slash.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { StreamResponse } from "@a2a-js/sdk";
import { cleanUp } from "../../support/binary.ts";
import { eventsOf, type Json, rpc, sendMessage } from "../../support/messages.ts";
import { type SdkAgent, sdkAgent } from "../../support/sdk.ts";
import { Site } from "../../support/site.ts";
import { EventSource, keepsTasks } from "../../support/task-agent.ts";
import { WebhookServer } from "../../support/webhook.ts";

let site: Site;
let agent: SdkAgent;
let hooks: WebhookServer;
let common: Record<string, string>;

beforeAll(async () => {
  hooks = new WebhookServer();
  site = (await Site.init("shop", "--profile", "full")).edit((config) => {
    Object.assign(config.a2a, { push: { allowed_origins: [hooks.url] }, repeat_window: false });
  });
  agent = await sdkAgent(site.made.handler_url);
  const authorization = `Bearer ${await site.must("key", "create", "kit")}`;
  common = { authorization, "user-agent": "python-httpx/0.28.1", accept: "*/*", "a2a-version": "1.0" };
  await site.start();
});
afterAll(cleanUp);

type Send = (method: string, params: Json, headers?: Record<string, string>) => Promise<Response>;

function post(path: string, body: Json, headers?: Record<string, string>): Promise<Response> {
  const all = { ...common, "content-type": "application/json", ...headers };
  return site.fetch(path, { method: "POST", body: body && JSON.stringify(body), headers: all });
}

const overJsonRpc: Send = (method, params, headers) => post("/a2a/v1/", rpc(method, params), headers);

const overRest: Send = (method, params, headers) => {
  const { id, task_id: taskId, ...rest } = params;
  const configs = `/a2a/rest/tasks/${taskId}/pushNotificationConfigs`;
  const camelCase = (name: string): string => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
  const query = new URLSearchParams(
    Object.entries(rest).map(([name, value]): [string, string] => [camelCase(name), String(value)]),
  );
  const bodiless = (path: string, verb = "GET"): Promise<Response> =>
    site.fetch(`${path}?${query}`, { method: verb, headers: { ...common, ...headers } });
  const requests: Record<string, () => Promise<Response>> = {
    SendMessage: () => post("/a2a/rest/message:send", params, headers),
    SendStreamingMessage: () => post("/a2a/rest/message:stream", params, headers),
    GetTask: () => bodiless(`/a2a/rest/tasks/${id}`),
    ListTasks: () => bodiless("/a2a/rest/tasks"),
    CancelTask: () => post(`/a2a/rest/tasks/${id}:cancel`, undefined, headers),
    SubscribeToTask: () => post(`/a2a/rest/tasks/${id}:subscribe`, undefined, headers),
    CreateTaskPushNotificationConfig: () => post(configs, { id, ...rest }, headers),
    GetTaskPushNotificationConfig: () => bodiless(`${configs}/${id}`),
    ListTaskPushNotificationConfigs: () => bodiless(configs),
    DeleteTaskPushNotificationConfig: () => bodiless(`${configs}/${id}`, "DELETE"),
    GetExtendedAgentCard: () => bodiless("/a2a/rest/extendedAgentCard"),
  };
  return (requests[method] as () => Promise<Response>)();
};

const STREAM = { accept: "text/event-stream" };
const saying = (text: string, more: Json = {}, configuration?: Json): Json => ({
  message: { messageId: "always-the-same", role: "ROLE_USER", parts: [{ text }], ...more },
  configuration,
});

describe.each<[string, Send]>([
  ["JSON-RPC", overJsonRpc],
  ["HTTP+JSON", overRest],
])("over %s", (_, send) => {
  const isRest = send === overRest;
  const unwrap = (body: Json): Json => (isRest ? body : body.result);
  const result = async (method: string, params: Json): Promise<Json> => {
    const response = await send(method, params);
    const body: Json = await response.json();
    expect([response.status, response.headers.get("content-type"), body.error]).toEqual([
      200,
      "application/json",
      undefined,
    ]);
    return unwrap(body);
  };
  const taskAfter = async (...given: Parameters<typeof saying>): Promise<Json> =>
    (await result("SendMessage", saying(...given))).task;

  /** An A2A error is plain JSON with an ErrorInfo, under HTTP 200 in JSON-RPC and under `status` in HTTP+JSON. */
  async function expectError(pending: Promise<Response>, reason: string, code: number, status: number): Promise<void> {
    const response = await pending;
    expect([response.status, response.headers.get("content-type")]).toEqual([
      isRest ? status : 200,
      "application/json",
    ]);
    const { error }: Json = await response.json();
    const info = { "@type": "type.googleapis.com/google.rpc.ErrorInfo", reason, domain: "a2a-protocol.org" };
    expect(error.code).toBe(isRest ? status : code);
    expect(error.details ?? error.data).toContainEqual(expect.objectContaining(info));
  }

  test("a task that does not exist is not found, whatever is asked of it", async () => {
    for (const pending of [
      send("GetTask", { id: "none" }),
      send("CancelTask", { id: "none" }),
      send("SubscribeToTask", { id: "none" }, STREAM),
      send("SendMessage", saying("hi", { taskId: "none" })),
      send("ListTaskPushNotificationConfigs", { task_id: "none" }),
    ])
      await expectError(pending, "TASK_NOT_FOUND", -32001, 404);
  });

  test("a finished task takes no message, subscription or cancel", async () => {
    const { id } = await taskAfter("done");
    await expectError(send("SendMessage", saying("more", { taskId: id })), "UNSUPPORTED_OPERATION", -32004, 400);
    await expectError(send("SubscribeToTask", { id }, STREAM), "UNSUPPORTED_OPERATION", -32004, 400);
    await expectError(send("CancelTask", { id }), "TASK_NOT_CANCELABLE", -32002, 409);
  });

  test("a wrong version or media type, a missing message and an undeclared capability each have their error", async () => {
    await expectError(
      send("SendMessage", saying("hi"), { "a2a-version": "99.0" }),
      "VERSION_NOT_SUPPORTED",
      -32009,
      400,
    );
    await expectError(send("GetExtendedAgentCard", {}), "UNSUPPORTED_OPERATION", -32004, 400);
    for (const version of ["1.0", ""]) {
      const plain = await send("SendMessage", saying("hi"), { "content-type": "text/plain", "a2a-version": version });
      expect(((await plain.json()) as Json).error.code).toBe(isRest ? 415 : -32005);
    }
    expect(((await (await send("SendMessage", {})).json()) as Json).error.code).toBe(isRest ? 400 : -32602);
  });

  test("equal messages make separate tasks, a caller's context is kept, and unknown members are ignored", async () => {
    const contextId = `chosen-${isRest}`;
    const [one, two] = [
      await taskAfter("hi", { contextId, future: 1 }, { blocking: true }),
      await taskAfter("hi", { contextId }),
    ];
    expect([one.contextId, two.contextId, one.id === two.id]).toEqual([contextId, contextId, false]);

    const page = await result("ListTasks", { context_id: contextId, page_size: 1, include_artifacts: false });
    expect(page).toMatchObject({ pageSize: 1, totalSize: 2, tasks: [{ contextId }] });
    expect(page.tasks[0]).not.toHaveProperty("artifacts");
    const last = await result("ListTasks", {
      context_id: contextId,
      page_token: page.nextPageToken,
      include_artifacts: true,
    });
    expect(last).toMatchObject({ nextPageToken: "", tasks: [{ artifacts: [{ parts: [{ text: "echo: hi" }] }] }] });
    expect(await result("ListTasks", { context_id: "unused" })).toMatchObject({
      tasks: [],
      nextPageToken: "",
      totalSize: 0,
    });
  });

  test("a later turn keeps its task's context, refuses another, and history is cut to the length asked for", async () => {
    const { id, contextId } = await taskAfter("ask");
    const mismatch: Json = await (await send("SendMessage", saying("x", { taskId: id, contextId: "other" }))).json();
    expect(mismatch.error.code).toBe(isRest ? 400 : -32602);
    expect(await taskAfter("Paris", { taskId: id, messageId: "second" })).toMatchObject({ id, contextId });
    const lengths = [0, 1].map(async (n) => (await result("GetTask", { id, history_length: n })).history?.length ?? 0);
    expect(await Promise.all(lengths)).toEqual([0, 1]);
  });

  test("a stream is one message, or a task and its updates, and then it closes", async () => {
    const kinds = async (text: string): Promise<string[]> => {
      const response = await send("SendStreamingMessage", saying(text), STREAM);
      expect(response.headers.get("content-type")).toContain("text/event-stream");
      return (await Array.fromAsync(eventsOf(response))).flatMap((event) => Object.keys(unwrap(event)));
    };
    expect(await kinds("say")).toEqual(["message"]);
    expect(await kinds("hi")).toEqual(["task", "statusUpdate", "artifactUpdate", "statusUpdate"]);
  });

  test("subscribers get the same events in the same order, though one of them leaves", async () => {
    const { id } = await taskAfter("wait", {}, { returnImmediately: true });
    const streams = await Promise.all(
      [1, 2, 3].map(async () => eventsOf(await send("SubscribeToTask", { id }, STREAM))),
    );
    for (const stream of streams) expect(unwrap((await stream.next()).value).task.id).toBe(id);
    await streams.pop()?.return(undefined);
    agent.executor.finish(id);
    const [one, other] = await Promise.all(streams.map((stream) => Array.fromAsync(stream, unwrap)));
    expect([one?.at(-1).statusUpdate.status.state, one]).toEqual(["TASK_STATE_COMPLETED", other]);
  });

  test("a task that waits for input can be canceled", async () => {
    const { id } = await taskAfter("ask");
    expect(await result("CancelTask", { id })).toMatchObject({ id, status: { state: "TASK_STATE_CANCELED" } });
  });

  test("a finished task keeps a push config until it is deleted, and deleting twice is no error", async () => {
    const [{ id: taskId }, url] = [await taskAfter("done"), hooks.newUrl()];
    const [named, config] = [
      { task_id: taskId, id: "c" },
      { id: "c", taskId, url },
    ];
    expect(await result("CreateTaskPushNotificationConfig", { ...named, url })).toEqual(config);
    expect(await result("GetTaskPushNotificationConfig", named)).toEqual(config);
    expect((await result("ListTaskPushNotificationConfigs", { task_id: taskId })).configs).toEqual([config]);
    for (const _ of [1, 2]) await result("DeleteTaskPushNotificationConfig", named);
    await expectError(send("GetTaskPushNotificationConfig", named), "TASK_NOT_FOUND", -32001, 404);
  });

  test("a config in a message gets StreamResponses with its credentials", async () => {
    const url = hooks.newUrl();
    const taskPushNotificationConfig = {
      id: "c",
      url,
      authentication: { scheme: "Bearer", credentials: "a-token-of-some-length" },
    };
    const { id } = await taskAfter("ask", {}, { taskPushNotificationConfig });
    await taskAfter("Paris", { taskId: id });
    await hooks.hears(url, "COMPLETED");
    for (const { headers, text } of hooks.sentTo(url)) {
      expect(headers.get("authorization")).toBe("Bearer a-token-of-some-length");
      expect(StreamResponse.toJSON(StreamResponse.fromJSON(JSON.parse(text)))).toEqual(JSON.parse(text));
    }
  });
});

test("a subscription that the agent refuses in its first event has an error status in HTTP+JSON", async () => {
  const other = await Site.init("other", "--profile", "full");
  const headers = { ...common, authorization: `Bearer ${await other.must("key", "create", "kit")}` };
  other.agent((call) => {
    const refusal = { jsonrpc: "2.0", id: call.json.id, error: { code: -32004, message: "It has finished" } };
    const stream = new EventSource(call.json).write(`data: ${JSON.stringify(refusal)}\n\n`).close();
    return call.json.params.message ? keepsTasks()(call) : stream.response;
  });
  await other.start();
  const { task } = ((await (await other.a2a(sendMessage("COMPLETED"), headers)).json()) as Json).result;
  expect((await other.fetch(`/a2a/rest/tasks/${task.id}:subscribe`, { method: "POST", headers })).status).toBe(400);
});

test("the card is public, lists both bindings for 1.0 first, and can be cached", async () => {
  const response = await site.fetch("/.well-known/agent-card.json", {
    headers: { "user-agent": "python-httpx/0.28.1" },
  });
  const card: Json = await response.json();
  const required = [
    "name",
    "description",
    "version",
    "capabilities",
    "skills",
    "defaultInputModes",
    "defaultOutputModes",
  ];
  expect(Object.keys(card)).toEqual(expect.arrayContaining(required));
  for (const binding of ["JSONRPC", "HTTP+JSON"])
    expect(card.supportedInterfaces.find((one: Json) => one.protocolBinding === binding)?.protocolVersion).toBe("1.0");
  for (const scheme of Object.values<Json>(card.securitySchemes)) expect(Object.keys(scheme)).toHaveLength(1);
  expect([...response.headers.keys()]).toEqual(expect.arrayContaining(["cache-control", "etag", "last-modified"]));
});
