import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { ReceiptSigner } from "../../../src/authority/terminal-attestation.ts";
import { decodeToken, tokenId } from "../../../src/authority/token.ts";
import { attestationOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import type { Credential } from "../../../src/identity/jws.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { dispatchOf, eventsOfChain, forward, obey, REFUSE, route, SETTLE, startChain } from "../../support/native.ts";
import type { MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const peer = new MockPeer();
let a: VendorSite;
let b: VendorSite;
let c: VendorSite;
let stranger: VendorSite;
let last: MockAgent;

beforeAll(async () => {
  [a, b, c, stranger] = await Promise.all([
    VendorSite.create("a"),
    VendorSite.create("b", "ES256"),
    VendorSite.create("c"),
    VendorSite.create("stranger"),
  ]);
  route(a, a);
  route(a, b, { predicates: { amount_max: 8000 } });
  route(b, c);
  a.destination("mock", c, { url: peer.url })
    .destination("hasty", c, { url: peer.url, timeout_ms: 100 })
    .destination("unlisted", b, { url: peer.url });
  for (const site of [a, b, c]) {
    site.trust(a, b, c).edit((config) => {
      config.workload_projection = { source: "static", static_workloads: { [c.id]: c.tenant.id } };
    });
    last = site.agent(obey);
  }
  await Promise.all([a.start(), b.start(), c.start()]);
});
beforeEach(() => {
  peer.requests = [];
  last.calls = [];
});
afterAll(cleanUp);

const narrowed = (amount_max: number, next: Json = SETTLE): Json =>
  forward("c", next, { additional_predicates: { amount_max } });

test("a task starts at A, is narrowed at B and settled at C, with a receipt that B verifies", async () => {
  const started = await startChain(a, forward("b", narrowed(5000)), { task_ref: "po-4143" });
  expect([started.status, started.json.delivery_status]).toEqual([200, "delivered"]);
  const sent = await dispatchOf(b, started);
  expect(sent).toMatchObject({
    result: "success",
    hop_index: 3,
    destination: "c",
    task_ref: "po-4143",
    parent_token_id: (await dispatchOf(a, started)).token_id,
    caveat_predicates: expect.stringMatching(/^amount_max:5000,valid_until:\d+$/),
    terminal_attestation_verification: "verified",
  });
  expect(eventsOfChain(c, started)).toMatchObject([
    { event_type: "receive", token_id: sent.token_id, presenter_spiffe_id: b.id },
    { event_type: "respond", task_ref: "po-4143" },
  ]);
  const headers = Object.fromEntries(last.calls[0]?.headers ?? []);
  expect(headers).toMatchObject({ "x-aac-chain": "sealed", "x-aac-originator-tenant-id": a.tenant.id });
  expect(JSON.parse(headers["x-aac-predicates"] ?? "").amount_max).toBe("5000");
});

test("a delivery to itself writes mint, receive, respond and dispatch", async () => {
  const started = await startChain(a, forward("a"));
  expect((await dispatchOf(a, started)).terminal_attestation_verification).toBe("verified");
  expect(eventsOfChain(a, started).map((event) => event.event_type)).toEqual([
    "mint",
    "receive",
    "respond",
    "dispatch",
  ]);
});

test("a branch that would widen is never signed, and the others go on", async () => {
  const started = await startChain(
    a,
    forward("b", { ...narrowed(9500), additional_forwards: [narrowed(1), narrowed(2, REFUSE)] }),
  );
  const dispatches = (): Json[] => eventsOfChain(b, started).filter((event) => event.event_type === "dispatch");
  await eventually(() => dispatches().length === 3);
  expect(dispatches().filter((event) => event.result === "failure")).toMatchObject([
    {
      failure_code: "ERR_CHAIN_INVALID",
      failure_detail: expect.stringMatching(/^candidate delegation refused.*from 8000 to 9500/),
    },
  ]);
  const amounts = last.calls.map((call) => JSON.parse(call.headers.get("x-aac-predicates") ?? "").amount_max);
  expect(amounts.sort()).toEqual(["1", "2"]);
});

describe("the verdict on an acknowledgement", () => {
  const receiptBy = (site: VendorSite, root: string, tenantId = site.tenant.id): string =>
    new ReceiptSigner(attestationOf(readConfig(site.made.config)) as Credential, tenantId).sign(
      { settlementId: "s-1", summary: undefined },
      root,
      "po-1",
      1,
    );
  const settled = (terminal_attestation: unknown): Json => ({ status: "settled", terminal_attestation });
  const spliced = (root: string): string =>
    receiptBy(c, root).replace(/[^.]+$/, receiptBy(c, "other").split(".")[2] ?? "");

  test.each<[string | undefined, string, (root: string) => Json, string?]>([
    ["verified", "the destination's receipt", (root) => settled(receiptBy(c, root))],
    ["signature_invalid", "another receipt's signature", (root) => settled(spliced(root))],
    ["signature_invalid", "a stranger's receipt", (root) => settled(receiptBy(stranger, root))],
    ["signature_invalid", "a number", () => settled(7)],
    ["identity_mismatch", "another workload's receipt", (root) => settled(receiptBy(b, root))],
    ["identity_mismatch", "another tenant's name", (root) => settled(receiptBy(c, root, b.tenant.id))],
    ["chain_mismatch", "another chain's receipt", () => settled(receiptBy(c, "0".repeat(64)))],
    ["workload_unresolved", "a workload of no known tenant", (root) => settled(receiptBy(b, root)), "unlisted"],
    ["envelope_unparseable", "an array", () => []],
    ["absent", "no receipt", () => settled(null)],
    [undefined, "a refusal", () => ({ status: "refused" })],
  ])("is %s for %s", async (...[verdict, , answer, destination = "mock"]) => {
    peer.behaviour = ({ headers }) => {
      const { token } = decodeToken(headers.get("authorization")?.split(" ")[1] ?? "");
      return Response.json(answer(tokenId(token, 0)));
    };
    const event = await dispatchOf(a, await startChain(a, forward(destination)));
    expect([event.result, event.terminal_attestation_verification]).toEqual(["success", verdict]);
  });
});

const refusal = (status: number, code: string): Response => Response.json({ error: { code } }, { status });

test("a forward that cannot have been delivered is sent again, under a new proof", async () => {
  peer.behaviour = () => (peer.requests.length === 1 ? refusal(503, "ERR_A2A_OVERLOADED") : Response.json({}));
  expect((await dispatchOf(a, await startChain(a, forward("mock")))).result).toBe("success");
  const distinct = (name: string): number => new Set(peer.requests.map(({ headers }) => headers.get(name))).size;
  expect([distinct("authorization"), distinct("dpop")]).toEqual([1, 2]);
});

test.each<[string, () => Response, string]>([
  ["a refusal", () => refusal(403, "ERR_ACCESS_DENIED"), "ERR_DOWNSTREAM_REJECTED"],
  ["an agent's timeout", () => refusal(504, "ERR_AGENT_TIMEOUT"), "ERR_DOWNSTREAM_REJECTED"],
  ["a shutdown", () => refusal(503, "ERR_SHUTTING_DOWN"), "ERR_DOWNSTREAM_TIMEOUT"],
  ["a proxy's 502", () => new Response(null, { status: 502 }), "ERR_DOWNSTREAM_TIMEOUT"],
  ["a proxy's 503", () => new Response(null, { status: 503 }), "ERR_DOWNSTREAM_REJECTED"],
  ["a redirect", () => Response.redirect(peer.url, 307), "ERR_DOWNSTREAM_REJECTED"],
])("after %s it is not sent again", async (_, answer, code) => {
  peer.behaviour = answer;
  const event = await dispatchOf(a, await startChain(a, forward("mock")));
  expect([event.failure_code, peer.requests.length]).toEqual([code, 1]);
});

test("a silent peer leaves the outcome uncertain, and is not sent to again", async () => {
  peer.behaviour = () => new Promise(() => {});
  expect(await dispatchOf(a, await startChain(a, forward("hasty")))).toMatchObject({
    failure_code: "ERR_DOWNSTREAM_TIMEOUT",
    failure_detail: expect.stringContaining("no answer within"),
    delivery: "uncertain",
  });
  expect(peer.requests.length).toBeLessThan(2);
});

test("a shutdown waits for an arrival in progress, and for the forward that it leads to", async () => {
  const [decided, acknowledged] = [Promise.withResolvers<Json>(), Promise.withResolvers<Response>()];
  peer.behaviour = () => acknowledged.promise;
  const agent = stranger.agent(() => decided.promise);
  await stranger.destination("mock", c, { url: peer.url }).start();
  const starting = startChain(stranger, {});
  await eventually(() => agent.calls.length);
  const stopped = stranger.stop();
  await eventually(() => stranger.log.includes("stopping"));
  decided.resolve(forward("mock"));
  const started = await starting;
  await eventually(() => peer.requests.length);
  acknowledged.resolve(Response.json({ status: "dispatched" }));
  expect([started.status, await stopped]).toEqual([200, 0]);
  expect(eventsOfChain(stranger, started).at(-1)).toMatchObject({ event_type: "dispatch", result: "success" });
});
