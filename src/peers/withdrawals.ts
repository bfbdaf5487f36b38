import { parseCertificates } from "../identity/certificate.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { isWithdrawnBy, MAX_WITHDRAWN_KEYS, verifyWithdrawal, type Withdrawal } from "../identity/withdrawal.ts";
import { OperatorError } from "../lib/errors.ts";
import type { Peer, Policy } from "../store/policy-schema.ts";

/** The withdrawals in a peer file. Throws unless the peer's own CA signed each, for the peer's own names. */
export async function verifyWithdrawals(peer: Peer, signed: readonly string[]): Promise<Withdrawal[]> {
  const cas = parseCertificates(peer.identity_cas);
  const withdrawals = await Promise.all(signed.map((one) => verifyWithdrawal(one, cas)));
  const trustDomain = trustDomainOf(peer.spiffe_id);
  if (withdrawals.some((one) => one.trust_domain !== trustDomain || one.tenant_id !== peer.tenant_id)) {
    throw new Error("it is for another organization");
  }
  return withdrawals;
}

/**
 * Adds the keys to those that the same CA withdrew before, and gives that entry of the policy. Nothing ever removes a
 * key from there, so neither an older peer file nor `peer remove` can undo a withdrawal.
 */
export function recordWithdrawal(policy: Policy, { trust_domain, tenant_id, ca, keys }: Withdrawal): Withdrawal {
  policy.withdrawals ??= [];
  let entry = policy.withdrawals.find(
    (one) => one.trust_domain === trust_domain && one.tenant_id === tenant_id && one.ca === ca,
  );
  if (!entry) {
    entry = { trust_domain, tenant_id, ca, keys: [] };
    policy.withdrawals.push(entry);
  }
  entry.keys = [...new Set([...entry.keys, ...keys])];
  if (entry.keys.length > MAX_WITHDRAWN_KEYS) {
    throw new OperatorError(`One CA can withdraw at most ${MAX_WITHDRAWN_KEYS} keys. ${trust_domain} needs a new CA.`);
  }
  return entry;
}

/** The keys that each peer's CAs have withdrawn, by trust domain. */
export function withdrawnByPeers({ peers, withdrawals = [] }: Policy): Map<string, string[]> {
  const byDomain = Map.groupBy(peers, ({ peer }) => trustDomainOf(peer.spiffe_id));
  const keys = new Map<string, string[]>();
  for (const withdrawal of withdrawals) {
    const domain = withdrawal.trust_domain;
    const bundles = new Set(byDomain.get(domain)?.map(({ peer }) => peer.identity_cas));
    if (!isWithdrawnBy(withdrawal, [...bundles].flatMap(parseCertificates))) continue;
    keys.set(domain, [...(keys.get(domain) ?? []), ...withdrawal.keys]);
  }
  return keys;
}
