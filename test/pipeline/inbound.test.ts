// The inbound pipeline in process, with a clock that the tests move.
import { afterAll, describe, expect, test } from "bun:test";
import { POLICY_FRESH_MS } from "../../src/store/policy.ts";
import { cleanUp, eventually } from "../support/binary.ts";
import { InProcessSidecar } from "../support/in-process.ts";
import { sendMessage, verdict } from "../support/messages.ts";
import { REFUSE, withNative } from "../support/native.ts";
import { answerOk, holdAnswers, Site } from "../support/site.ts";

afterAll(cleanUp);
const alice = await Site.init("alice");

async function receiver(change: Parameters<Site["edit"]>[0] = () => {}) {
  const bob = withNative(await Site.init("bob")).edit(change);
  await bob.add(alice);
  const agent = bob.agent((call) => (call.json.current_arrival ? REFUSE : answerOk(call)));
  const sidecar = await InProcessSidecar.open(bob);
  const call = (path: string, body = sendMessage(), options = {}) =>
    sidecar.receive(path, body, alice.credentials(bob, { path, ...options }));
  return { bob, agent, sidecar, call };
}

describe.each(["/a2a/v1", "/v1/agent/receive"])("at %s", (path) => {
  test("a call without credentials, or from a blocked caller, never reaches the agent", async () => {
    const { bob, agent, sidecar, call } = await receiver();
    expect(verdict(await sidecar.receive(path, sendMessage(), {}))).toBe("401 ERR_MISSING_AAC_MACAROON");
    await bob.must("peer", "block", alice.id);
    sidecar.clock.advance(POLICY_FRESH_MS);
    expect(verdict(await call(path))).toBe("403 ERR_ACCESS_DENIED");
    expect(agent.calls).toEqual([]);
  });

  test("messages are counted, a refused one is not, and the window ends", async () => {
    const { agent, sidecar, call } = await receiver(({ access }) => (access.rate_limits = { total: "1/30s" }));
    expect((await call(path, "[")).code).toBeDefined();
    expect(verdict(await call(path))).toBe("200");
    expect(verdict(await call(path))).toBe("429 ERR_RATE_LIMITED");
    sidecar.clock.advance(30_000);
    expect(verdict(await call(path))).toBe("200");
    expect(agent.calls).toHaveLength(2);
  });

  test("an agent that never answers ends the call at its deadline, and that is audited", async () => {
    const { bob, agent, sidecar, call } = await receiver();
    holdAnswers(agent);
    const pending = call(path, sendMessage(), { validForMs: 3_600_000 });
    await eventually(() => agent.calls.length);
    expect(verdict(await sidecar.advanceUntil(pending, 5000))).toBe("504 ERR_AGENT_TIMEOUT");
    expect(bob.audit()).toContainEqual(
      expect.objectContaining({ event_type: "receive", failure_code: "ERR_AGENT_TIMEOUT" }),
    );
  });
});

test("a wait ends when the caller's authority expires", async () => {
  const { agent, sidecar, call } = await receiver();
  holdAnswers(agent);
  const pending = call("/a2a/v1", sendMessage(), { validForMs: 90_000 });
  await eventually(() => agent.calls.length);
  sidecar.clock.advance(91_000);
  expect(verdict(await pending)).toBe("403 ERR_TOKEN_EXPIRED");
});

test("copies of a message that arrive together reach the agent once, and count once", async () => {
  const { agent, call } = await receiver(({ access }) => (access.rate_limits = { total: "1/h" }));
  const message = sendMessage();
  const [first, second] = await Promise.all([call("/a2a/v1", message), call("/a2a/v1", message)]);
  expect([verdict(first), second.json]).toEqual(["200", first.json]);
  expect(agent.calls).toHaveLength(1);
});

test("a stop waits a minute for a call in progress, and then ends it", async () => {
  const { agent, sidecar, call } = await receiver();
  holdAnswers(agent);
  const pending = call("/a2a/v1");
  await eventually(() => agent.calls.length);
  const began = sidecar.clock.elapsed();
  await sidecar.advanceUntil(sidecar.host.stop(), 500);
  expect(verdict(await pending)).toBe("503 ERR_SHUTTING_DOWN");
  expect(sidecar.clock.elapsed() - began).toBeGreaterThanOrEqual(60_000);
});
