// Ways in which work could get the same money twice, or a send could lose its caller's limits.
import { afterAll, beforeEach, expect, test } from "bun:test";
import { cpSync, readFileSync, renameSync } from "node:fs";
import type { Grant } from "../../../src/authority/grant.ts";
import { grantOf, type KeptCaller } from "../../../src/store/callers.ts";
import { cleanUp, eventually, onCleanUp } from "../../support/binary.ts";
import { charging, limitOf, threeCompanies } from "../../support/companies.ts";
import { heard } from "../../support/hosted.ts";
import { answered, continuing, type Json, resultFor, sendMessage } from "../../support/messages.ts";
import { type AgentCall, holdAnswers, type Site } from "../../support/site.ts";
import { tlsFilesOf } from "../../support/stand-in.ts";
import { streaming } from "../../support/task-agent.ts";

afterAll(cleanUp);

/** The headers of the last request that passed the tap. */
let tappedHeaders = new Headers();

/** Stands in front of a site, so that a test can use the chains that it receives as a dishonest operator would. */
function tapBefore(site: Site): string {
  const [cert, key] = tlsFilesOf(site).map((file) => readFileSync(file));
  const server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    tls: { cert, key },
    async fetch(request) {
      tappedHeaders = new Headers(request.headers);
      return site.fetch("/a2a/v1", { method: "POST", headers: tappedHeaders, body: await request.text() });
    },
  });
  onCleanUp(() => server.stop(true));
  site.edit(({ a2a }) => (a2a.public_base_url = `https://127.0.0.1:${server.port}`));
  return `https://127.0.0.1:${server.port}/a2a/v1`;
}

const { buyer, relay, shop } = await threeCompanies(({ buyer, relay, shop }) => {
  cpSync(buyer.path("trust"), shop.path("trust"), { recursive: true });
  const tapped = {
    url: tapBefore(shop),
    ca_file: shop.path("agent/ca.crt"),
    audience_pattern: shop.id,
    valid_for: "1h",
  };
  relay.edit((config) => (config.destinations = { tapped }));
  buyer.edit(({ classes_of_action: classes }) => (classes.brief = { valid_for: "3s" }));
  relay.edit(({ classes_of_action: classes }) => {
    classes.default.predicates = { amount_max: 9000 };
    classes.daily = { valid_for: "1h", budget: "500/3650d" };
    classes.gifts = { valid_for: "1h", predicates: { purpose: "gift" } };
  });
});
const [atRelay, atShop] = [relay.agent(), shop.agent()];
beforeEach(() => {
  [atRelay.calls, atShop.calls] = [[], []];
  atRelay.behaviour = charging;
  atShop.behaviour = (call) => charging(call, limitOf(call));
});

const GRANT = { predicates: { amount_max: 500 } };
const reporting = (spent: string): Json => ({ metadata: { "aac/spent": spent } });
/** The limits of the messages that an agent got, without the reads that a poller makes. */
const told = (calls: AgentCall[]): unknown[] => calls.filter(({ json }) => json.method === "SendMessage").map(limitOf);

/** An agent's answer to a message or a read, with the task `id`. */
function taskFor({ json }: AgentCall, id: string, state: string, more: Json = {}): Json {
  const task = { id, status: { state: `TASK_STATE_${state}` }, ...more };
  return resultFor(json, json.method === "SendMessage" ? { task } : task);
}

test("a message to a task that finished without a report is told that nothing is left", async () => {
  atRelay.behaviour = (call) => taskFor(call, "finished", "COMPLETED");
  expect((await buyer.client.send("relay", "A laptop", GRANT)).spent).toBe("500");
  await buyer.client.send("relay", "Another", { taskId: "finished" });
  expect(told(atRelay.calls)).toEqual(["500", "0"]);
});

test("what an agent reports before its task ends is not offered to the next message", async () => {
  atRelay.behaviour = (call) => taskFor(call, "turns", "INPUT_REQUIRED", reporting("300"));
  await buyer.client.send("relay", "A laptop", GRANT);
  atRelay.behaviour = (call) =>
    call.json.method === "GetTask" ? taskFor(call, "turns", "INPUT_REQUIRED") : charging(call, "400");
  await buyer.client.send("relay", "A bag", { taskId: "turns" });
  atRelay.behaviour = (call) =>
    call.json.method === "GetTask"
      ? taskFor(call, "turns", "INPUT_REQUIRED")
      : taskFor(call, "turns", "COMPLETED", reporting("0"));
  const { spent } = await buyer.client.send("relay", "That is all", { taskId: "turns" });
  expect([told(atRelay.calls), spent]).toEqual([["500", "200", "100"], "400"]);
});

test("a report that the caller planted before its task had money releases nothing", async () => {
  atRelay.behaviour = (call) => taskFor(call, "planted", "INPUT_REQUIRED", reporting("0"));
  await buyer.mirror("relay", sendMessage("A quote", reporting("0")));
  atRelay.behaviour = (call) =>
    taskFor(call, "planted", call.json.method === "GetTask" ? "INPUT_REQUIRED" : "COMPLETED", reporting("0"));
  expect((await buyer.client.send("relay", "Order it", { ...GRANT, taskId: "planted" })).spent).toBe("500");
});

test("a key whose class has only a period's budget passes on nothing once that is used up", async () => {
  const authorization = `Bearer ${await relay.must("key", "create", "daily", "--class", "daily")}`;
  const recorded: unknown[] = [];
  atRelay.behaviour = async (call) => {
    recorded.push(await relay.client.spend(call.context, 0).catch(String));
    await relay.mirror("shop", sendMessage(), { tracestate: call.headers.get("tracestate") ?? "" });
    return charging(call, "0");
  };
  for (const _ of ["first", "second"]) await relay.a2a(sendMessage(), { authorization });
  expect([told(atRelay.calls), told(atShop.calls), recorded]).toEqual([
    ["500", "0"],
    ["500", "0"],
    [500n, 0n],
  ]);
});

/** Sends the last tapped chain back to the relay with the shop's keys, so that the shop's ledger knows nothing of it. */
async function sendBack(): Promise<void> {
  const text = tappedHeaders.get("authorization")?.split(" ")[1];
  const chain = { text, seals: tappedHeaders.get("aac-seals"), holders: [] };
  const terms = { audience: relay.id, predicates: new Map(), validForMs: 60_000 };
  const grant = shop.issuer.delegate(grantOf({ chain } as unknown as KeptCaller) as Grant, terms, new Map());
  expect((await relay.a2a(sendMessage(), shop.issuer.present(grant, `${relay.made.url}/a2a/v1`))).status).toBe(200);
}

test("a peer that sends a chain back cannot also have its amount released", async () => {
  atShop.behaviour = async (call) => {
    await sendBack();
    return charging(call, "0");
  };
  atRelay.behaviour = async (call) => {
    if (call.context.chain?.hopIndex !== 2) return charging(call, limitOf(call));
    for (const order of ["A laptop", "Another"]) await relay.client.send("tapped", order, { continue: call.context });
    return charging(call, "0");
  };
  expect((await buyer.client.send("relay", "go", GRANT)).spent).toBe("500");
  expect(told(atRelay.calls)).toEqual(["500", "500", "0"]);
});

test("a peer cannot send a chain back with the amount that its receipt released", async () => {
  atShop.behaviour = (call) => charging(call, "100");
  atRelay.behaviour = async (call) => {
    if (call.context.chain?.hopIndex === 2) await relay.client.send("tapped", "A laptop", { continue: call.context });
    return charging(call, "0");
  };
  await buyer.client.send("relay", "go", GRANT);
  await sendBack();
  expect(told(atRelay.calls)).toEqual(["500", "100"]);
});

test("a relay stops following a task when the authority that it continued expires", async () => {
  atShop.behaviour = (call) => taskFor(call, "slow", "WORKING");
  atRelay.behaviour = async (call) => {
    await relay.client.sendTask("shop", "A laptop", { continue: call.context });
    return charging(call, "0");
  };
  await buyer.client.send("relay", "go", { ...GRANT, classOfAction: "brief" });
  expect(
    await heard(relay, "a2a.sent_task.updated", ({ taskId, reason }) => taskId === "slow" && reason),
  ).toMatchObject({
    destination: "shop",
    reason: "authority_expired",
  });
  const chains = new Set(atShop.calls.map(({ context }) => context.chain?.rootTokenId));
  expect([...chains]).toEqual([atRelay.calls[0]?.context.chain?.rootTokenId]);
});

// This test leaves the relay with an open call, so no later test may send for nobody.
test("a caller's limits still hold after it hangs up, as its agent may still be working", async () => {
  const authorization = `Bearer ${await relay.must("key", "create", "gifts", "--class", "gifts")}`;
  const unstated = async (): Promise<string> => (await answered(relay.mirror("shop", sendMessage()))).text;
  expect(await unstated()).not.toContain("ERR_");
  const [release, hangUp] = [holdAnswers(atRelay), new AbortController()];
  const sending = relay.a2a(streaming(sendMessage()), { authorization }, { signal: hangUp.signal }).catch(() => {});
  await eventually(() => atRelay.calls.length);
  hangUp.abort();
  await sending;
  await eventually(() =>
    relay.audit().some((event) => JSON.stringify(event).includes("key:gifts") && event.event_type === "a2a_ingress"),
  );
  expect(await unstated()).toContain("ERR_AUTHORITY_AMBIGUOUS");
  expect(atShop.calls).toHaveLength(1);
  release();
});

// This test leaves the shop without trust in the buyer, so it comes last.
test("a refusal that comes after the agent was called releases nothing, whatever its code", async () => {
  const refused = Promise.withResolvers<string>();
  atShop.behaviour = async (call) => {
    renameSync(shop.path("trust"), shop.path("trust.moved"));
    await refused.promise;
    return charging(call, "400");
  };
  atRelay.behaviour = async (call) => {
    refused.resolve((await relay.dispatch(continuing(call, "shop"))).text);
    return charging(call, "0");
  };
  const { spent } = await buyer.client.send("relay", "go", GRANT);
  expect(await refused.promise).toContain("ERR_UNKNOWN_TENANT_KEY");
  expect([told(atShop.calls), spent]).toEqual([["500"], "500"]);
});
