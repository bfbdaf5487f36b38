import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { answered, eventsOf, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { type SdkAgent, sdkAgent } from "../../support/sdk.ts";
import { Site } from "../../support/site.ts";
import { type Caller, keyPrincipal, streaming } from "../../support/task-agent.ts";

let shop: Site;
let agent: SdkAgent;
let key: string;

/** Resolves once the running sidecar knows the secret that a `key` command printed. */
async function callerFrom(...args: string[]): Promise<Caller> {
  const caller = keyPrincipal(shop, await shop.must("key", ...args));
  await eventually(async () => (await caller(rpc("GetTask", { id: "none" }))).status !== 401);
  return caller;
}

beforeAll(async () => {
  shop = await Site.init("shop");
  shop.edit((config) =>
    Object.assign(config.classes_of_action, { small: { valid_for: "1h", predicates: { amount_max: 50 } } }),
  );
  key = await shop.must("key", "create", "app");
  [agent] = await Promise.all([sdkAgent(shop.made.handler_url), shop.start()]);
});
afterAll(cleanUp);

test.each([
  ["authorization", "Bearer "],
  ["authorization", "bearer "],
  ["x-api-key", ""],
])("a key in `%s: %s` reaches the agent as a name, and never as the secret", async (name, prefix) => {
  expect(verdict(await answered(shop.a2a(sendMessage(), { [name]: prefix + key })))).toBe("200");
  const seen = agent.requests.at(-1);
  expect(seen).toMatchObject({ "x-aac-caller": "key:app", "x-aac-context-schema": "aac.a2a.key-context.v1" });
  expect(Object.keys(seen).filter((header) => /token|chain|predicates|authorization|api-key/.test(header))).toEqual([]);
});

test.each<[string, () => Record<string, string>, string]>([
  ["no credential", () => ({}), "401 ERR_MISSING_AAC_MACAROON"],
  ["an empty key", () => ({ authorization: "Bearer" }), "401 ERR_API_KEY_INVALID"],
  [
    "a key's id with another secret",
    () => ({ "x-api-key": key.slice(0, 21) + "0".repeat(64) }),
    "401 ERR_API_KEY_INVALID",
  ],
  ["a key with more after it", () => ({ authorization: `Bearer ${key} x` }), "401 ERR_API_KEY_INVALID"],
  ["the local token", () => ({ authorization: `Bearer ${shop.localToken}` }), "401 ERR_API_KEY_INVALID"],
  ["both headers", () => ({ authorization: `Bearer ${key}`, "x-api-key": key }), "400 ERR_INVALID_REQUEST"],
  ["one header twice", () => ({ "x-api-key": `${key}, ${key}` }), "400 ERR_INVALID_REQUEST"],
  ["a key and a chain", () => ({ ...shop.credentials(shop), "x-api-key": key }), "400 ERR_INVALID_REQUEST"],
])("%s is refused", async (_, headers, expected) => {
  const reached = agent.requests.length;
  const answer = await answered(shop.a2a(sendMessage(), headers()));
  expect([verdict(answer), agent.requests.length]).toEqual([expected, reached]);
  expect(answer.headers.has("www-authenticate")).toBe(answer.status === 401);
});

test.each([
  ["read", ["SendMessage", "SendStreamingMessage", "CancelTask"]],
  ["send", ["GetTask", "SubscribeToTask", "ListTasks"]],
])("a key with only the %s scope is refused %p", async (scope, methods) => {
  const caller = await callerFrom("create", `only-${scope}`, "--scope", scope);
  const reached = agent.requests.length;
  for (const method of methods) {
    expect(verdict(await caller(rpc(method, { ...sendMessage().params, id: "any" })))).toBe("403 ERR_API_KEY_SCOPE");
  }
  expect(agent.requests.length).toBe(reached);
  expect(verdict(await caller(scope === "send" ? sendMessage() : rpc("ListTasks", {})))).toBe("200");
});

test("a key's class gives the agent its predicates", async () => {
  await (await callerFrom("create", "limited", "--class", "small"))(sendMessage());
  expect(agent.requests.at(-1)["x-aac-predicates"]).toBe('{"amount_max":"50"}');
});

test("an expiring key ends its stream, and works again once rotated with a new lifetime", async () => {
  const caller = await callerFrom("create", "brief", "--expires", "3s");
  const events = await Array.fromAsync(eventsOf(await caller.open(streaming(sendMessage("wait")))));
  expect(events.at(-1).error.data[0].reason).toBe("ERR_API_KEY_INVALID");
  await eventually(async () => (await caller(sendMessage())).status === 401);
  expect((await shop.cli("key", "rotate", "brief")).stderr).toContain("--expires");
  const renewed = await callerFrom("rotate", "brief", "--expires", "1d");
  expect(verdict(await renewed(rpc("GetTask", { id: events[0].result.task.id })))).toBe("200");
});

test("rotation ends the old secret and keeps the key's tasks", async () => {
  const old = await callerFrom("create", "turning");
  const { id } = (await old(sendMessage("ask"))).json.result.task;
  const rotated = await callerFrom("rotate", "turning");
  expect(verdict(await old(rpc("GetTask", { id })))).toBe("401 ERR_API_KEY_INVALID");
  expect((await rotated(rpc("GetTask", { id }))).json.result.status.state).toBe("TASK_STATE_INPUT_REQUIRED");
});

describe("revocation", () => {
  const cancellations = (subject: string): Json[] =>
    shop.audit().filter((event) => event.change === "tasks.canceled" && event.subject === subject);

  test("ends streams and cancels open tasks, of that key alone, and its name is not given out again", async () => {
    const [caller, other] = [await callerFrom("create", "leaving"), keyPrincipal(shop, key)];
    const [asking, spared] = await Promise.all(
      [caller, other].map(async (one) => (await one(sendMessage("ask"))).json.result.task.id),
    );
    await caller(sendMessage("finished"));
    const events = eventsOf(await caller.open(streaming(sendMessage("wait"))));
    const working = (await events.next()).value.result.task.id;

    await shop.must("key", "revoke", "leaving");
    expect((await Array.fromAsync(events)).at(-1).error.data[0].reason).toBe("ERR_API_KEY_INVALID");
    const event = await eventually(() => cancellations("key:leaving")[0]);
    expect([event.result, event.task_ids.sort()]).toEqual(["success", [asking, working].sort()]);
    expect(agent.executor.canceled).toContain(working);
    expect(agent.executor.canceled).not.toContain(spared);
    expect(verdict(await caller(sendMessage()))).toBe("401 ERR_API_KEY_INVALID");

    const again = await shop.cli("key", "create", "leaving");
    expect(again).toEqual({ code: 1, stdout: "", stderr: expect.stringContaining("name of a revoked key") });
    expect(await shop.cli("key", "create", "Leaving")).toEqual(again);
    const heir = await callerFrom("create", "leaving-2");
    expect((await heir(rpc("GetTask", { id: asking }))).code).toBe(-32001);
    expect((await heir(rpc("ListTasks", {}))).json.result.totalSize).toBe(0);
  });

  test.each([
    ["is canceled", "alone", { result: "success", task_ids: [expect.any(String)] }],
    [
      "is left if another caller's looks the same",
      "copied",
      { result: "failure", task_ids: [], sends_without_task_id: 1 },
    ],
  ])("ends a blocking send, whose task, not yet named, %s", async (_, name, expected) => {
    const [caller, request] = [await callerFrom("create", name), sendMessage("wait")];
    const [heard, canceled] = [agent.executor.heard.length, agent.executor.canceled.length];
    const [ended, other] = [
      caller(request),
      keyPrincipal(shop, key)(name === "copied" ? request : sendMessage("wait")),
    ];
    await eventually(() => agent.executor.heard.length === heard + 2);

    await shop.must("key", "revoke", name);
    expect(verdict(await ended)).toBe("401 ERR_API_KEY_INVALID");
    const event = await eventually(() => cancellations(`key:${name}`)[0]);
    expect(agent.executor.canceled.slice(canceled)).toEqual(event.task_ids);
    expect(event).toMatchObject(expected);
    agent.executor.finish();
    expect((await other).json.result.task.status.state).toBe("TASK_STATE_COMPLETED");
  });
});

test.each([
  [["create", "app"], 1, "already a key called app"],
  [["create", "a b"], 2, "NAME takes"],
  [["create", "x", "--scope", "send,admin"], 2, "--scope"],
  [["create", "x", "--scope", ""], 2, "--scope"],
  [["create", "x", "--expires", "0s"], 2, "--expires"],
  [["create", "x", "--expires", "9999999d"], 2, "--expires"],
  [["create", "x", "--class", "toString"], 1, "no such class"],
  [["create", "x", "--org", "Acme"], 1, "--owner"],
  [["create", "x", "--owner", "ada@acme.example"], 2, "--org"],
  [["rotate", "nobody"], 1, "no such key"],
  [["revoke", "nobody"], 1, "no such key"],
])("key %p exits with %d and changes nothing", async (args, code, words) => {
  const before = readFileSync(shop.path("state/policy.json"), "utf8");
  const ran = await shop.cli("key", ...args);
  expect([ran.code, ran.stdout, ran.stderr]).toEqual([code, "", expect.stringContaining(words)]);
  expect(readFileSync(shop.path("state/policy.json"), "utf8")).toBe(before);
});

test("the curl command that `key create` shows works, and the secret is on stdout alone", async () => {
  const { stdout, stderr } = await shop.cli("key", "create", "curious");
  await eventually(async () => (await keyPrincipal(shop, stdout.trim())(rpc("ListTasks", {}))).status === 200);
  const environment = { AAC_API_KEY: stdout.trim(), NO_PROXY: "*", no_proxy: "*" };
  const ran = await runShell(stderr.slice(stderr.indexOf("curl ")), undefined, environment);
  expect(ran.stdout).toContain("echo: hello");
  expect(stderr).not.toContain(stdout.trim().slice(-20));
  const rotated = await shop.cli("key", "rotate", "curious", "--json");
  expect(rotated.stderr).not.toContain(JSON.parse(rotated.stdout).key.slice(-20));
});

test("the manual's commands run", async () => {
  const ran = await runShell(example("docs/guides/api-keys.md", "keys"), shop.folder);
  expect([ran.code, ran.stdout]).toEqual([
    0,
    expect.stringMatching(/acme-portal +active \(old secret until \S+\) +send,read .* Acme \(ada@acme.example\)/),
  ]);
});

test("no secret is stored, listed, logged or audited", async () => {
  const listed = (await shop.must("key", "list")) + (await shop.must("key", "list", "--json"));
  const stored = readFileSync(shop.path("state/policy.json"), "utf8");
  expect(listed + stored + shop.log + JSON.stringify(shop.audit())).not.toContain(key.slice(21));
  expect(listed).toMatch(/^alone +revoked/m);
  expect(listed).not.toContain("sha256");
});
