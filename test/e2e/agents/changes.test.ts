// A command about one peer or one agent gives nobody more than it says.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { mkdirSync } from "node:fs";
import { AddedAgent } from "../../support/added-agent.ts";
import { cleanUp } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

let site: Site;
let a: AddedAgent;
let b: AddedAgent;

beforeAll(async () => {
  site = await Site.init("first");
  [a, b] = [await AddedAgent.to(site, "a"), await AddedAgent.to(site, "b")];
});
afterAll(cleanUp);

async function peerFile(from: Site): Promise<string> {
  await Bun.write(from.path("peer.json"), await from.must("peer", "export"));
  return from.path("peer.json");
}

/** Whether the peer may call the agent, and whether the agent may call the peer. */
async function access(agent: string, peer: string): Promise<boolean[]> {
  const { peers } = JSON.parse(await site.must("peer", "list", "--as", agent, "--json"));
  const { inbound, outbound } = peers.find((one: Json) => one.name === peer);
  return [inbound.allowed, outbound.allowed];
}

test("a peer's newer file opens no direction, and another identity under its name needs --for", async () => {
  const file = await peerFile(await Site.init("partner"));
  await site.must("peer", "add", file, "--direction", "both", "--for", "a");
  await site.must("peer", "allow", "partner", "--for", "b", "--direction", "outbound");
  await site.must("peer", "add", file, "--name", "partner", "--replace");
  expect([await access("a", "partner"), await access("b", "partner")]).toEqual([
    [true, true],
    [false, true],
  ]);
  const other = await peerFile(await Site.init("other"));
  expect((await site.cli("peer", "add", other, "--name", "partner", "--replace")).stderr).toContain("--for");
});

test("a rule about a destination's name is about the peer that the rule's own agents call by it", async () => {
  for (const agent of [a, b]) {
    const supplier = {
      url: "https://127.0.0.1:1/a2a/v1",
      audience_pattern: `spiffe://for-${agent.name}.example/x`,
      valid_for: "5m",
    };
    agent.edit((config) => Object.assign(config, { destinations: { supplier } }));
  }
  expect(await site.must("peer", "allow", "supplier", "--for", "b")).toEndWith("spiffe://for-b.example/x");
  expect(await access("b", "supplier")).toEqual([true, true]);
  expect((await site.cli("peer", "block", "supplier")).stderr).toContain("call different peers supplier");
  await site.must("peer", "block", "supplier", "--for", "b");
  expect(await access("b", "supplier")).toEqual([false, false]);
});

test("removing an agent revokes the invitations that include it, and takes it off the list of keys", async () => {
  await AddedAgent.to(site, "brief");
  await site.must("key", "create", "k", "--for", "a,brief");
  for (const agents of ["a,brief", "a"]) await site.must("invite", "create", "--for", agents);
  expect((await site.cli("agent", "remove", "brief")).stderr).toContain("now revoked");
  expect((await site.must("invite", "list")).match(/revoked|pending/g)?.sort()).toEqual(["pending", "revoked"]);
  expect(await site.must("key", "list")).not.toContain("brief");
});

test("a new agent does not get state that an earlier one left, even if the policy has forgotten that one", async () => {
  mkdirSync(site.path("state/agents/earlier"), { recursive: true });
  expect((await site.cli("agent", "add", "earlier")).stderr).toContain("earlier agent's tasks");
});
