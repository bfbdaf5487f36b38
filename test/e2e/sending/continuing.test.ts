// Authority that an agent passes on keeps every earlier limit, across three sidecars, and no holder can drop one.
import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { PROOF_TYPE, signProof } from "../../../src/authority/proof.ts";
import { decodeToken, encodeToken, type Token } from "../../../src/authority/token.ts";
import { JwsSigner } from "../../../src/identity/jws.ts";
import { systemClock, unixSeconds } from "../../../src/lib/clock.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { withHops } from "../../support/chains.ts";
import { answered, continuing, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import type { AgentCall, MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const UNAVAILABLE = "409 ERR_CONTINUATION_AUTHORITY_UNAVAILABLE";

let buyer: VendorSite;
let broker: VendorSite;
let airline: VendorSite;
let agents: Record<"buyer" | "broker" | "airline", MockAgent>;
/** Stands where the broker's sidecar would, and shows what that is sent. */
let tap: MockPeer;

beforeAll(async () => {
  [buyer, broker, airline] = await Promise.all([
    VendorSite.create("buyer"),
    VendorSite.create("broker", "ES256"),
    VendorSite.create("airline"),
  ]);
  tap = new MockPeer();
  const predicates = { action: "book", amount_max: 500 };
  buyer.destination("broker", broker, { predicates }).destination("tap", broker, { predicates, url: tap.url });
  broker.destination("airline", airline).destination("cargo", airline, { predicates: { action: "ship" } });
  airline.destination("buyer", buyer);
  // A relay needs no root key.
  broker.edit(({ tenant }) => delete tenant.signing_key_file);
  agents = { buyer: buyer.agent(), broker: broker.agent(), airline: airline.agent() };
  await Promise.all([buyer, broker, airline].map((site) => site.trust(buyer, broker, airline).start()));
});
beforeEach(() => {
  for (const agent of Object.values(agents)) agent.calls = [];
});
afterAll(cleanUp);

async function callBroker(): Promise<AgentCall> {
  await buyer.dispatch(envelope("broker"));
  return agents.broker.calls.at(-1) as AgentCall;
}

test("the last agent learns who began, what they allowed, and what the relay added", async () => {
  const first = await callBroker();
  const additional_predicates = { amount_max: 450, currency: "EUR" };
  expect(verdict(await broker.dispatch(continuing(first, "airline", { additional_predicates })))).toBe("200");
  const [second] = agents.airline.calls;
  expect(second?.context).toMatchObject({
    caller: broker.id,
    predicates: { ...first.context.predicates, amount_max: "450" },
    chain: { ...first.context.chain, presenterTokenId: expect.any(String), hopIndex: 3, provenance: "sealed" },
  });
  expect(second?.context.relayPredicates).toEqual({ currency: "EUR" });
  expect(second?.context.predicates.currency).toBeUndefined();

  expect(verdict(await airline.dispatch(continuing(second as AgentCall, "buyer")))).toBe("200");
  expect(agents.buyer.calls[0]?.context.chain).toMatchObject({ hopIndex: 4, provenance: "sealed" });
});

// biome-ignore format: one case a line
test.each<[string, string, Json]>([
  ["a wider amount", "400 ERR_INVALID_REQUEST", { additional_predicates: { amount_max: 501 } }],
  ["another action", "400 ERR_INVALID_REQUEST", { additional_predicates: { action: "refund" } }],
  ["a destination with another action", "400 ERR_INVALID_REQUEST", { destination_profile: "cargo" }],
  ["another task", UNAVAILABLE, { task_ref: "another" }],
  ["an unknown handle", UNAVAILABLE, { authority: { mode: "continue", presenter_token_id: "0".repeat(64) } }],
  ["a new chain, without a root key", "503 ERR_CONFIG_ERROR", { authority: envelope("").authority }],
])("continuing with %s is a retained %s", async (_, expected, more) => {
  const sent = continuing(await callBroker(), "airline", more);
  const answer = await broker.dispatch(sent);
  expect(verdict(answer)).toBe(expected);
  expect((await broker.dispatch(sent)).text).toBe(answer.text);
  expect(agents.airline.calls).toEqual([]);
});

test("a handle is worth nothing at another sidecar", async () => {
  expect(verdict(await airline.dispatch(continuing(await callBroker(), "buyer")))).toBe(UNAVAILABLE);
  expect(agents.buyer.calls).toEqual([]);
});

test("a holder that rewrites or leaves out the buyer's caveat is refused", async () => {
  await buyer.dispatch(envelope("tap", { task_ref: "t" }));
  const held = tap.requests[0]?.headers as Headers;
  const { token } = decodeToken(held.get("authorization")?.split(" ")[1] ?? "");
  const [holder, seals] = [broker.workload, held.get("aac-seals") ?? ""];
  const present = async (parent: Token, sealed: string): Promise<string> => {
    const text = encodeToken(withHops(parent, [holder, airline.id, "task_ref:t"]));
    const url = `${airline.made.url}/a2a/v1`;
    const dpop = signProof(new JwsSigner(holder, PROOF_TYPE), text, url, unixSeconds(systemClock));
    const headers = { authorization: `AAC-Macaroon ${text}`, dpop, "aac-seals": sealed };
    return verdict(await answered(airline.a2a(sendMessage(), headers)));
  };
  const cut = { ...token, caveats: token.caveats.slice(0, 1) };
  const rewritten = withHops(cut, [buyer.workload, holder, "amount_max:9999"]);
  expect(await present(rewritten, seals)).toBe("403 ERR_CHAIN_INVALID");
  expect(await present(rewritten, "")).toBe("403 ERR_CHAIN_UNSEALED");
  expect(await present(cut, seals)).toBe("403 ERR_PRESENTER_NOT_PREVIOUS_HOLDER");
  expect(agents.airline.calls).toEqual([]);
  expect(await present(token, seals)).toBe("200");
});

test("authority is not kept across a restart, nor past retention_seconds", async () => {
  const earlier = await callBroker();
  await broker.stop();
  await broker.limit({ continuation_authority: { retention_seconds: 1 } }).start();
  expect(verdict(await broker.dispatch(continuing(earlier, "airline")))).toBe(UNAVAILABLE);
  const [later, keptBy] = [await callBroker(), Date.now()];
  await eventually(() => Date.now() > keptBy + 1000);
  expect(verdict(await broker.dispatch(continuing(later, "airline")))).toBe(UNAVAILABLE);
  expect(agents.airline.calls).toEqual([]);
});
