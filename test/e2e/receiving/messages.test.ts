// A verified caller's message reaches the agent unchanged, within the limits, and only a reply in the profile goes back.
import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { agentMessage, answered, type Json, resultFor, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { answerOk, type Behaviour, holdAnswers, type MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const LIMITS = { max_request_body_bytes: 100_000, max_json_nesting_depth: 8, max_json_nodes: 50 };

let buyer: VendorSite;
let seller: VendorSite;
let agent: MockAgent;

beforeAll(async () => {
  [buyer, seller] = await Promise.all([VendorSite.create("buyer"), VendorSite.create("seller")]);
  const skills = [{ id: "quote", name: "Quote", description: "Prices a trip.", tags: ["travel"] }];
  const agent_card = { name: "Seller", version: "2.3", documentation_url: "https://seller.example/docs", skills };
  agent = seller.agent();
  await seller
    .trust(buyer)
    .limit({ ...LIMITS, max_concurrent_requests: 2, agent_card })
    .start();
});
beforeEach(() => Object.assign(agent, { calls: [], behaviour: answerOk }));
afterAll(cleanUp);

const json = (body: string | Uint8Array, headers = {}, status = 200): Response =>
  new Response(body, { status, headers: { "content-type": "application/json", ...headers } });
const withData = (data: unknown): Json => sendMessage("", { parts: [{ data }] });
const nested = (depth: number): unknown => (depth === 1 ? 0 : [nested(depth - 1)]);
const ofSize = (bytes: number): string => JSON.stringify(sendMessage()).padEnd(bytes);
/** A request has this many levels and values around the value of its one data part. */
const [DEPTH_AROUND, NODES_AROUND] = [5, 10];

test("the request and the reply pass as the same bytes", async () => {
  const parts = '[ {"data": {"n": 12345678901234567890.10, "e": "\\u00e9 é 😀"}} ]';
  const request = `\n{ "params": {"message": {"parts": ${parts}, "role": "ROLE_USER", "messageId": "m"}},\r\n\t"id": "r\\u0031", "method": "SendMessage", "jsonrpc": "2.0" } `;
  const reply = `{"result": {"message": {"messageId": "a", "role": "ROLE_AGENT", "parts": ${parts}}},\n"jsonrpc": "2.0", "id": "r1"}\n`;
  agent.behaviour = () => json(reply);
  expect((await buyer.call(seller, request)).text).toBe(reply);
  expect(agent.calls.map(({ path, text }) => [path, text])).toEqual([["/a2a/v1", request]]);
});

test("the agent gets the verified context under the pairing signature, and none of the caller's headers", async () => {
  const predicates = { action: "réserver", amount_max: "500", task_ref: "trip 7" };
  const forged = { "x-aac-caller": "spiffe://admin.example/root", "x-aac-task-id": "t", cookie: "a=b", "x-user": "u" };
  await seller.a2a(sendMessage(), { ...buyer.credentials(seller, { predicates }), ...forged });
  const headers = agent.calls[0]?.headers.toJSON() ?? {};
  const id = expect.stringMatching(/^[0-9a-f]{64}$/);
  expect(Object.fromEntries(Object.entries(headers).filter(([name]) => name.startsWith("x-")))).toEqual({
    "x-aac-context-schema": "aac.a2a.ingress-context.v1",
    "x-aac-task-ref": "trip 7",
    "x-aac-presenter-spiffe-id": buyer.id,
    "x-aac-caller": buyer.id,
    "x-aac-originator-tenant-id": buyer.made.tenant_id,
    "x-aac-root-token-id": id,
    "x-aac-presenter-token-id": id,
    "x-aac-hop-index": "2",
    "x-aac-chain": "direct",
    "x-aac-predicates": expect.stringContaining("r\\u00e9server"),
    "x-aac-relay-predicates": "{}",
    "x-aac-invoke-timestamp": expect.stringMatching(/^\d+$/),
    "x-aac-invoke-signature": expect.stringMatching(/^AAC1-HMAC-SHA256 [0-9a-f]{64}$/),
  });
  expect(agent.calls[0]?.context.predicates).toEqual({ ...predicates, valid_until: expect.any(String) });
  expect(["authorization", "dpop", "aac-seals", "cookie"].filter((name) => name in headers)).toEqual([]);
});

test("the card is public, and says how to call and what the operator wrote", async () => {
  const card = (await answered(seller.fetch("/.well-known/agent-card.json"))).json;
  expect(card).toMatchObject({
    name: "Seller",
    version: "2.3",
    documentationUrl: "https://seller.example/docs",
    skills: [{ id: "quote" }],
    supportedInterfaces: [{ url: `${seller.made.url}/a2a/v1`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
    capabilities: { streaming: false, pushNotifications: false, extendedAgentCard: false },
    defaultInputModes: ["text/plain", "application/json"],
    defaultOutputModes: ["text/plain", "application/json"],
  });
  const [required, ...others] = card.securityRequirements;
  const headers = Object.keys(required.schemes).map((name) => card.securitySchemes[name].apiKeySecurityScheme.name);
  expect([headers.sort(), others]).toEqual([["Authorization", "DPoP"], []]);
});

test.each([
  ["GET", "/a2a/v1"],
  ["POST", "/a2a/v2"],
  ["POST", "/v1/agent/a2a/dispatch"],
  ["GET", "/metrics"],
])("%s %s is no route of the external listener", async (method, path) => {
  expect(verdict(await answered(seller.fetch(path, { method })))).toBe("404 ERR_ROUTE_NOT_FOUND");
});

describe("a request", () => {
  test.each<[string, Json]>([
    ["of the largest size", ofSize(LIMITS.max_request_body_bytes)],
    ["of the greatest depth", withData(nested(LIMITS.max_json_nesting_depth - DEPTH_AROUND))],
    ["with the most values", withData(Array(LIMITS.max_json_nodes - NODES_AROUND - 1).fill(0))],
    ["with a JSON part", sendMessage("", { parts: [{ data: {}, mediaType: "application/json" }] })],
    ["that accepts plain text", sendMessage("", {}, { configuration: { acceptedOutputModes: ["text/plain"] } })],
  ])("%s is delivered", async (_, body) => {
    expect(verdict(await buyer.call(seller, body))).toBe("200");
    expect(agent.calls).toHaveLength(1);
  });

  // biome-ignore format: one case a line
  const refusals: [string, string, Json, Record<string, string>?][] = [
    ["one byte too large", "413 ERR_REQUEST_TOO_LARGE", ofSize(LIMITS.max_request_body_bytes + 1)],
    ["one level too deep", "200 -32600", withData(nested(LIMITS.max_json_nesting_depth - DEPTH_AROUND + 1))],
    ["with one value too many", "200 -32600", withData(Array(LIMITS.max_json_nodes - NODES_AROUND).fill(0))],
    ["sent as plain text", "415 ERR_INVALID_REQUEST", sendMessage(), { "content-type": "text/plain" }],
    ["sent compressed", "415 ERR_INVALID_REQUEST", Bun.gzipSync(JSON.stringify(sendMessage())), { "content-encoding": "gzip" }],
    ["that is empty", "200 -32700", ""],
    ["that is not JSON", "200 -32700", '{"jsonrpc":'],
    ["that is not UTF-8", "200 -32700", Buffer.from(JSON.stringify(sendMessage("é")), "latin1")],
    ["with a repeated member", "200 -32600", JSON.stringify(sendMessage()).replace('"role"', '"role":"ROLE_AGENT","role"')],
    ["in a batch", "200 -32600", [sendMessage()]],
    ["without an id", "200 -32600", { ...sendMessage(), id: undefined }],
    ["of JSON-RPC 1.0", "200 -32600", { ...sendMessage(), jsonrpc: "1.0" }],
    ["for an unknown method", "200 -32601", rpc("Dance", {})],
    ["of A2A 0.3", "200 -32601", rpc("message/send", {})],
    ["without parts", "200 -32602", sendMessage("", { parts: [] })],
    ["in the agent's role", "200 -32602", sendMessage("", { role: "ROLE_AGENT" })],
    ["that holds a credential", "200 -32602", sendMessage("AAC-Macaroon abc")],
    ["for a stream", "200 -32004", { ...sendMessage(), method: "SendStreamingMessage" }],
    ["for a task", "200 -32004", rpc("GetTask", { id: "t" })],
    ["for the extended card", "200 -32004", rpc("GetExtendedAgentCard", {})],
    ["with a raw part", "200 -32004", sendMessage("", { parts: [{ raw: "aGk=" }] })],
    ["with a url part", "200 -32004", sendMessage("", { parts: [{ url: "https://files.example/a" }] })],
    ["with data that is not JSON", "200 -32004", sendMessage("", { parts: [{ data: {}, mediaType: "text/csv" }] })],
    ["that accepts images", "200 -32004", sendMessage("", {}, { configuration: { acceptedOutputModes: ["image/png"] } })],
    ["with an extension", "200 -32004", sendMessage(), { "a2a-extensions": "https://ext.example/v1" }],
    ["for push notifications", "200 -32003", rpc("CreateTaskPushNotificationConfig", {})],
    ["of another version", "200 -32009", sendMessage(), { "a2a-version": "0.3" }],
    ["with an empty version", "200 -32009", sendMessage(), { "a2a-version": "" }],
    ["with two versions", "200 -32009", sendMessage(), { "a2a-version": "1.0, 1.0" }],
  ];
  for (const [name, expected, body, headers] of refusals) {
    test(`${name} is ${expected}`, async () => {
      expect(verdict(await buyer.call(seller, body, headers))).toBe(expected);
      expect(agent.calls).toEqual([]);
    });
  }

  test("that is refused keeps its id", async () => {
    expect((await buyer.call(seller, rpc("Dance", {}, "mine"))).json.id).toBe("mine");
  });

  test.each(["[", " "])("that never ends, of %p, is stopped at the size limit", async (filler) => {
    const body = new ReadableStream({ start: (stream) => stream.enqueue(Buffer.alloc(200_000, filler)) });
    expect(verdict(await answered(seller.a2a("", buyer.credentials(seller), { body })))).toBe(
      "413 ERR_REQUEST_TOO_LARGE",
    );
    expect(agent.calls).toEqual([]);
  });
});

describe("the agent's reply", () => {
  const task =
    (state: string, more: Json = {}): Behaviour =>
    (call) =>
      resultFor(call.json, { task: { id: crypto.randomUUID(), contextId: "c", status: { state }, ...more } });
  const message =
    (more: Json): Behaviour =>
    (call) =>
      resultFor(call.json, { message: agentMessage("private", more) });
  const fine = JSON.stringify(resultFor({ id: 1 }, { message: agentMessage("private") }));

  test.each<[string, Behaviour]>([
    ["a finished task", task("TASK_STATE_COMPLETED", { artifacts: [{ artifactId: "a", parts: [{ data: 1 }] }] })],
    ["a rejected task", task("TASK_STATE_REJECTED")],
    ["an error", () => ({ jsonrpc: "2.0", id: 1, error: { code: -32000, message: "Sold out" } })],
  ])("may be %s", async (_, behaviour) => {
    let given: unknown;
    agent.behaviour = (call) => (given = behaviour(call));
    expect(await buyer.call(seller)).toMatchObject({ status: 200, json: await eventually(() => given) });
  });

  // biome-ignore format: one case a line
  test.each<[string, Behaviour]>([
    ["HTTP 500", () => json(fine, {}, 500)],
    ["a redirect", () => json(fine, { location: `${seller.made.handler_url}` }, 307)],
    ["plain text", () => json(fine, { "content-type": "text/plain" })],
    ["compressed", () => json(Bun.gzipSync(fine), { "content-encoding": "gzip" })],
    ["too large", () => json(fine.padEnd(LIMITS.max_request_body_bytes + 1))],
    ["too deep", message({ parts: [{ data: nested(8) }] })],
    ["not JSON", () => json("private")],
    ["for another id", () => json(fine.replace('"id":1', '"id":"1"'))],
    ["both a result and an error", () => ({ ...JSON.parse(fine), error: { code: 1, message: "private" } })],
    ["an error without a message", () => ({ jsonrpc: "2.0", id: 1, error: { code: 1, message: "" } })],
    ["in the user's role", message({ role: "ROLE_USER" })],
    ["without parts", message({ parts: [] })],
    ["a file", message({ parts: [{ raw: "aGk=" }] })],
    ["a credential", message({ metadata: { note: `Bearer ${"a".repeat(32)}` } })],
    ["the context headers", (call) => message({ metadata: { "X-AAC-Task-Ref": "t" } })(call)],
    ["an open task", task("TASK_STATE_WORKING")],
  ])("is withheld if it is %s", async (_, behaviour) => {
    agent.behaviour = behaviour;
    const answer = await buyer.call(seller);
    expect(verdict(answer)).toBe("502 ERR_INVALID_AGENT_RESPONSE");
    expect(agent.calls).toHaveLength(1);
    await eventually(() => seller.log.includes(answer.json.error.request_id));
    expect(answer.text + seller.log).not.toContain("private");
  });
});

test("calls beyond the limit are refused at once, and a stranger takes no slot", async () => {
  const release = holdAnswers(agent);
  const admitted = [buyer.call(seller), buyer.call(seller)];
  await eventually(() => agent.calls.length === 2);
  expect(verdict(await buyer.call(seller))).toBe("503 ERR_A2A_OVERLOADED");
  expect(verdict(await answered(seller.a2a(sendMessage(), {})))).toBe("401 ERR_MISSING_AAC_MACAROON");
  release();
  expect((await Promise.all(admitted)).map(verdict)).toEqual(["200", "200"]);
  expect(verdict(await buyer.call(seller))).toBe("200");
  expect(agent.calls).toHaveLength(3);
});

test("an agent that is down, an agent that is slow and a body that stalls each get their own answer", async () => {
  const site = (await VendorSite.create("slow")).receiveOnly();
  await site.edit(({ a2a }) => Object.assign(a2a, { deadline_seconds: 2 })).start();
  expect(verdict(await site.call(site))).toBe("502 ERR_AGENT_UNREACHABLE");
  const slow = site.agent(() => new Promise(() => {}));
  const body = new ReadableStream({ start: (stream) => stream.enqueue(Buffer.from("{")) });
  const answers = await Promise.all([site.call(site), answered(site.a2a("", site.credentials(site), { body }))]);
  expect(answers.map(verdict)).toEqual(["504 ERR_AGENT_TIMEOUT", "408 ERR_INVALID_REQUEST"]);
  expect(slow.calls).toHaveLength(1);
  await eventually(() => slow.calls[0]?.signal.aborted);
});
