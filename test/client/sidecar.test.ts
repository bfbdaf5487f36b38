import { afterAll, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { A2aError, PairingError, Sidecar, SidecarError, verifyCall } from "../../src/client/index.ts";
import { signPairing } from "../../src/client/pairing.ts";
import { refusalResponse } from "../../src/http/responses.ts";
import { type ErrorCode, Refusal } from "../../src/lib/errors.ts";
import { cleanUp, eventually } from "../support/binary.ts";
import { failure } from "../support/failures.ts";
import { agentMessage, type Json, resultFor } from "../support/messages.ts";
import { MockPeer } from "../support/mock-peer.ts";
import { holdAnswers } from "../support/site.ts";
import { VendorSite } from "../support/vendor-site.ts";

afterAll(cleanUp);

const secret = Buffer.from("s".repeat(32));
const classOfAction = "default";
const delivered = { a2a_response: resultFor({ id: 1 }, { message: agentMessage("ok") }) };
const refused = (code: ErrorCode): Response => refusalResponse(new Refusal(code));

/** The library, pointed at a stand-in that gives these answers in turn. */
function answering(...answers: Json[]): [Sidecar, MockPeer] {
  const mock = new MockPeer(() => answers.shift());
  return [new Sidecar({ url: mock.url, secret }), mock];
}

test("retries that cannot deliver twice keep the same bytes", async () => {
  const codes = ["ERR_EGRESS_IDEMPOTENCY_SATURATED", "ERR_EGRESS_DISPATCH_IN_PROGRESS"] as const;
  const [sidecar, mock] = answering(...codes.map(refused), delivered);
  expect((await sidecar.send("bob", "hi", { classOfAction })).message?.parts).toEqual([{ text: "ok" }]);
  expect(mock.requests.map(({ text }) => text)).toEqual(Array(3).fill(mock.requests[0]?.text));
});

test.each([
  "ERR_A2A_DISPATCH_UNCERTAIN",
  "ERR_A2A_DISPATCH_TIMEOUT",
  "ERR_A2A_REMOTE_REJECTED",
  "ERR_EGRESS_IDEMPOTENCY_CONFLICT",
] as const)("%s is thrown with its dispatch id, and not retried", async (code) => {
  const [sidecar, mock] = answering(refused(code), delivered);
  const error = await failure(SidecarError, () => sidecar.send("bob", "hi", { classOfAction }));
  expect(mock.requests.map(({ text }) => [code, JSON.parse(text).dispatch_id])).toEqual([
    [error.code, error.dispatchId],
  ]);
});

test("the peer's JSON-RPC error, and an answer from something else, are told apart", async () => {
  const error = { code: -32001, message: "Gone", data: [{ "@type": "t" }] };
  const [sidecar] = answering({ a2a_response: { jsonrpc: "2.0", id: 1, error } }, new Response("<html>"));
  const send = () => sidecar.send("bob", "hi", { classOfAction });
  expect(await failure(A2aError, send)).toMatchObject(error);
  expect((await failure(SidecarError, send)).code).toBe("ERR_NOT_A_SIDECAR");
});

test("continuing a call that has no chain never starts a new one", async () => {
  const [sidecar, mock] = answering(delivered);
  await failure(TypeError, () => sidecar.send("bob", "hi", { classOfAction, continue: undefined }));
  expect(mock.requests).toEqual([]);
});

test("a signal ends a wait, the one for the destination's class included", async () => {
  const [sidecar, mock] = answering(new Promise(() => {}));
  const caller = new AbortController();
  const sent = failure(RangeError, () => sidecar.send("bob", "hi", { signal: caller.signal }));
  await eventually(() => mock.requests.length);
  caller.abort(new RangeError("enough"));
  expect((await sent).message).toBe("enough");
});

test("a wrong address or a short secret is refused at once", () => {
  expect(() => new Sidecar({ url: "https://127.0.0.1:9443", secret })).toThrow("loopback listener");
  expect(() => new Sidecar({ secret: "short" })).toThrow("at least 32");
});

test("a call is verified from fetch's headers or Node's, and not with a header repeated", () => {
  const [body, context] = [Buffer.from("{}"), { "x-aac-caller": "key:ci" }];
  const signed = signPairing(secret, { path: "/a2a/v1", headers: context, body }, Date.now());
  const verify = (headers: Json, url = "/a2a/v1?x=1") => verifyCall(secret, { method: "POST", url, headers, body });
  const expected = { caller: "key:ci", predicates: {}, relayPredicates: {} };
  expect([verify(signed), verify(new Headers(signed), "http://127.0.0.1:8000/a2a/v1")]).toEqual([expected, expected]);
  expect(() => verify({ ...signed, "x-aac-caller": ["key:ci", "key:ci"] })).toThrow(PairingError);
  expect(() => verify(signed, "/invoke")).toThrow(PairingError);
});

test("through a real sidecar, a stored id outlasts a restart, and a chain is continued", async () => {
  const site = await VendorSite.create("solo");
  const agent = (await site.destination("self", site).start()).agent();
  const options = { dispatchId: randomUUID(), predicates: { amount_max: "9007199254740993" } };
  const first = await site.client.send("self", "hi", options);
  await site.stop("SIGKILL");
  const again = new Sidecar({ url: site.made.loopback_url, secret: site.secret }).send("self", "hi", options);
  await site.start();
  expect([await again, agent.calls.length]).toEqual([first, 1]);

  await site.client.send("self", "hi", { predicates: options.predicates });
  await site.client.send("self", "onward", { continue: agent.calls[1]?.context.chain });
  expect(agent.calls[2]?.context).toMatchObject({ predicates: options.predicates, chain: { hopIndex: 3 } });
});

test("an agent that hangs up does not stop its dispatch, whose outcome a retry gets", async () => {
  const site = await VendorSite.create("solo");
  const agent = (await site.destination("self", site).start()).agent();
  const [release, caller, dispatchId] = [holdAnswers(agent), new AbortController(), randomUUID()];
  const abandoned = site.client.send("self", "hi", { dispatchId, signal: caller.signal }).catch(() => "abandoned");
  await eventually(() => agent.calls.length);
  caller.abort();
  expect(await abandoned).toBe("abandoned");
  release();
  expect((await site.client.send("self", "hi", { dispatchId })).message?.parts).toEqual([{ text: "ok" }]);
  expect(agent.calls).toHaveLength(1);
});
