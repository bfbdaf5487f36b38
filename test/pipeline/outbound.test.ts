// The outbound pipeline in process, with a clock that the tests move.
import { afterAll, expect, test } from "bun:test";
import { POLICY_FRESH_MS } from "../../src/store/policy.ts";
import { cleanUp, eventually } from "../support/binary.ts";
import { InProcessSidecar } from "../support/in-process.ts";
import { agentMessage, envelope, resultFor, verdict } from "../support/messages.ts";
import { MockPeer } from "../support/mock-peer.ts";
import { Site } from "../support/site.ts";

afterAll(cleanUp);
const BOB = "spiffe://bob.example/agents/bob";

async function sender() {
  const peer = new MockPeer(({ text }) => resultFor(JSON.parse(text), { message: agentMessage("ok") }));
  const alice = (await Site.init("alice")).edit((config) => {
    config.destinations = { bob: { url: `${peer.url}/a2a/v1`, audience_pattern: BOB, valid_for: "1h" } };
  });
  await alice.must("peer", "allow", BOB);
  return { alice, peer, sidecar: await InProcessSidecar.open(alice) };
}

test("a dispatch id is sent once within its retention, and is free after it", async () => {
  const { peer, sidecar } = await sender();
  const sent = envelope("bob");
  const first = await sidecar.dispatch(sent);
  sidecar.clock.advance(86_399_000);
  expect([verdict(first), (await sidecar.dispatch(sent)).text, peer.requests.length]).toEqual(["200", first.text, 1]);
  sidecar.clock.advance(1000);
  await sidecar.dispatch(sent);
  expect(peer.requests).toHaveLength(2);
});

test("after a block, an earlier outcome is still returned, and a new dispatch uses up no id", async () => {
  const { alice, peer, sidecar } = await sender();
  const [earlier, later] = [envelope("bob"), envelope("bob")];
  const first = await sidecar.dispatch(earlier);
  const decide = (action: string) => alice.must("peer", action, BOB).then(() => sidecar.clock.advance(POLICY_FRESH_MS));
  await decide("block");
  expect((await sidecar.dispatch(earlier)).text).toBe(first.text);
  expect(verdict(await sidecar.dispatch(later))).toBe("403 ERR_ACCESS_DENIED");
  expect(peer.requests).toHaveLength(1);
  await decide("allow");
  expect(verdict(await sidecar.dispatch(later))).toBe("200");
});

test("a peer that never answers gives a timeout, which is retained", async () => {
  const { alice, peer, sidecar } = await sender();
  peer.behaviour = () => new Promise(() => {});
  const sent = envelope("bob");
  const pending = sidecar.dispatch(sent);
  await eventually(() => peer.requests.length);
  expect(verdict(await sidecar.dispatch(sent))).toBe("409 ERR_EGRESS_DISPATCH_IN_PROGRESS");
  sidecar.clock.advance(600_000);
  expect(verdict(await pending)).toBe("504 ERR_A2A_DISPATCH_TIMEOUT");
  expect((await sidecar.dispatch(sent)).text).toBe((await pending).text);
  expect(peer.requests).toHaveLength(1);
  expect(alice.audit().filter((event) => event.event_type === "dispatch")).toMatchObject([{ result: "failure" }]);
});
