import type { KeyObject } from "node:crypto";
import type { Config } from "../../config/load.ts";
import { TrustSources } from "../../host/trust-sources.ts";
import { HttpClient } from "../../http/client.ts";
import { Key } from "../../identity/keys.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import { fingerprintOf, signWithdrawal } from "../../identity/withdrawal.ts";
import { systemClock } from "../../lib/clock.ts";
import { OperatorError } from "../../lib/errors.ts";
import { recordWithdrawal } from "../../peers/withdrawals.ts";
import type { Policy } from "../../store/policy-schema.ts";
import { Log } from "../../telemetry/log.ts";
import { type RetiredKey, retiredKeys } from "./retired-keys.ts";
import type { Rotation } from "./rotation.ts";

/**
 * The key that can sign this site's withdrawals. Throws unless it belongs to a CA of the site's trust domain, because
 * peers would accept no other.
 */
export async function withdrawingKey({ site, caKey }: Rotation): Promise<KeyObject> {
  const { state_dir: stateDir } = site.sidecar;
  if (!stateDir) throw new OperatorError("A withdrawal is kept in sidecar.state_dir. Set it, and restart the sidecar.");
  const key = new Key(caKey());
  const log = new Log("error", systemClock);
  const sources = new TrustSources({ http: new HttpClient(), log, clock: systemClock });
  sources.configure(site);
  await sources.fetched();
  sources.stop();
  const domain = trustDomainOf(site.agent.spiffe_id);
  if (
    !sources.trust
      .authorities(domain)
      .some(({ publicKey }) => publicKey && fingerprintOf(publicKey) === key.fingerprint)
  ) {
    throw new OperatorError(
      `Only a CA of ${domain} can withdraw a key, and that CA key is not one. Name one with --ca-key. Without one, replace the key without --leaked, and have each peer remove the old one from its trust.`,
    );
  }
  return key.object;
}

/** The fingerprints of every key of this kind that `rotate` has replaced. Nobody knows since when a thief has had one. */
export function leakedKeys(kind: RetiredKey["kind"], { site, agents }: Rotation): string[] {
  const ids = new Set<string>(agents.map(({ agent }) => agent.spiffe_id));
  return retiredKeys(site)
    .filter((key) => key.kind === kind && (key.agent === undefined || ids.has(key.agent)))
    .map(({ fingerprint }) => fingerprint);
}

/** Adds the keys to our own withdrawal, which this sidecar enforces too, and which each later peer file carries. */
export function withdraw(policy: Policy, { agent, tenant }: Config, keys: string[], caKey: KeyObject): void {
  const names = { trust_domain: trustDomainOf(agent.spiffe_id), tenant_id: tenant.id };
  const entry = recordWithdrawal(policy, { ...names, ca: fingerprintOf(caKey), keys });
  entry.signed = signWithdrawal(entry, caKey);
}
