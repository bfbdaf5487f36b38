import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { compactVerify } from "jose";
import { cleanUp, eventually } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { forward, nativeCredentials, obey, REFUSE, receive, SETTLE } from "../../support/native.ts";
import { type MockAgent, post } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const onward = new MockPeer();
let sender: VendorSite;
let site: VendorSite;
let stranger: VendorSite;
let agent: MockAgent;

beforeAll(async () => {
  [sender, site, stranger] = await Promise.all([
    VendorSite.create("planner"),
    VendorSite.create("booking", "ES256"),
    VendorSite.create("stranger"),
  ]);
  agent = site.agent();
  await site.trust(sender).destination("onward", stranger, { url: onward.url }).start();
});
beforeEach(() => Object.assign(agent, { calls: [], behaviour: obey }));
afterAll(cleanUp);

const credentials = (): Record<string, string> =>
  nativeCredentials(sender, site, { task_ref: "po-1", amount_max: "80" });

test("a settlement is answered with a receipt that another JOSE library verifies", async () => {
  const traceparent = `00-${"a".repeat(32)}-${"b".repeat(16)}-01`;
  const more = { "x-aac-task-ref": "po-1", "x-aac-caller": "forged", cookie: "a=b", traceparent };
  const { status, json } = await receive(site, { decide: SETTLE }, { ...credentials(), ...more });
  const [received, responded] = site.audit().slice(-2);
  const provenance = {
    hop_index: 2,
    inbound_token_id: received.token_id,
    originator_tenant_id: sender.tenant.id,
    presenter_spiffe_id: sender.id,
    root_token_id: received.root_token_id,
  };
  expect(status).toBe(200);
  expect(json).toEqual({
    action: "settle",
    chain_provenance: provenance,
    chain_verification: "PASSED",
    reason: null,
    root_token_id: received.root_token_id,
    settlement_id: "s-1",
    status: "settled",
    task_ref: "po-1",
    terminal_attestation: responded.terminal_attestation,
  });
  expect([received.event_type, responded.event_type]).toEqual(["receive", "respond"]);

  const { publicKey } = new X509Certificate(readFileSync(site.path("pki/terminal.crt")));
  const { payload, protectedHeader } = await compactVerify(json.terminal_attestation, publicKey);
  expect(protectedHeader).toMatchObject({ alg: "ES256", typ: "aac-terminal-attestation+jwt" });
  expect(JSON.parse(Buffer.from(payload).toString())).toEqual({
    action_summary: "booked",
    iat: expect.any(Number),
    iss: site.tenant.id,
    root_token_id: received.root_token_id,
    settlement_id: "s-1",
    task_ref: "po-1",
    terminal_agent_svid: site.id,
  });

  const [call] = agent.calls;
  expect(call?.json).toEqual({ task_ref: "po-1", current_arrival: { ...provenance, payload: { decide: SETTLE } } });
  expect(["x-aac-caller", "cookie", "dpop", "traceparent"].map((name) => call?.headers.get(name))).toEqual([
    sender.id,
    null,
    null,
    traceparent,
  ]);
  expect(JSON.parse(call?.headers.get("x-aac-predicates") ?? "")).toMatchObject({ amount_max: "80" });
});

test("a refusal gives the agent's reason, and no receipt", async () => {
  const { status, json } = await receive(site, { decide: REFUSE }, credentials());
  expect([status, json]).toMatchObject([200, { status: "refused", reason: "sold out", terminal_attestation: null }]);
  expect(site.audit().at(-1)).toMatchObject({ event_type: "receive", agent_decision_action: "refuse" });
});

test("a settlement is recorded although its sender has hung up", async () => {
  const hangUp = new AbortController();
  const init = { ...post({}, credentials()), signal: hangUp.signal };
  const sent = site.fetch("/v1/agent/receive", init).catch(() => undefined);
  agent.behaviour = async () => {
    hangUp.abort();
    await sent;
    await site.fetch("/healthz");
    return SETTLE;
  };
  const root = await eventually(() => agent.calls[0]?.context.chain?.rootTokenId);
  const respond = await eventually(() => site.audit().findLast((event) => event.root_token_id === root));
  expect([await sent, respond.event_type]).toEqual([undefined, "respond"]);
});

test("a proof is good for one delivery", async () => {
  const headers = credentials();
  const answers = [await receive(site, { decide: REFUSE }, headers), await receive(site, { decide: REFUSE }, headers)];
  expect([answers.map(({ code }) => code), agent.calls.length]).toEqual([[undefined, "ERR_DPOP_REPLAY"], 1]);
});

test.each<[string, () => Record<string, string>, unknown, number, string]>([
  ["no credentials", () => ({}), {}, 401, "ERR_MISSING_AAC_MACAROON"],
  ["an API key", () => ({ authorization: "Bearer key" }), {}, 401, "ERR_MISSING_AAC_MACAROON"],
  ["no proof", () => ({ ...credentials(), dpop: "" }), {}, 401, "ERR_MISSING_DPOP_PROOF"],
  ["a stranger", () => nativeCredentials(stranger, site), {}, 403, "ERR_UNKNOWN_TENANT_KEY"],
  ["a proof for the A2A route", () => sender.credentials(site), {}, 403, "ERR_DPOP_HTU"],
  [
    "another task than the chain's",
    () => ({ ...credentials(), "x-aac-task-ref": "po-2" }),
    {},
    400,
    "ERR_INVALID_REQUEST",
  ],
  [
    "another media type",
    () => ({ ...credentials(), "content-type": "text/plain" }),
    {},
    415,
    "ERR_UNSUPPORTED_MEDIA_TYPE",
  ],
  ["a body over the limit", credentials, { text: "x".repeat(1_000_000) }, 413, "ERR_REQUEST_TOO_LARGE"],
  ["a payload that is no object", credentials, [], 422, "ERR_INVALID_REQUEST"],
  [
    "text that would break out of the payload",
    credentials,
    '{}},"task_ref":"po-2","x":{"y":{}',
    422,
    "ERR_INVALID_REQUEST",
  ],
])("refuses %s", async (_, headers, body, status, code) => {
  const refused = await receive(site, body, headers());
  expect([refused.status, refused.code, agent.calls]).toEqual([status, code, []]);
  expect(site.audit().at(-1)).toMatchObject({ event_type: "receive", result: "failure", failure_code: code });
});

const limited = (additional_predicates: Json): Json => forward("onward", SETTLE, { additional_predicates });

test.each<[string, Json]>([
  ["no action", {}],
  ["a settlement with no id", { action: "settle", settlement_id: "" }],
  ["a forward with no payload", { action: "forward", destination: "onward" }],
  ["valid_until", limited({ valid_until: 1 })],
  ["an unregistered predicate", limited({ colour: "red" })],
  ["another task_ref", limited({ task_ref: "po-2" })],
  ["limits under a misspelt name", forward("onward", SETTLE, { additional_predicate: { amount_max: 1 } })],
  [
    "one bad branch among good ones",
    forward("onward", SETTLE, { additional_forwards: [limited({ task_ref: "po-2" })] }),
  ],
  ["a composite", { action: "forward_composite" }],
  ["a hold", { action: "await" }],
])("a decision with %s is invalid, and nothing is sent", async (_, decide) => {
  const refused = await receive(site, { decide }, credentials());
  expect([refused.status, refused.code, onward.requests]).toEqual([502, "ERR_INVALID_AGENT_DECISION", []]);
  if (/composite|await/.test(decide.action)) expect(refused.json.error.detail).toContain("not supported");
});

test("members that the sidecar does not know are ignored, and so are null ones", async () => {
  const decide = { ...REFUSE, destination: null, additional_predicates: null, note: "x" };
  expect((await receive(site, { decide }, credentials())).json.status).toBe("refused");
});

test("an agent that is slow, down or unable to settle is told apart", async () => {
  const other = (await VendorSite.create("other")).trust(sender).edit((config) => {
    config.timeouts.agent_invoke_timeout_seconds = 0.2;
    Object.assign(config.agent, { attestation_key_file: undefined, attestation_cert_file: undefined });
  });
  const outcome = async (): Promise<unknown> => {
    const { status, code } = await receive(other, { decide: SETTLE }, nativeCredentials(sender, other));
    return [status, code];
  };
  const slow = other.agent(() => new Promise(() => {}));
  await other.start();
  expect(await outcome()).toEqual([504, "ERR_AGENT_TIMEOUT"]);

  await other.stop();
  await other.edit((config) => delete config.timeouts).start();
  slow.behaviour = obey;
  expect(await outcome()).toEqual([503, "ERR_CONFIG_ERROR"]);
  expect((await other.cli("check")).stderr).toContain("the agent cannot settle");

  void slow.stop();
  expect(await outcome()).toEqual([502, "ERR_AGENT_UNREACHABLE"]);
});
