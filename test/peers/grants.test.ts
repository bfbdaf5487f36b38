import { expect, test } from "bun:test";
import { RuleIndex } from "../../src/authz/rules.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { setRule } from "../../src/peers/grants.ts";
import { parsePolicy } from "../../src/store/policy.ts";
import { ruleCovers } from "../../src/store/policy-agents.ts";
import { emptyPolicy, type RuleAction } from "../../src/store/policy-schema.ts";
import { peerOf } from "../support/peers.ts";
import { newAgent } from "../support/pki.ts";

const AGENTS = ["/", "a", "b", "c"];
const SUBJECT = "idp:acme/*";
const added_at = "2026-01-01T00:00:00.000Z";

test("after any series of changes, each agent has the last action and the last class that it was given", () => {
  let seed = 15;
  const below = (limit: number): number => {
    seed = (seed * 48_271) % 2_147_483_647;
    return seed % limit;
  };
  for (let round = 0; round < 300; round++) {
    const policy = emptyPolicy();
    for (const name of AGENTS.slice(1))
      policy.agents.push({ name, spiffe_id: `spiffe://example.org/${name}` as SpiffeId, added_at });
    const model = new Map<string, { action: RuleAction; className?: string }>();
    for (let step = 0; step < 8; step++) {
      const action = below(2) ? "allow" : "block";
      const chosen = AGENTS.filter(() => below(2));
      const agents = chosen.length > 0 ? chosen : undefined;
      const className = action === "allow" ? [undefined, "small", "large"][below(3)] : undefined;
      setRule(policy, SUBJECT, action, ["inbound"], { agents, className });
      for (const agent of agents ?? (action === "block" ? AGENTS : ["/"]))
        model.set(agent, { action, className: className ?? model.get(agent)?.className });

      const index = new RuleIndex(policy.rules, ruleCovers);
      const found = AGENTS.map((agent) => [index.lookup("inbound", SUBJECT, agent), index.classOf(SUBJECT, agent)]);
      expect(found).toEqual(AGENTS.map((agent) => [model.get(agent)?.action, model.get(agent)?.className]));
      expect(index.lookup("inbound", SUBJECT, "later")).not.toBe("allow");
    }
  }
});

test("reading a changed policy keeps the peers that did not change, and checks those that did", async () => {
  const peers = await Promise.all(
    ["x", "y", "z"].map(async (name) => ({ name, added_at, peer: peerOf(await newAgent()) })),
  );
  const earlier = { ...emptyPolicy(), peers };
  const stored = JSON.parse(JSON.stringify(earlier));
  stored.peers[1].peer.streaming = true;
  const { data } = parsePolicy(stored, earlier);
  expect(data).toEqual(stored);
  expect(data?.peers.map((entry, at) => entry === peers[at])).toEqual([true, false, true]);
  stored.peers[2].peer.url = "http://plain.example";
  expect(parsePolicy(stored, earlier).error?.issues[0]?.path).toEqual(["peers", 2, "peer", "url"]);
});
