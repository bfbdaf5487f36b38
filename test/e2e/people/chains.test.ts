import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { decodeJwt } from "jose";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { signSeal } from "../../../src/authority/seals.ts";
import { identityOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import { JwsSigner } from "../../../src/identity/jws.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import {
  type Answered,
  answered,
  continuing,
  envelope,
  type Json,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { OpenIdProvider } from "../../support/oidc.ts";
import { releasedBinary } from "../../support/released.ts";
import { type AgentCall, answerOk, type MockAgent, Site } from "../../support/site.ts";
import { keyPrincipal } from "../../support/task-agent.ts";

const RELEASED = releasedBinary("0.1.0");
let acme: OpenIdProvider;
let buyer: Site;
/** A relay that runs 0.1.0. */
let broker: Site;
/** It requires a verified person. */
let bank: Site;
let agents: Record<"buyer" | "broker" | "bank", MockAgent>;
let ada: string;

const lastAt = (name: keyof typeof agents): AgentCall => agents[name].calls.at(-1) as AgentCall;
const lastMint = (): Json => buyer.audit().findLast((event) => event.event_type === "mint");
const dispatch = (body: Json, token: string): Promise<Answered> =>
  buyer.paired("/v1/agent/a2a/dispatch", body, {
    "x-aac-envelope-schema": "aac.a2a.egress.v1",
    "x-aac-human-token": token,
  });

beforeAll(async () => {
  [acme, buyer, broker, bank] = await Promise.all([
    OpenIdProvider.start(),
    Site.init("buyer"),
    Site.initWith({ binary: RELEASED }, "broker"),
    Site.init("bank"),
  ]);
  buyer.edit((config) => Object.assign(config, { identity_providers: [acme.settings()] }));
  bank.edit((config) => Object.assign(config.access, { require_verified_human: true }));
  await Promise.all([buyer.add(broker), broker.add(buyer), bank.add(buyer)]);
  await Promise.all([buyer.add(bank), broker.add(bank), bank.add(broker), buyer.must("peer", "allow", "idp:acme/*")]);
  agents = { buyer: buyer.agent(), broker: broker.agent(), bank: bank.agent() };
  [ada] = await Promise.all([acme.person("ada"), buyer.start(), broker.start(), bank.start()]);
  writeFileSync(buyer.path("ada.token"), `\uFEFF${ada}\r\n\r\n`);
});
afterAll(cleanUp);

test.each<[string, () => Promise<unknown>]>([
  ["the mirror", () => buyer.mirror("bank", sendMessage(), { "x-aac-human-token": ada })],
  ["a dispatch", () => dispatch(envelope("bank"), ada)],
  ["the library", () => buyer.client.send("bank", "hello", { humanToken: ada })],
  ["send", () => buyer.must("send", "bank", "hello", "--human-token-file", buyer.path("ada.token"))],
])("a token given to %s names the person here, and only their issuer to the receiver", async (_, send) => {
  const before = agents.bank.calls.length;
  await send();
  expect([agents.bank.calls.length - before, lastAt("bank").context.humanIssuer]).toEqual([1, acme.issuer]);
  expect(lastMint()).toMatchObject({
    originator_issuer: acme.issuer,
    originator_subject: "ada",
    originator_status: "verified",
  });
  const seen = JSON.stringify([...lastAt("bank").headers]) + readFileSync(bank.path("state/audit.jsonl"));
  expect([seen.includes(ada), seen.includes('"ada"')]).toEqual([false, false]);
});

test("a person who is only claimed is audited as that, and does not satisfy a receiver that requires one", async () => {
  const before = agents.bank.calls.length;
  const { json } = await buyer.dispatch(envelope("bank"));
  expect([json.error.detail, agents.bank.calls.length]).toEqual([expect.stringContaining("org.not_verified"), before]);
  expect(lastMint()).toMatchObject({ originator_subject: "ada", originator_status: "claimed" });
});

test("a key of ours needs no person, and another organization's key is refused", async () => {
  const call = async (...flags: string[]): Promise<Answered> =>
    keyPrincipal(bank, await bank.must("key", "create", `k${flags.length}`, ...flags))(sendMessage());
  expect(verdict(await call())).toBe("200");
  expect((await call("--org", "Acme", "--owner", "ada@acme.example")).json.error).toMatchObject({
    code: "ERR_ACCESS_DENIED",
    detail: "org.not_verified",
  });
});

test("a relay of 0.1.0 accepts the seal, and passes the person on", async () => {
  expect(verdict(await dispatch(envelope("broker"), ada))).toBe("200");
  expect(verdict(await broker.dispatch(continuing(lastAt("broker"), "bank")))).toBe("200");
  expect(lastAt("bank").context).toMatchObject({ caller: broker.id, humanIssuer: acme.issuer });
});

test("a relay cannot add a person to a chain", async () => {
  const terms = (site: Site) => ({ audience: site.id, predicates: new Map([["task_ref", "t"]]), validForMs: 60_000 });
  const first = buyer.issuer.delegate(
    buyer.issuer.mint(terms(buyer), agentAsHuman(buyer.id)),
    terms(broker),
    new Map(),
  );
  const second = broker.issuer.delegate(first, terms(bank), new Map());
  const signer = new JwsSigner(identityOf(readConfig(broker.made.config)), "aac-seal+jwt");
  const claim = { iss: acme.issuer, tag: "x" };
  const own = signSeal(signer, second.text, 3, claim);
  const codes: unknown[] = [];
  for (const seals of [`${own},${first.seals}`, `${signSeal(signer, first.text, 2, claim)},${own}`]) {
    const headers = broker.issuer.present({ text: second.text, seals }, `${bank.made.url}/a2a/v1`);
    codes.push((await answered(bank.a2a(sendMessage(), headers))).code);
  }
  expect(codes).toEqual(["ERR_ACCESS_DENIED", "ERR_CHAIN_INVALID"]);
});

test.each<[string, () => Promise<string>]>([
  ["a program's token", () => acme.program()],
  ["an expired token", () => acme.altered(ada, { exp: 1 })],
  ["text that is no token", async () => "ada"],
])("%s starts no chain", async (_, make) => {
  const [token, before] = [await make(), agents.broker.calls.length];
  const answers = [
    await dispatch(envelope("broker"), token),
    await answered(buyer.mirror("broker", sendMessage(), { "x-aac-human-token": token })),
  ];
  expect([...answers.map(verdict), agents.broker.calls.length]).toEqual([
    "403 ERR_HUMAN_TOKEN_INVALID",
    "403 ERR_HUMAN_TOKEN_INVALID",
    before,
  ]);
});

test("a retry finds its outcome although the token is no longer valid", async () => {
  const body = envelope("bank");
  const first = await dispatch(body, ada);
  expect((await dispatch(body, await acme.altered(ada, { exp: 1 }))).text).toBe(first.text);
});

test("two people's equal messages are both delivered", async () => {
  const [message, before] = [sendMessage(), agents.bank.calls.length];
  for (const token of [ada, await acme.person("bob"), ada])
    await buyer.mirror("bank", message, { "x-aac-human-token": token });
  expect(agents.bank.calls.length - before).toBe(2);
});

test("a token on a continued send is refused", async () => {
  await broker.call(buyer);
  const call = lastAt("buyer");
  const viaMirror = buyer.mirror("bank", sendMessage(), {
    "x-aac-human-token": ada,
    tracestate: call.headers.get("tracestate") ?? "",
  });
  expect([verdict(await dispatch(continuing(call, "bank"), ada)), verdict(await answered(viaMirror))]).toEqual([
    "400 ERR_INVALID_REQUEST",
    "400 ERR_INVALID_REQUEST",
  ]);
});

test.each<[string, (call: AgentCall) => Promise<unknown>]>([
  ["tracestate", ({ headers }) => buyer.mirror("bank", sendMessage(), { tracestate: headers.get("tracestate") ?? "" })],
  ["the call's context", ({ context }) => buyer.client.send("bank", "hello", { continue: context })],
])("an agent that calls onward for a person with %s starts a chain that names them", async (_, onward) => {
  agents.buyer.behaviour = async (call) => onward(call).then(() => answerOk(call));
  const [eve, before] = [await acme.person("eve"), agents.bank.calls.length];
  expect(verdict(await keyPrincipal(buyer, eve)(sendMessage()))).toBe("200");
  expect([agents.bank.calls.length - before, lastMint()]).toMatchObject([
    1,
    { originator_subject: decodeJwt(eve).sub, originator_status: "verified" },
  ]);
});

test("a blocked person's token starts no chain, and the tokens of others still do", async () => {
  const eve = await acme.person("eve");
  await buyer.must("peer", "block", "idp:acme/eve");
  await eventually(async () => verdict(await keyPrincipal(buyer, eve)(sendMessage())) === "403 ERR_ACCESS_DENIED");
  const before = agents.bank.calls.length;
  const answers = [
    await dispatch(envelope("bank"), eve),
    await answered(await buyer.mirror("bank", sendMessage(), { "x-aac-human-token": eve })),
    await dispatch(envelope("bank"), ada),
  ];
  expect([...answers.map(verdict), agents.bank.calls.length - before]).toEqual([
    "403 ERR_ACCESS_DENIED",
    "403 ERR_ACCESS_DENIED",
    "200",
    1,
  ]);
});
