// An envelope is either refused before its claim and leaves nothing behind, or has one outcome for every retry.
import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { DISPATCH_PATH } from "../../../src/api/local/dispatch.ts";
import { signPairing } from "../../../src/client/pairing.ts";
import { cleanUp, eventually, freePort } from "../../support/binary.ts";
import {
  type Answered,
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
import { MockPeer } from "../../support/mock-peer.ts";
import { answerOk, connect, holdAnswers, type MockAgent, post } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const MAX_BYTES = 262_144;
const SCHEMA = { "x-aac-envelope-schema": "aac.a2a.egress.v1" };

let buyer: VendorSite;
let seller: VendorSite;
let agent: MockAgent;
let mock: MockPeer;
let fragile: MockPeer;

beforeAll(async () => {
  const made = await Promise.all([VendorSite.create("buyer", "ES256"), VendorSite.create("seller")]);
  [buyer, seller, mock, fragile] = [...made, new MockPeer(), new MockPeer()];
  const unknown = await VendorSite.create("unknown");
  await connect(buyer, seller);
  buyer
    .edit(({ classes_of_action: classes }) => {
      classes.default.predicates = { action: "quote", amount_max: 500 };
    })
    .destination("narrow", seller, { predicates: { action: "book", amount_max: 100 }, valid_for: "+1m" })
    .destination("wide", seller, { predicates: { amount_max: 900 } })
    .destination("misnamed", seller, { audience_pattern: `${seller.id}-2` })
    .destination("down", seller, { url: `https://127.0.0.1:${freePort()}/a2a/v1`, timeout_ms: 400 })
    .destination("unknown", unknown)
    .destination("mock", seller, { url: `${mock.url}/a2a/v1` })
    .destination("impatient", seller, { url: `${mock.url}/a2a/v1`, timeout_ms: 500 })
    .destination("fragile", seller, { url: `${fragile.url}/a2a/v1` });
  agent = seller.agent();
  await Promise.all([buyer.start(), seller.start(), unknown.start()]);
});
beforeEach(() => {
  Object.assign(agent, { calls: [], behaviour: answerOk });
  mock.requests = [];
});
afterAll(cleanUp);

/** Dispatches twice, and expects the same status and bytes. */
async function retained(body: Json): Promise<Answered> {
  const [first, again] = [await buyer.dispatch(body), await buyer.dispatch(body)];
  expect([again.status, again.text]).toEqual([first.status, first.text]);
  return first;
}

test("the request and the reply pass as the same bytes, and an identical retry sends nothing", async () => {
  const request = `{ "jsonrpc":"2.0",\n "id":"é", "method":"SendMessage", "params":{"message":{"messageId":"m","role":"ROLE_USER","parts":[{"data":[1.10, 1e2, 12345678901234567890]}]}} }`;
  const reply = ` {"id": "\\u00e9", "jsonrpc": "2.0", "result": {"message": ${JSON.stringify(agentMessage("ok"))}}}\n`;
  agent.behaviour = () => new Response(reply, { headers: { "content-type": "application/json" } });
  const sent = envelope("seller", { a2a_request: "HERE", additional_predicates: undefined });
  const { text } = await retained(JSON.stringify(sent).replace('"HERE"', ` ${request} `));
  expect(text).toBe(`{"a2a_response":${reply},"dispatch_id":"${sent.dispatch_id}","status":"dispatched"}`);
  expect(agent.calls.map((call) => [call.text, call.context.chain?.taskRef])).toEqual([[request, sent.task_ref]]);
});

test("the class, the destination and the agent each narrow the authority", async () => {
  const additional_predicates = { amount_max: 80, currency: "EUR" };
  await buyer.dispatch(envelope("narrow", { task_ref: "trip", additional_predicates }));
  const { valid_until, ...limits } = agent.calls[0]?.context.predicates ?? {};
  expect(limits).toEqual({ action: "book", amount_max: "80", currency: "EUR", task_ref: "trip" });
  expect(Number(valid_until)).toBeLessThanOrEqual(Date.now() / 1000 + 60);
});

test("a JSON-RPC error from the peer's agent is a delivery", async () => {
  const reply = { jsonrpc: "2.0", id: 1, error: { code: -32000, message: "Sold out" } };
  agent.behaviour = () => reply;
  expect((await retained(envelope("seller"))).json).toMatchObject({ a2a_response: reply, status: "dispatched" });
});

test("a reply of the largest size is retained, though the cache is as small as is allowed", async () => {
  mock.behaviour = () => {
    const reply = JSON.stringify(resultFor({ id: 1 }, { message: agentMessage("ok") })).padEnd(MAX_BYTES);
    return new Response(reply, { headers: { "content-type": "application/json" } });
  };
  expect((await retained(envelope("mock"))).text).toHaveLength(MAX_BYTES + 92);
  expect(mock.requests.map(({ url }) => url)).toEqual([`${mock.url}/a2a/v1`]);
});

test("while the first attempt runs, a retry is in progress and other bytes conflict", async () => {
  const [sent, release] = [envelope("seller"), holdAnswers(agent)];
  const settled: string[] = [];
  const attempts = Array.from({ length: 8 }, async () => settled.push(verdict(await buyer.dispatch(sent))));
  await eventually(() => settled.length === 7);
  const other = { ...sent, task_ref: "other" };
  expect(verdict(await buyer.dispatch(other))).toBe("409 ERR_EGRESS_IDEMPOTENCY_CONFLICT");
  release();
  await Promise.all(attempts);
  expect(settled).toEqual([...Array(7).fill("409 ERR_EGRESS_DISPATCH_IN_PROGRESS"), "200"]);
  expect(verdict(await buyer.dispatch(other))).toBe("409 ERR_EGRESS_IDEMPOTENCY_CONFLICT");
  expect(verdict(await buyer.dispatch(sent))).toBe("200");
  expect(agent.calls).toHaveLength(1);
});

describe("before the claim, and leaving the id free,", () => {
  function signed(
    value: Json,
    covered: Record<string, string>,
    { after = {}, nowMs = Date.now(), secret = buyer.secret } = {},
  ) {
    const body = asBytes(value);
    const headers = signPairing(secret, { path: DISPATCH_PATH, headers: covered, body }, nowMs);
    return answered(fetch(buyer.made.loopback_url + DISPATCH_PATH, post(body, { ...headers, ...after })));
  }
  const changed = (more: Json) => (sent: Json) => buyer.dispatch({ ...sent, ...more });
  const asHuman = (more: Json) => (sent: Json) =>
    changed({ authority: { ...sent.authority, human_originator: { ...sent.authority.human_originator, ...more } } })(
      sent,
    );
  const deep = JSON.parse(`${"[".repeat(28)}${"]".repeat(28)}`);
  const [UNPAIRED, INVALID] = ["401 ERR_INVALID_REQUEST", "400 ERR_INVALID_REQUEST"];

  // biome-ignore format: one case a line
  test.each<[string, string, (sent: Json) => Promise<Answered>]>([
    ["no signature", UNPAIRED, (sent) => answered(fetch(buyer.made.loopback_url + DISPATCH_PATH, post(sent, SCHEMA)))],
    ["another secret", UNPAIRED, (sent) => signed(sent, SCHEMA, { secret: seller.secret })],
    ["an old signature", UNPAIRED, (sent) => signed(sent, SCHEMA, { nowMs: Date.now() - 32_000 })],
    ["no schema header", UNPAIRED, (sent) => signed(sent, {})],
    ["an unsigned schema header", UNPAIRED, (sent) => signed(sent, {}, { after: SCHEMA })],
    ["another schema header", UNPAIRED, (sent) => signed(sent, { "x-aac-envelope-schema": "aac.a2a.egress.v2" })],
    ["a body over the limit", "413 ERR_REQUEST_TOO_LARGE", (sent) => buyer.dispatch(JSON.stringify(sent).padEnd(MAX_BYTES + 1))],
    ["plain text", "415 ERR_INVALID_REQUEST", (sent) => signed(sent, SCHEMA, { after: { "content-type": "text/plain" } })],
    ["compression", "415 ERR_INVALID_REQUEST", (sent) => signed(sent, SCHEMA, { after: { "content-encoding": "gzip" } })],
    ["broken JSON", INVALID, (sent) => buyer.dispatch(JSON.stringify(sent).slice(0, -1))],
    ["a repeated member", INVALID, (sent) => buyer.dispatch(JSON.stringify(sent).replace("{", '{"task_ref":"a",'))],
    ["an unknown member", INVALID, changed({ priority: 1 })],
    ["a missing member", INVALID, changed({ task_ref: undefined })],
    ["another schema_version", INVALID, changed({ schema_version: "aac.a2a.egress.v2" })],
    ["an upper-case id", INVALID, changed({ dispatch_id: "6F1C0A8E-3B2D-4C7E-9A1F-2D3E4F5A6B7C" })],
    ["an id of UUID version 1", INVALID, changed({ dispatch_id: "6f1c0a8e-3b2d-1c7e-9a1f-2d3e4f5a6b7c" })],
    ["a URL as the destination", INVALID, changed({ destination_profile: "https://seller.example/a2a/v1" })],
    ["a long task_ref", INVALID, changed({ task_ref: "t".repeat(257) })],
    ["a padded task_ref", INVALID, changed({ task_ref: " t" })],
    ["a task_ref that would read as two predicates", INVALID, changed({ task_ref: "t,amount_max:9" })],
    ["an unknown mode", INVALID, changed({ authority: { mode: "borrow" } })],
    ["members of both modes", INVALID, (sent) => changed({ authority: { ...sent.authority, presenter_token_id: "0".repeat(64) } })(sent)],
    ["a person without a subject", INVALID, asHuman({ sub: undefined })],
    ["an unregistered predicate", INVALID, changed({ additional_predicates: { colour: "red" } })],
    ["a fractional amount", INVALID, changed({ additional_predicates: { amount_max: 1.5 } })],
    ["a second task_ref", INVALID, changed({ additional_predicates: { task_ref: "other" } })],
    ["a method outside the profile", INVALID, changed({ a2a_request: rpc("GetTask", { id: "t" }) })],
    ["a file part", INVALID, changed({ a2a_request: sendMessage("", { parts: [{ raw: "aGk=" }] }) })],
    ["a request too deep", INVALID, changed({ a2a_request: sendMessage("", { parts: [{ data: deep }] }) })],
    ["a request with too many values", INVALID, changed({ a2a_request: sendMessage("", { parts: [{ data: Array(9990).fill(0) }] }) })],
  ])("%s is %s", async (_, expected, attempt) => {
    const sent = envelope("seller");
    expect(verdict(await attempt(sent))).toBe(expected);
    expect(agent.calls).toEqual([]);
    expect(verdict(await buyer.dispatch(sent))).toBe("200");
  });
});

describe("retained, with nothing delivered,", () => {
  const { authority } = envelope("");

  // biome-ignore format: one case a line
  test.each<[string, string, Json, string | null]>([
    ["an unknown destination", "404 ERR_DESTINATION_NOT_FOUND", envelope("constructor"), null],
    ["an unknown class", "404 ERR_CLASS_OF_ACTION_NOT_FOUND", envelope("seller", { authority: { ...authority, class_of_action: "toString" } }), null],
    ["a wider amount", "400 ERR_INVALID_REQUEST", envelope("narrow", { additional_predicates: { amount_max: 101 } }), "amount_max"],
    ["another action", "400 ERR_INVALID_REQUEST", envelope("seller", { additional_predicates: { action: "pay" } }), "action"],
    ["a later expiry", "400 ERR_INVALID_REQUEST", envelope("seller", { additional_predicates: { valid_until: 99_999_999_999 } }), "valid_until"],
    ["a destination wider than its class", "503 ERR_CONFIG_ERROR", envelope("wide"), "amount_max"],
    ["a peer that is down", "502 ERR_A2A_DISPATCH_FAILED", envelope("down"), "ECONNREFUSED"],
    ["a peer whose TLS is not trusted", "502 ERR_A2A_DISPATCH_FAILED", envelope("unknown"), "UNABLE_TO"],
    ["a wrong audience", "502 ERR_A2A_REMOTE_REJECTED", envelope("misnamed"), "HTTP 403 ERR_RECIPIENT_NOT_AUTHORIZED"],
  ])("%s is %s", async (_, expected, sent, detail) => {
    const answer = await retained(sent);
    expect(verdict(answer)).toBe(expected);
    if (detail) expect(answer.json.error.detail).toContain(detail);
    expect(agent.calls).toEqual([]);
  });
});

describe("retained, and sent once,", () => {
  // biome-ignore format: one case a line
  test.each<[string, string, () => Json]>([
    ["a refusal", "502 ERR_A2A_REMOTE_REJECTED", () => new Response("the peer's words", { status: 503 })],
    ["a redirect", "502 ERR_A2A_REMOTE_REJECTED", () => Response.redirect(`${mock.url}/elsewhere`, 307)],
    ["a proxy's 502", "502 ERR_A2A_DISPATCH_UNCERTAIN", () => new Response("the peer's words", { status: 502 })],
    ["a proxy's 504", "502 ERR_A2A_DISPATCH_UNCERTAIN", () => new Response("the peer's words", { status: 504 })],
    ["a reply to another id", "502 ERR_INVALID_AGENT_RESPONSE", () => resultFor({ id: 2 }, { message: agentMessage("the peer's words") })],
    ["a reply over the limit", "502 ERR_INVALID_AGENT_RESPONSE", () => resultFor({ id: 1 }, { message: agentMessage("x".repeat(MAX_BYTES)) })],
    ["a web page", "502 ERR_INVALID_AGENT_RESPONSE", () => new Response("the peer's words")],
  ])("%s is %s", async (_, expected, behaviour) => {
    mock.behaviour = behaviour;
    const answer = await retained(envelope("mock"));
    expect(verdict(answer)).toBe(expected);
    expect(answer.text).not.toContain("the peer's words");
    expect(mock.requests).toHaveLength(1);
  });

  test("silence is 504 ERR_A2A_DISPATCH_TIMEOUT", async () => {
    mock.behaviour = () => new Promise(() => {});
    const answer = await retained(envelope("impatient"));
    expect([verdict(answer), answer.json.error.detail]).toEqual([
      "504 ERR_A2A_DISPATCH_TIMEOUT",
      expect.stringContaining("timeout_ms"),
    ]);
    expect(await eventually(() => mock.requests.length)).toBe(1);
  });

  test("a broken connection is 502 ERR_A2A_DISPATCH_UNCERTAIN", async () => {
    fragile.behaviour = () => new Promise(() => fragile.stop());
    expect(verdict(await retained(envelope("fragile")))).toBe("502 ERR_A2A_DISPATCH_UNCERTAIN");
    expect(fragile.requests).toHaveLength(1);
  });
});

test("a sidecar without the sending blocks receives, is ready, and has no dispatch route", async () => {
  const site = await (await VendorSite.create("listener")).receiveOnly().start();
  site.agent();
  expect(verdict(await site.dispatch(envelope("seller")))).toBe("404 ERR_ROUTE_NOT_FOUND");
  expect(verdict(await site.call(site))).toBe("200");
  expect((await fetch(`${site.made.loopback_url}/healthz`)).status).toBe(200);
  expect(await answered(fetch(`${site.made.loopback_url}/readyz`))).toMatchObject({
    status: 200,
    json: { replay_backend: "memory", replay_profile: "basic" },
  });
  expect((await answered(site.fetch("/.well-known/agent-card.json"))).json).toMatchObject({
    name: "AAC-enabled agent",
    version: "unspecified",
    skills: [{ id: "unary-message" }],
  });
  expect(await site.cli("send", "seller", "hello")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("only receives"),
  });
});
