// An added agent is open only while it is needed. The sidecar runs in this process, so that hours can pass at once.
import { afterAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { signPairing } from "../../../src/client/pairing.ts";
import type { RegisteredAgent } from "../../../src/host/registered-agent.ts";
import { AddedAgent, bearer } from "../../support/added-agent.ts";
import { cleanUp } from "../../support/binary.ts";
import { AT_ONCE } from "../../support/hosted.ts";
import { InProcessSidecar } from "../../support/in-process.ts";
import { answered, asBytes, continuing, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { type AgentCall, post, Site } from "../../support/site.ts";

afterAll(cleanUp);

test("an agent opens at its first request, stays open while it has work, and loses nothing by closing", async () => {
  const site = await Site.init("first");
  await AddedAgent.worker(site, "desk");
  const key = bearer(await site.must("key", "create", "k", "--for", "desk", "--rate", "1/d"));
  expect(await site.must("check")).toContain("is valid");
  const sidecar = await InProcessSidecar.open(site);
  const entry = sidecar.host.agents.get("desk") as RegisteredAgent;
  const call = (body: unknown) => sidecar.receive("/agents/desk/a2a/v1", body, key);
  const isOpenAfter = async (minutes: number): Promise<boolean> => {
    sidecar.clock.advance(minutes * 60_000);
    await entry.rest();
    return entry.agent !== undefined;
  };
  expect(entry.agent).toBeUndefined();

  const { id } = (await call(sendMessage("hello", {}, AT_ONCE))).json.result.task;
  expect(await isOpenAfter(120)).toBe(true);
  await call(rpc("CancelTask", { id }));
  expect([await isOpenAfter(0.1), await isOpenAfter(1)]).toEqual([true, false]);
  expect(verdict(await call(sendMessage("again", {}, AT_ONCE)))).toBe("429 ERR_RATE_LIMITED");
  expect((await call(rpc("GetTask", { id }))).json.result.status.state).toBe("TASK_STATE_CANCELED");

  // A store that fails to open leaves no lock behind, so the agent comes back once it is repaired.
  expect(await isOpenAfter(1)).toBe(false);
  const file = site.path("state/agents/desk/working.sqlite");
  const good = await Bun.file(file).bytes();
  writeFileSync(file, "not a database, but long enough to be read as one".repeat(100));
  expect(verdict(await call(rpc("GetTask", { id })))).toBe("503 ERR_AGENT_UNAVAILABLE");
  writeFileSync(file, good);
  sidecar.clock.advance(1000);
  expect((await call(rpc("GetTask", { id }))).json.result.id).toBe(id);
});

test("an agent that was closed can still continue the authority of an earlier call", async () => {
  const site = await Site.init("first");
  const relay = await AddedAgent.to(site, "relay");
  const [firstAgent, relayAgent] = [site.agent(), relay.agent()];
  const sidecar = await InProcessSidecar.open(site);
  const entry = sidecar.host.agents.get("relay") as RegisteredAgent;
  expect(verdict(await sidecar.receive("/agents/relay/a2a/v1", sendMessage(), site.credentials(relay)))).toBe("200");
  sidecar.clock.advance(11_000);
  await entry.rest();
  expect(entry.agent).toBeUndefined();

  const received = relayAgent.calls[0] as AgentCall;
  const [path, body] = ["/agents/relay/v1/agent/a2a/dispatch", asBytes(continuing(received, "first"))];
  const covered = { "x-aac-envelope-schema": "aac.a2a.egress.v1" };
  const headers = signPairing(relay.secret, { path, headers: covered, body }, sidecar.clock.now());
  const request = new Request(site.made.loopback_url + path, post(body, headers));
  expect(verdict(await answered(sidecar.host.fetch("loopback", request, { timeout: () => {} })))).toBe("200");
  expect(firstAgent.calls[0]?.context.chain?.taskRef).toBe(received.context.chain?.taskRef);
});
