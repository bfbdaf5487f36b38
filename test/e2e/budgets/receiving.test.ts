// What a receiver reserves, is told, records and signs for.
import { afterAll, beforeEach, describe, expect, test } from "bun:test";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { Issuer } from "../../../src/authority/issuer.ts";
import { identityOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import { decodeSegment } from "../../../src/identity/jws.ts";
import { systemClock } from "../../../src/lib/clock.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { charging, limitOf } from "../../support/companies.ts";
import { direct, inDialect, reasonOf } from "../../support/dialects.ts";
import { answered, type Json, resultFor, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { type AgentCall, holdAnswers, Site } from "../../support/site.ts";

afterAll(cleanUp);
const [buyer, shop, pointed] = await Promise.all([Site.init("buyer"), Site.init("shop"), Site.init("pointed")]);
shop.edit(
  (config) =>
    (config.classes_of_action.team = { valid_for: "1h", predicates: { amount_max: 500 }, budget: "800/3650d" }),
);
pointed.edit(({ a2a }) => (a2a.amount_pointer = "/order/total"));
await Promise.all([shop, pointed].map((site) => site.add(buyer).then(() => site.start())));
const [agent, unchanged] = [shop.agent(), pointed.agent()];
beforeEach(() => {
  agent.behaviour = charging;
});

/** One token for `amount`, and a function that presents it again and again, as a dishonest relay would. */
function token(amount: string | undefined, to = shop) {
  const { issuer } = buyer;
  const predicates = new Map([["task_ref", "t"], ...(amount ? [["amount_max", amount] as const] : [])]);
  const root = issuer.mint({ audience: buyer.id, predicates: new Map(), validForMs: 600_000 }, agentAsHuman(buyer.id));
  const grant = issuer.delegate(root, { audience: to.id, predicates, validForMs: 600_000 }, new Map());
  return (body: Json = sendMessage()) => answered(to.a2a(body, issuer.present(grant, `${to.made.url}/a2a/v1`)));
}

function receiptOf({ headers }: { headers: Headers }): Json {
  return decodeSegment(headers.get("aac-receipt")?.split(".")[1] ?? "");
}

const limits = (count: number): unknown[] => agent.calls.slice(-count).map(limitOf);
const spend = ({ context }: AgentCall, id: string, amount: unknown) =>
  shop.paired("/v1/agent/spend", { presenter_token_id: context.chain?.presenterTokenId ?? context.callId, id, amount });

test("a grant of 500 cannot pay 400 twice, even across a crash", async () => {
  const call = token("500");
  agent.behaviour = (seen) => charging(seen, Number(limitOf(seen)) >= 400 ? "400" : "0");
  expect(receiptOf(await call())).toMatchObject({ state: "message", hops: [{ spent: "400" }] });
  await shop.stop("SIGKILL");
  await shop.start();
  await call();
  await call();
  expect(limits(3)).toEqual(["500", "100", "100"]);
});

test("amounts above 2^53 are exact", async () => {
  const call = token("9223372036854775807");
  agent.behaviour = (seen) => charging(seen, "1");
  await call();
  await call();
  expect(limits(1)).toEqual(["9223372036854775806"]);
});

test("a chain without an amount is told 0, and gets no receipt", async () => {
  expect((await token(undefined)()).headers.has("aac-receipt")).toBe(false);
  expect(limits(1)).toEqual(["0"]);
});

test.each([
  ["no report", undefined, {}],
  ["a report that is not a whole number", "4.99", {}],
  ["a report above the limit", "9000", {}],
  ["a report that the caller could have planted", "0", { metadata: { "aac/spent": "0" } }],
])("after %s, the whole reservation is spent", async (_, report, message) => {
  const call = token("500");
  agent.behaviour = (seen) => charging(seen, report);
  expect(receiptOf(await call(sendMessage("hi", message))).hops).toMatchObject([{ spent: "500" }]);
  await call();
  expect(limits(1)).toEqual(["0"]);
});

test("messages that overlap under one token share it, and then nothing is released", async () => {
  const [call, before] = [token("500"), agent.calls.length];
  agent.behaviour = (seen) => charging(seen, "0");
  const release = holdAnswers(agent);
  const both = [call(), call()];
  await eventually(() => agent.calls.length === before + 2);
  release();
  await Promise.all(both);
  await call();
  expect(limits(3).sort()).toEqual(["0", "0", "500"]);
});

test("the spend route refuses before the payment, counts an id once, and is the agent's report", async () => {
  const seen: Json[] = [];
  agent.behaviour = async (call) => {
    for (const [id, amount] of [
      ["a", "300"],
      ["a", 300],
      ["a", "1"],
      ["b", "201"],
      ["c", "1.5"],
    ] as const)
      seen.push(await spend(call, id, amount));
    return charging(call);
  };
  expect(receiptOf(await token("500")()).hops).toMatchObject([{ spent: "300" }]);
  expect(seen.map(verdict)).toEqual([
    "200",
    "200",
    "409 ERR_INVALID_REQUEST",
    "409 ERR_BUDGET_EXCEEDED",
    "400 ERR_INVALID_REQUEST",
  ]);
  expect([seen[0].json, seen[1].json]).toEqual([{ left: "200" }, { left: "200" }]);
  expect(seen[3].json.error.budget).toEqual({ limit: "500", spent: "300", reserved: "0", requested: "201" });
  expect(seen[4].json.error.detail).toContain("minor units");
  expect(verdict(await spend(agent.calls.at(-1) as AgentCall, "late", "1"))).toBe("409 ERR_BUDGET_EXCEEDED");
});

test("a task's budget is the sum of its messages', and any reply that shows it finished has the receipt", async () => {
  const task = (state: string, more: Json = {}): Json => ({
    id: "trip",
    status: { state: `TASK_STATE_${state}` },
    ...more,
  });
  agent.behaviour = async (call) => {
    await spend(call, crypto.randomUUID(), "50");
    return resultFor(call.json, { task: task("INPUT_REQUIRED") });
  };
  expect((await token("500")()).headers.has("aac-receipt")).toBe(false);
  await token(undefined)(sendMessage("more", { taskId: "trip" }));
  await token("100")(sendMessage("more", { taskId: "trip" }));
  expect(limits(3)).toEqual(["500", "450", "500"]);
  agent.behaviour = ({ json }) => resultFor(json, task("COMPLETED", { metadata: { "aac/spent": "530" } }));
  for (const _ of ["first", "again"]) {
    const receipt = receiptOf(await token(undefined)(rpc("GetTask", { id: "trip" })));
    expect(receipt).toMatchObject({
      state: "TASK_STATE_COMPLETED",
      task_id: "trip",
      hops: [{ spent: "500" }, { spent: "30" }],
    });
  }
});

test("a key's class caps each message, and its budget caps the key", async () => {
  const keys = await Promise.all(["one", "two"].map((name) => shop.must("key", "create", name, "--class", "team")));
  agent.behaviour = (call) => spend(call, "a", Math.min(400, Number(limitOf(call)))).then(() => charging(call));
  for (const key of [keys[0], keys[0], keys[0], keys[1]])
    await shop.a2a(sendMessage(), { authorization: `Bearer ${key}` });
  expect(limits(4)).toEqual(["500", "400", "0", "500"]);
});

test("a proof that names another body is refused", async () => {
  const config = readConfig(buyer.made.config);
  const { tenant } = config;
  const issuer = new Issuer({
    tenantId: tenant.id,
    keyId: tenant.key_id ?? "",
    rootKey: tenant.signing_key_file?.content,
    identity: identityOf(config),
    bindsBody: true,
    clock: systemClock,
  });
  const root = issuer.mint(
    { audience: buyer.id, predicates: new Map([["task_ref", "t"]]), validForMs: 60_000 },
    agentAsHuman(buyer.id),
  );
  const grant = issuer.delegate(root, { audience: shop.id, predicates: new Map(), validForMs: 60_000 }, new Map());
  const [body, before] = [JSON.stringify(sendMessage()), agent.calls.length];
  const send = (sent: string) =>
    answered(shop.a2a(sent, issuer.present(grant, `${shop.made.url}/a2a/v1`, Buffer.from(body))));
  expect([verdict(await send(`${body} `)), agent.calls.length]).toEqual(["403 ERR_DPOP_BODY_MISMATCH", before]);
  expect(verdict(await send(body))).toBe("200");

  for (const protocol of ["1.0-rest", "0.3"] as const) {
    const [wire, other] = [inDialect(protocol, sendMessage()), inDialect(protocol, sendMessage())];
    const proof = () => issuer.present(grant, shop.made.url + wire.path, Buffer.from(JSON.stringify(wire.body)));
    const reached = agent.calls.length;
    expect([await reasonOf(direct(shop, other, proof())), agent.calls.length]).toEqual([
      "ERR_DPOP_BODY_MISMATCH",
      reached,
    ]);
    expect([await reasonOf(direct(shop, wire, proof())), agent.calls.length]).toEqual([undefined, reached + 1]);
  }
});

describe("with amount_pointer", () => {
  const order = (...data: Json[]): Json => sendMessage("", { parts: data.map((one) => ({ data: one })) });

  test("a message reserves only what it asks for, and one over the limit never reaches the agent", async () => {
    const call = token("500", pointed);
    expect(receiptOf(await call(order({ order: { total: 300 } }, { order: { total: "100" } }))).hops).toMatchObject([
      { spent: "400" },
    ]);
    const refused = await call(order({ order: { total: 400 } }));
    expect(refused.json.error).toMatchObject({
      code: "ERR_BUDGET_EXCEEDED",
      budget: { limit: "500", spent: "400", requested: "400" },
    });
    expect(verdict(await token(undefined, pointed)(order({ order: { total: 1 } })))).toBe("409 ERR_BUDGET_EXCEEDED");
    expect(verdict(await call(order({ question: "When?" })))).toBe("200");
    expect(unchanged.calls.map(limitOf)).toEqual(["400", "0"]);
  });

  test.each<[Json]>([
    [{ order: { total: 4.5 } }],
    [{ order: { total: -1 } }],
    [{ order: { total: "1e3" } }],
    [{ order: { total: 1, Total: 900 } }],
    [{ ORDER: { total: 900 } }],
    [{ order: [{ total: 900 }] }],
    [{ order: '{"total": 900}' }],
  ])("%j is refused", async (data) => {
    const before = unchanged.calls.length;
    expect([verdict(await token("500", pointed)(order(data))), unchanged.calls.length]).toEqual(["200 -32602", before]);
  });
});
