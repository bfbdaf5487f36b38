import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { answered, type Json } from "../../support/messages.ts";
import { eventsOfChain, forward, mintRequest, obey, REFUSE, SETTLE, startChain } from "../../support/native.ts";
import { type MockAgent, post } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const MINT = "/v1/agent/mint-root";
let site: VendorSite;
let agent: MockAgent;

beforeAll(async () => {
  site = await VendorSite.create("planner");
  site.edit((config) => {
    config.classes_of_action.booking = { predicates: { action: "book", amount_max: 8000 }, valid_for: "+30m" };
    config.classes_of_action.pinned = { predicates: { task_ref: "po-1" }, valid_for: "+5m" };
  });
  agent = site.agent();
  await site.start();
});
beforeEach(() => Object.assign(agent, { calls: [], behaviour: obey }));
afterAll(cleanUp);

const obliged = (predicate: string, value: unknown, more: Json = {}): Json =>
  mintRequest({ obligations: [{ predicate, value }], payload: {}, ...more });

test.each([MINT, "/v1/agent/delegations"])("%s without a payload mints, and does not call the agent", async (path) => {
  const obligations = [
    { predicate: "amount_min", value: 10 },
    { predicate: "action", value: "book" },
    { predicate: "originator_reference", value: "PO #4143" },
  ];
  const minted = await site.paired(path, mintRequest({ class_of_action: "booking", task_ref: "po-7", obligations }));
  const expiry = minted.json.expires_at_unix_seconds;
  expect([minted.status, agent.calls]).toEqual([200, []]);
  expect(minted.json).toEqual({
    agent_response: null,
    applied_predicates: {
      action: "book",
      amount_max: 8000,
      amount_min: "10",
      originator_reference: "PO #4143",
      valid_until: expiry,
    },
    audience: site.id,
    delivery_status: "not_attempted",
    expires_at_unix_seconds: expect.any(Number),
    root_token_id: expect.stringMatching(/^[0-9a-f]{64}$/),
    task_ref: "po-7",
  });
  expect(eventsOfChain(site, minted)).toMatchObject([{ event_type: "mint", result: "success", hop_index: 1 }]);
});

test("a payload reaches /invoke as the same bytes, with the new chain's context", async () => {
  const payload = `{ "id": 9223372036854775807, "decide": ${JSON.stringify(REFUSE)} }`;
  const started = await site.paired(MINT, `${JSON.stringify(mintRequest()).slice(0, -1)},"payload":${payload}}`);
  expect([started.status, started.json]).toMatchObject([200, { delivery_status: "delivered", agent_response: REFUSE }]);
  const [call] = agent.calls;
  expect(call?.path).toBe("/invoke");
  expect(call?.text).toContain(payload);
  expect(call?.json.task_ref).toBe(started.json.task_ref);
  expect(Object.fromEntries(call?.headers ?? [])).toMatchObject({
    "x-aac-root-token-id": started.json.root_token_id,
    "x-aac-presenter-token-id": eventsOfChain(site, started)[0].token_id,
    "x-aac-hop-index": "1",
  });
});

test("settling at the start gives a receipt", async () => {
  const started = await startChain(site, SETTLE);
  expect(eventsOfChain(site, started)).toMatchObject([
    { event_type: "mint" },
    { event_type: "respond", terminal_attestation: started.json.terminal_attestation },
  ]);
});

test("a signed task_ref is inherited, and a repeated request mints again", async () => {
  const request = mintRequest({ class_of_action: "pinned", task_ref: null });
  const [first, second] = [await site.paired(MINT, request), await site.paired(MINT, request)];
  expect([first.json.task_ref, second.json.task_ref]).toEqual(["po-1", "po-1"]);
  expect(first.json.root_token_id).not.toBe(second.json.root_token_id);
});

test("the largest amount keeps every digit", async () => {
  const body = JSON.stringify(obliged("amount_max", "N", { payload: null })).replace('"N"', "9223372036854775807");
  expect((await site.paired(MINT, body)).json.applied_predicates.amount_max).toBe("9223372036854775807");
});

const nested = (depth: number): string => `${'{"a":'.repeat(depth - 1)}{}${"}".repeat(depth - 1)}`;
const human = (iss: string): Json => ({ human_originator: { ...mintRequest().human_originator, iss }, payload: {} });

test.each<[string, unknown, number, string]>([
  ["a body over the limit", mintRequest({ payload: { text: "x".repeat(1_000_000) } }), 413, "ERR_REQUEST_TOO_LARGE"],
  ["bytes that are not UTF-8", Buffer.from('{"a":"\xff"}', "latin1"), 400, "ERR_INVALID_REQUEST_ENCODING"],
  ["text that is not JSON", "{", 422, "ERR_INVALID_REQUEST"],
  ["a repeated member", '{"payload":{},"payload":{}}', 422, "ERR_INVALID_REQUEST"],
  ["513 levels", mintRequest({ payload: JSON.parse(nested(512)) }), 422, "ERR_INVALID_REQUEST"],
  ["no originator", { class_of_action: "default", payload: {} }, 422, "ERR_INVALID_REQUEST"],
  ["a misspelt member", mintRequest({ obligation: [] }), 422, "ERR_INVALID_REQUEST"],
  ["a payload that is no object", mintRequest({ payload: [] }), 422, "ERR_INVALID_REQUEST"],
  ["an issuer that is no URL", mintRequest(human("login")), 422, "ERR_INVALID_OIDC_ISSUER"],
  ["valid_until", mintRequest({ valid_until: 1, payload: {} }), 422, "ERR_INVALID_MINT_INPUT"],
  ["valid_until as an obligation", obliged("valid_until", 1), 422, "ERR_INVALID_MINT_INPUT"],
  ["an unregistered predicate", obliged("colour", "red"), 422, "ERR_INVALID_MINT_INPUT"],
  ["a boolean", obliged("amount_max", true), 422, "ERR_INVALID_MINT_INPUT"],
  ["a fraction", obliged("amount_max", 1.5), 422, "ERR_INVALID_MINT_INPUT"],
  ["an amount out of range", obliged("amount_max", "9223372036854775808"), 422, "ERR_INVALID_MINT_INPUT"],
  ["a number for text", obliged("hours", 3), 422, "ERR_INVALID_MINT_INPUT"],
  ["a value that holds a second predicate", obliged("scope", "a,amount_max:9"), 422, "ERR_INVALID_MINT_INPUT"],
  ["too much text", obliged("scope", "x".repeat(8000)), 422, "ERR_INVALID_MINT_INPUT"],
  [
    "a lower value than the class's",
    obliged("amount_max", 1, { class_of_action: "booking" }),
    422,
    "ERR_INVALID_MINT_INPUT",
  ],
  ["another task_ref than the signed one", obliged("task_ref", "a", { task_ref: "b" }), 422, "ERR_INVALID_MINT_INPUT"],
  ["a line break in task_ref", mintRequest({ task_ref: "a\nb", payload: {} }), 422, "ERR_INVALID_MINT_INPUT"],
  [
    "bad input before an unknown class",
    obliged("colour", "red", { class_of_action: "x" }),
    422,
    "ERR_INVALID_MINT_INPUT",
  ],
  ["an unknown class", mintRequest({ class_of_action: "x", payload: {} }), 404, "ERR_CLASS_OF_ACTION_NOT_FOUND"],
])("refuses %s", async (_, body, status, code) => {
  const refused = await site.paired(MINT, body);
  expect([refused.status, refused.code, agent.calls]).toEqual([status, code, []]);
});

test("512 levels pass", async () => {
  expect(
    (await site.paired(MINT, mintRequest({ payload: { decide: REFUSE, a: JSON.parse(nested(510)) } }))).status,
  ).toBe(200);
});

test.each([
  ["application/json", 401, "ERR_PAIRING_AUTH_FAILED"],
  ["text/plain", 415, "ERR_UNSUPPORTED_MEDIA_TYPE"],
])("an unsigned request of type %s gets %d", async (type, status, code) => {
  const refused = await answered(site.fetch(MINT, post(mintRequest({ payload: {} }), { "content-type": type })));
  expect([refused.status, refused.code, agent.calls]).toEqual([status, code, []]);
});

test.each<[string, () => unknown, string]>([
  ["fails", () => new Response("secret", { status: 500 }), "ERR_AGENT_REJECTED"],
  ["decides nothing known", () => ({ action: "secret" }), "ERR_INVALID_AGENT_DECISION"],
  ["names an unknown destination", () => forward("nowhere"), "ERR_DESTINATION_NOT_FOUND"],
])("when the agent %s, the root exists and the answer is 207", async (_, behaviour, code) => {
  agent.behaviour = behaviour;
  const started = await startChain(site, {});
  expect([started.status, started.code, started.json.delivery_status]).toEqual([207, code, "failed"]);
  expect(started.json.chain_provenance.root_token_id).toBe(started.json.root_token_id);
  expect(eventsOfChain(site, started)).toMatchObject([{ result: "success" }, { failure_code: code }]);
  expect(started.text).not.toContain('secret"');
});

test.each<[string, (config: Json) => unknown]>([
  ["tenant.signing_key_file", (config) => delete config.tenant.signing_key_file],
  ["sidecar.agent_invoke_url", (config) => delete config.sidecar.agent_invoke_url],
  [
    "sidecar.agent_invoke_auth",
    (config) => {
      Object.assign(config.sidecar, { dev_mode: true, agent_invoke_auth: undefined });
      delete config.a2a;
    },
  ],
])("without %s the answer is 503, and names it", async (setting, change) => {
  const bare = await (await VendorSite.create("bare")).edit(change).start();
  const refused = await startChain(bare, SETTLE);
  expect([refused.status, refused.code]).toEqual([503, "ERR_CONFIG_ERROR"]);
  expect(refused.json.error.detail).toContain(setting);
});
