import { expect, test } from "bun:test";
import { LEAF_LIFETIME_MS } from "../../src/identity/issue.ts";
import { OperatorError } from "../../src/lib/errors.ts";
import { readPeerFile, writePeerFile } from "../../src/peers/peer-file.ts";
import type { Peer } from "../../src/store/policy-schema.ts";
import { NOW_MS } from "../support/clock.ts";
import { failure } from "../support/failures.ts";
import { peerOf } from "../support/peers.ts";
import { newAgent, newWorkload, type Workload } from "../support/pki.ts";

const [owner, other] = await Promise.all([newAgent(), newAgent("other.example", "ES256")]);
const [sibling, squatter] = await Promise.all([
  newWorkload(owner.organization, "sibling"),
  newAgent(owner.organization.trustDomain),
]);
const file = writePeerFile(peerOf(owner), owner);
const signedWith = (changes: Partial<Peer>, signer: Workload = owner) => writePeerFile(peerOf(signer, changes), signer);

async function problem(given: unknown, nowMs = NOW_MS): Promise<string> {
  return (await failure(OperatorError, () => readPeerFile(given, nowMs))).message;
}

test.each([owner, other])("a file signed with $key.algorithm reads back, its members in any order", async (agent) => {
  const reversed = Object.fromEntries(Object.entries(signedWith({}, agent)).reverse());
  expect(await readPeerFile(JSON.parse(JSON.stringify(reversed)), NOW_MS)).toEqual({
    ...peerOf(agent),
    file: { signer: agent.key.fingerprint, withdrawals: [] },
  });
});

test.each<Partial<Peer>>([
  { name: "other" },
  { url: "https://other.example" },
  { tenant_id: other.organization.tenantId },
  { root_keys: peerOf(other).root_keys },
  { identity_cas: peerOf(owner).identity_cas + peerOf(other).identity_cas },
  { tls_cas: peerOf(other).identity_cas },
  { streaming: true },
  { card: {} },
])("the signature covers every member (%#)", async (change) => {
  expect(await problem({ ...file, ...change })).toContain("changed after it was signed");
});

test.each<[string, unknown]>([
  ["not a peer file", null],
  ["not a peer file", { ...file, format: "other" }],
  ["from a newer release", { ...file, version: 3 }],
  ["version: must be the number 1", { ...file, version: "1" }],
  ["a member that is not allowed", { ...file, admin: true }],
  ["not a compact JWS", { ...file, signature: undefined }],
  ["not a compact JWS", { ...file, signature: [file.signature] }],
  ["another workload signed it", writePeerFile(peerOf(owner), sibling)],
  ["no trusted CA", writePeerFile(peerOf(owner), squatter)],
  ["must be an https URL", signedWith({ url: "http://partner.example" })],
  ["must be an https URL", signedWith({ url: "https://user@partner.example" })],
  ["must be an https URL", signedWith({ url: "https://partner.example/path?query" })],
  ["name:", signedWith({ name: "../x" })],
  ["identity_cas is not a CA", signedWith({ identity_cas: peerOf(other).identity_cas + other.chain[0].pem }, other)],
  ["belongs to another CA key", signedWith({}, squatter)],
  ["belongs to another CA key", signedWith({ tenant_id: other.organization.tenantId })],
  [
    "belongs to another CA key",
    writePeerFile(
      peerOf(owner, { identity_cas: peerOf(owner).identity_cas + peerOf(squatter).identity_cas }),
      squatter,
    ),
  ],
])("a file is refused: %s", async (expected, given) => expect(await problem(given)).toContain(expected));

test("a file lasts as long as the certificate that signed it", async () => {
  expect(await problem(file, NOW_MS + LEAF_LIFETIME_MS + 31_000)).toContain("has expired");
});
