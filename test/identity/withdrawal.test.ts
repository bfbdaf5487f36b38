import { expect, test } from "bun:test";
import { ReceiptSigner, ReceiptVerifier } from "../../src/authority/terminal-attestation.ts";
import { Trust } from "../../src/identity/trust.ts";
import { fingerprintOf, type Withdrawal } from "../../src/identity/withdrawal.ts";
import { trustOf } from "../../src/peers/peer-file.ts";
import { directChain, presentedBy, sealBy, verifierFor, withHops } from "../support/chains.ts";
import { NOW_MS, NOW_SECONDS } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { peerOf } from "../support/peers.ts";
import { KEY_ID, newAgent, trusting, type Workload } from "../support/pki.ts";

const [a, relay, receiver, impostor, derived] = await Promise.all([
  newAgent("a.example"),
  newAgent("relay.example"),
  newAgent("receiver.example"),
  newAgent("a.example"),
  newAgent(),
]);

/** A withdrawal of all of `owner`'s keys by the CA of `by`. */
function withdrawalOf(owner: Workload, { organization: by }: Workload = owner): Withdrawal {
  const { tenantId, rootKey } = owner.organization;
  const keys = [owner.key.fingerprint, rootKey.fingerprint];
  return { trust_domain: by.trustDomain, tenant_id: tenantId, ca: fingerprintOf(by.ca.key), keys };
}

test("a seal and a receipt of a withdrawn key are refused, even after the key was accepted", async () => {
  const trust = trusting([a, relay]);
  const [verifier, receipts] = [verifierFor(receiver, trust), new ReceiptVerifier(trust, () => undefined)];
  const token = withHops(directChain(a, relay), [relay, receiver]);
  const arrives = () => verifier.verify(presentedBy(relay, token, sealBy(a, token, 2)));
  const settlement = { settlementId: "s", summary: undefined };
  const receipt = new ReceiptSigner(a, a.organization.tenantId).sign(settlement, "root", undefined, NOW_SECONDS);
  expect([(await arrives()).provenance, (await receipts.open(receipt, NOW_MS)).signer]).toEqual(["sealed", a.id]);

  trust.setWithdrawals([{ ...withdrawalOf(a), keys: [a.key.fingerprint] }]);
  expect(await refusal(arrives)).toMatch(/^ERR_CHAIN_INVALID: .*withdrawn/);
  await expect(receipts.open(receipt, NOW_MS)).rejects.toThrow("withdrawn");
});

test("a withdrawal counts only while its CA is trusted for the trust domain", () => {
  const trust = trusting([a, impostor]);
  trust.setWithdrawals([withdrawalOf(a, impostor)]);
  expect(trust.isWithdrawn("a.example", a.key)).toBe(true);
  expect(trusting([a], trust).isWithdrawn("a.example", a.key)).toBe(false);
});

test.each([
  ["its own peer file's CA", a, a, "peer file", false],
  ["the CA from which its tenant id derives", derived, derived, "folder", false],
  ["a CA that nothing ties to its tenant", a, a, "folder", true],
  ["another trusted CA that names its tenant", a, relay, "peer file", true],
])("a root key that is withdrawn by %s", (_, owner, by, source, staysTrusted) => {
  const trust = new Trust();
  const { rootKeys, authorities } = trustOf(peerOf(owner));
  const inFolder = [...authorities, ...trustOf(peerOf(relay)).authorities].map((ca) => ({
    ...ca,
    tenantId: undefined,
  }));
  const folderKeys = source === "folder" ? rootKeys.map((key) => ({ ...key, trustDomain: undefined })) : [];
  trust.set("folder", { rootKeys: folderKeys, authorities: inFolder });
  if (source === "peer file") trust.setPeers({ rootKeys, authorities });
  trust.setWithdrawals([withdrawalOf(owner, by)]);
  expect(trust.rootKey(owner.organization.tenantId, KEY_ID) !== undefined).toBe(staysTrusted);
});
