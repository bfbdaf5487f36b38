import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import {
  dispatchOf,
  forward,
  nativeCredentials,
  obey,
  REFUSE,
  receive,
  SETTLE,
  startChain,
  withNative,
} from "../../support/native.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";

let a: Site;
let b: Site;
let c: Site;
let last: MockAgent;

beforeAll(async () => {
  [a, b, c] = await Promise.all([Site.init("a"), Site.init("b"), Site.init("c")]);
  await connect(a, b);
  await connect(b, c);
  await c.add(a);
  for (const site of [a, b, c]) last = withNative(site).agent(obey);
  await Promise.all([a.start(), b.start(), c.start()]);
});
beforeEach(() => {
  last.calls = [];
});
afterAll(cleanUp);

const relayed = async (): Promise<Json> => dispatchOf(b, await startChain(a, forward("b", forward("c"))));

test("peer files give a native destination, and the tenant that its receipts must name", async () => {
  expect(await relayed()).toMatchObject({ result: "success", terminal_attestation_verification: "verified" });
});

test("a block refuses the peer's deliveries, and those of chains that it started", async () => {
  await c.must("peer", "block", "a");
  const direct = await receive(c, { decide: SETTLE }, nativeCredentials(a, c));
  expect([direct.status, direct.code, direct.json.error.detail]).toEqual([403, "ERR_ACCESS_DENIED", "worker"]);
  expect((await relayed()).failure_detail).toContain("403 ERR_ACCESS_DENIED");
  expect(last.calls).toEqual([]);
  await c.must("peer", "allow", "a");
});

test("nothing is signed for a destination that is blocked", async () => {
  await b.must("peer", "block", "c");
  const event = await relayed();
  expect([event.failure_code, event.token_id, last.calls]).toEqual(["ERR_ACCESS_DENIED", undefined, []]);
  await b.must("peer", "allow", "c");
});

test("a suspended sidecar neither starts nor receives", async () => {
  await c.must("suspend");
  const answers = [await startChain(c, SETTLE), await receive(c, { decide: SETTLE }, nativeCredentials(b, c))];
  expect([answers.map(({ code }) => code), last.calls]).toEqual([["ERR_ACCESS_DENIED", "ERR_ACCESS_DENIED"], []]);
  await c.must("resume");
});

test("rate limits count deliveries", async () => {
  c.edit((config) => {
    config.access.rate_limits = { per_caller: "1/d" };
  }).process?.kill("SIGHUP");
  await eventually(() => c.log.includes("the configuration was reloaded"));
  await receive(c, { decide: REFUSE }, nativeCredentials(b, c));
  const second = await receive(c, { decide: REFUSE }, nativeCredentials(b, c));
  expect([second.status, second.code, last.calls.length]).toEqual([429, "ERR_RATE_LIMITED", 1]);
});
