// Each A2A call leaves the vendor's events, with its fields, in the sink before it is answered.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, statSync } from "node:fs";
import { sha256 } from "../../../src/identity/keys.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { answered, continuing, envelope, type Json, rpc, sendMessage } from "../../support/messages.ts";
import { type AgentCall, answerOk, connect, holdAnswers, type MockAgent, type Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

let buyer: VendorSite;
let seller: VendorSite;
let agent: MockAgent;

beforeAll(async () => {
  [buyer, seller] = await Promise.all([VendorSite.create("buyer"), VendorSite.create("seller")]);
  await connect(buyer, seller);
  buyer.destination("misnamed", seller, { audience_pattern: buyer.id }).agent();
  agent = seller.agent();
  seller.edit(({ sidecar }) => Object.assign(sidecar, { log_level: "debug" }));
  await Promise.all([buyer.start(), seller.start()]);
});
afterAll(cleanUp);

/** The events that `work` adds at the buyer and at the seller. */
async function during(work: () => Promise<unknown>): Promise<[Json[], Json[]]> {
  const [atBuyer, atSeller] = [buyer.audit().length, seller.audit().length];
  await work();
  return [buyer.audit().slice(atBuyer), seller.audit().slice(atSeller)];
}

function brief(events: Json[]): string[] {
  return events.map(({ event_type, result, failure_code }) => [event_type, result, failure_code].join(" ").trim());
}

function own({ id, made }: Site): Json {
  const measures = { timestamp_unix_seconds: expect.any(Number), latency_ms: expect.any(Number) };
  return { ...measures, tenant_id: made.tenant_id, actor_spiffe_id: id, task_ref: "trip" };
}

test("a delivered message gives events whose ids join up, with each other and with the agent's context", async () => {
  const sent = envelope("seller", { task_ref: "trip", additional_predicates: { amount_max: 5 } });
  const [[mint, dispatch, egress], [receive, ingress]] = await during(() => buyer.dispatch(sent));
  const { context, text } = agent.calls.at(-1) as AgentCall;
  const root_token_id = context.chain?.rootTokenId;
  const hop = {
    result: "success",
    root_token_id,
    token_id: context.chain?.presenterTokenId,
    parent_token_id: mint.token_id,
    hop_index: 2,
    creator_svid_hash: sha256(buyer.id),
    audience_hash: sha256(seller.id),
    caveat_audience: seller.id,
    caveat_predicates: `amount_max:5,task_ref:trip,valid_until:${context.predicates.valid_until}`,
  };
  const first = { root_token_id, parent_token_id: root_token_id, hop_index: 1 };
  expect(mint).toMatchObject({
    ...own(buyer),
    ...first,
    event_type: "mint",
    originator_issuer: "https://login.example",
  });
  expect(dispatch).toMatchObject({ ...own(buyer), ...hop, event_type: "dispatch", destination: "seller" });
  expect(receive).toMatchObject({ ...own(seller), ...hop, event_type: "receive", presenter_spiffe_id: buyer.id });
  expect(ingress).toMatchObject({
    ...own(seller),
    event_type: "a2a_ingress",
    result: "accepted",
    method: "SendMessage",
    protocol_version: "1.0",
    result_kind: "message",
    request_body_bytes: text.length,
    configured_body_limit_bytes: 262_144,
  });
  expect(egress).toMatchObject({
    ...own(buyer),
    event_type: "a2a_egress",
    result: "accepted",
    egress_entries: 1,
    egress_reserved_cached_bytes: 262_236,
    egress_cached_response_bytes: (await buyer.dispatch(sent)).text.length,
    egress_expired_reclaimed_total: 0,
    egress_saturation_rejections_total: 0,
    egress_oversize_rejections_total: 0,
    egress_conflicts_total: 0,
    egress_in_progress_hits_total: 0,
    egress_cached_hits_total: 0,
  });
});

test("a continued chain has no mint, and its parent is the token that arrived", async () => {
  await buyer.dispatch(envelope("seller"));
  const call = agent.calls.at(-1) as AgentCall;
  const [, events] = await during(() => seller.dispatch(continuing(call, "buyer")));
  expect(brief(events)).toEqual(["dispatch success", "a2a_egress accepted"]);
  expect(events[0]).toMatchObject({ parent_token_id: call.context.chain?.presenterTokenId, hop_index: 3 });
});

test("when nothing leaves, there is no chain event", async () => {
  const sent = envelope("seller");
  await buyer.dispatch(sent);
  const [events, atSeller] = await during(async () => {
    for (const body of [sent, { ...sent, task_ref: "other" }, envelope("nobody"), {}]) await buyer.dispatch(body);
  });
  expect(brief([...events, ...atSeller])).toEqual([
    "a2a_egress accepted",
    "a2a_egress rejected ERR_EGRESS_IDEMPOTENCY_CONFLICT",
    "a2a_egress rejected ERR_DESTINATION_NOT_FOUND",
    "a2a_egress rejected ERR_INVALID_REQUEST",
  ]);
  expect(events[1].egress_conflicts_total).toBe(1);
});

test("a refusal by the verifier is a failure on both sides, and the receiver records no chain ids", async () => {
  const [sender, receiver] = await during(() => buyer.dispatch(envelope("misnamed")));
  expect(brief([...sender, ...receiver])).toEqual([
    "mint success",
    "dispatch failure ERR_A2A_REMOTE_REJECTED",
    "a2a_egress failed ERR_A2A_REMOTE_REJECTED",
    "receive failure ERR_RECIPIENT_NOT_AUTHORIZED",
    "a2a_ingress rejected ERR_RECIPIENT_NOT_AUTHORIZED",
  ]);
  expect([receiver[0].tenant_id, receiver[0].root_token_id]).toEqual([seller.made.tenant_id, undefined]);
});

test("a fault after verification keeps the chain's ids", async () => {
  agent.behaviour = () => "a private word";
  const [[, dispatch], events] = await during(() => buyer.dispatch(envelope("seller", { task_ref: "trip" })));
  agent.behaviour = answerOk;
  expect(brief(events)).toEqual([
    "receive failure ERR_INVALID_AGENT_RESPONSE",
    "a2a_ingress failed ERR_INVALID_AGENT_RESPONSE",
  ]);
  for (const event of events) expect(event).toMatchObject({ token_id: dispatch.token_id, task_ref: "trip" });
});

test("a request outside the profile, and a caller that gives up, leave only the diagnostic", async () => {
  const [, events] = await during(async () => {
    await buyer.call(seller, rpc("GetTask", { id: "t" }));
    const [release, caller, before] = [holdAnswers(agent), new AbortController(), agent.calls.length];
    const call = seller.a2a(sendMessage(), buyer.credentials(seller), { signal: caller.signal }).catch(() => {});
    await eventually(() => agent.calls.length > before);
    caller.abort();
    await Promise.all([call, eventually(() => seller.audit().at(-1).result === "canceled")]);
    release();
  });
  expect(brief(events)).toEqual(["a2a_ingress rejected", "a2a_ingress canceled"]);
  expect(events[0].error_category).toBe("UNSUPPORTED_OPERATION");
});

test("the sink is private, and neither it nor the log holds a credential, a person or a message", async () => {
  const headers = buyer.credentials(seller);
  for (let time = 0; time < 2; time++) await answered(seller.a2a(sendMessage("a private word"), headers));
  await eventually(() => seller.log.includes("ERR_DPOP_REPLAY"));
  const written = [buyer, seller].map((site) => site.log + readFileSync(site.path("state/audit.jsonl"))).join("");
  const credentials = Object.values(headers).map((value) => value.slice(-40));
  const secrets = [...credentials, "a private word", '"ada"', String(buyer.secret), String(seller.secret)];
  expect(secrets.filter((secret) => written.includes(secret))).toEqual([]);
  expect(statSync(seller.path("state/audit.jsonl")).mode & 0o777).toBe(0o600);
});

test.each([
  ["stdout", ["receive success", "a2a_ingress accepted"]],
  ["none", []],
])("with the sink %s, standard output holds %p", async (sink, expected) => {
  const site = await VendorSite.create("solo");
  (await site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { sink })).start()).agent();
  expect((await site.call(site)).status).toBe(200);
  await site.stop();
  expect(brief(Bun.JSONL.parse(site.output))).toEqual(expected);
});
