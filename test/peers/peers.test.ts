import { describe, expect, test } from "bun:test";
import { setRule } from "../../src/peers/grants.ts";
import { addPeer, type Configured, peersTrust, removePeer } from "../../src/peers/peers.ts";
import { emptyPolicy, type Peer, type Policy } from "../../src/store/policy-schema.ts";
import { NOW_MS } from "../support/clock.ts";
import { configuredAs, peerOf } from "../support/peers.ts";
import { newAgent, newWorkload, trusting } from "../support/pki.ts";

const [self, partner, derived, stranger, asPartner, asUs] = await Promise.all([
  newAgent("us.example"),
  newAgent("partner.example"),
  newAgent(),
  newAgent("stranger.example"),
  newAgent("partner.example"),
  newAgent("us.example"),
]);
const sibling = await newWorkload(partner.organization, "sibling");
const { tenantId } = partner.organization;

function add(policy: Policy, name: string, peer: Peer, replace = false, changes: Partial<Configured> = {}): Policy {
  addPeer(policy, configuredAs(self, changes), peer, { name, replace, nowMs: NOW_MS, direction: "both" });
  return policy;
}

const withPartner = (): Policy => add(emptyPolicy(), "partner", peerOf(partner));
const rulesOf = ({ rules }: Policy): string[] => rules.map((rule) => `${rule.action} ${rule.direction} ${rule.peer}`);
const domainsOf = ({ peers }: Policy): string[] => peersTrust(peers).authorities.map((one) => one.trustDomain);

test("adding gives trust and allows both ways; removing withdraws what no other peer shares", () => {
  const policy = add(withPartner(), "sibling", peerOf(sibling));
  removePeer(policy, "partner");
  expect(rulesOf(policy)).toEqual([`allow outbound ${sibling.id}`, `allow inbound ${sibling.id}`]);
  expect(domainsOf(policy)).toEqual(["partner.example"]);
  removePeer(policy, "sibling");
  expect(policy).toEqual(emptyPolicy());
  expect(() => removePeer(policy, "sibling")).toThrow("no such peer");
});

test("replacing or removing a peer lifts no block", () => {
  const policy = withPartner();
  setRule(policy, partner.id, "block", ["inbound"]);
  add(policy, "partner", peerOf(asPartner), true);
  expect(rulesOf(policy).sort()).toEqual([`allow outbound ${partner.id}`, `block inbound ${partner.id}`]);
  expect(policy.peers.map(({ peer }) => peer)).toEqual([peerOf(asPartner)]);
  removePeer(policy, "partner");
  expect(rulesOf(policy)).toEqual([`block inbound ${partner.id}`]);
});

test("a name or an agent is taken only once", () => {
  expect(() => add(withPartner(), "partner", peerOf(stranger))).toThrow("pass --name partner --replace");
  expect(() => add(withPartner(), "again", peerOf(partner))).toThrow("already the peer partner");
  const destinations = new Set(["bank"]);
  expect(() => add(emptyPolicy(), "bank", peerOf(stranger), true, { destinations })).toThrow("configuration file");
});

describe("a newcomer cannot pass as", async () => {
  const impostor = await newWorkload(asPartner.organization, "other");
  const claims: [string, Peer][] = [
    ["its trust domain", peerOf(impostor)],
    ["its tenant", peerOf(stranger, { tenant_id: tenantId })],
    ["its tenant, with no keys", peerOf(stranger, { tenant_id: tenantId, root_keys: [] })],
    [
      "its tenant, with its public keys",
      peerOf(stranger, { tenant_id: tenantId, root_keys: peerOf(partner).root_keys }),
    ],
    ["one more root key", peerOf(sibling, { root_keys: peerOf(stranger).root_keys })],
  ];

  test.each(claims)("a peer or a configured organization by claiming %s", (_, peer) => {
    expect(() => add(withPartner(), "new", peer)).toThrow("is already trusted");
    expect(() => add(withPartner(), "new", peer, true)).toThrow("is already trusted");
    expect(() => add(emptyPolicy(), "new", peer, true, { trust: trusting([self, partner]) })).toThrow(
      "already trusted",
    );
  });

  test("us", () => {
    for (const peer of [peerOf(asUs), peerOf(stranger, { tenant_id: self.organization.tenantId })]) {
      expect(() => add(emptyPolicy(), "new", peer)).toThrow("already trusted with other keys");
      expect(() => add(emptyPolicy(), "new", peer, true, { trust: trusting([]) })).toThrow("already named");
    }
  });

  test.each([partner.id, "spiffe://partner.example/*", `tenant:${tenantId}`])("%s, once that is named", (subject) => {
    expect(() => add(emptyPolicy(), "new", peerOf(partner), false, { mentions: [subject] })).toThrow("already named");
    const policy = emptyPolicy();
    setRule(policy, subject, "allow", ["inbound"]);
    expect(() => add(policy, "new", peerOf(partner))).toThrow("already named");
  });

  test("a name that a trust source has reserved", () => {
    const trust = trusting([self]);
    trust.set("polled", { rootKeys: [], authorities: [], reserved: ["partner.example"] });
    expect(() => add(emptyPolicy(), "new", peerOf(partner), false, { trust })).toThrow("already named");
  });

  test("a second tenant of a peer's trust domain", () => {
    const peer = peerOf(sibling, { tenant_id: stranger.organization.tenantId });
    expect(() => add(withPartner(), "new", peer)).toThrow("belongs to the tenant of peer partner");
  });

  test("a peer whose sibling stays, by replacing it", () => {
    const policy = add(withPartner(), "sibling", peerOf(sibling));
    expect(() => add(policy, "partner", peerOf(asPartner), true)).toThrow("already trusted with other keys");
  });
});

test("a named organization can be added if its names derive from its CA key, or its keys are the known ones", () => {
  const policy = add(emptyPolicy(), "derived", peerOf(derived), false, { mentions: [derived.id] });
  add(policy, "partner", peerOf(partner), false, { trust: trusting([self, partner]) });
  expect(domainsOf(policy)).toEqual([derived.organization.trustDomain, "partner.example"]);
});
