import type { Certificate } from "./certificate.ts";
import { derivedNames } from "./derived-names.ts";
import type { Key } from "./keys.ts";
import { isWithdrawnBy, type Withdrawal } from "./withdrawal.ts";

export interface RootKey {
  tenantId: string;
  keyId: string;
  key: Key;
  /** The trust domain of the peer file that brought it, if one did. */
  trustDomain?: string;
}

export interface Authority {
  trustDomain: string;
  certificate: Certificate;
  /** The tenant that published it, where the source says. */
  tenantId?: string;
}

export interface TrustMaterial {
  rootKeys: readonly RootKey[];
  authorities: readonly Authority[];
  /** Tenants and trust domains that belong to this source even while it has no keys for them. */
  reserved?: readonly string[];
  /** Names whose files cannot be read just now. They are not trusted meanwhile, but do not count as withdrawn. */
  unreadable?: readonly string[];
}

export const NO_TRUST: TrustMaterial = { rootKeys: [], authorities: [] };

/** The root keys and CAs of several sources together. */
export function mergeTrust(all: readonly TrustMaterial[]): TrustMaterial {
  return { rootKeys: all.flatMap((one) => one.rootKeys), authorities: all.flatMap((one) => one.authorities) };
}

/** Every tenant and trust domain that the material covers. */
export function namesIn({ rootKeys, authorities, reserved = [], unreadable = [] }: TrustMaterial): string[] {
  return [
    ...rootKeys.map((entry) => entry.tenantId),
    ...authorities.map((entry) => entry.trustDomain),
    ...reserved,
    ...unreadable,
  ];
}

/** Keeps one part of a `Trust` current. */
export interface TrustSource {
  /** Called when a tenant's key or a trust domain's CA was not found. The lookup is repeated when it resolves. */
  refreshFor?(tenantOrDomain: string): Promise<void>;
  stop(): void;
}

/** The root keys and CAs that are trusted now. Keys are looked up by tenant and CAs by trust domain, never pooled. */
export class Trust {
  /** Increases whenever the material changes, so that cached verification results can be dropped. */
  generation = 0;
  sources: readonly TrustSource[] = [];
  readonly #configured = new Map<string, TrustMaterial>();
  #peers = NO_TRUST;
  #withdrawals: readonly Withdrawal[] = [];
  /** The withdrawals of the CAs that are trusted now, by trust domain. */
  #inForce = new Map<string, Withdrawal[]>();
  #inForceByTenant = new Map<string, Withdrawal[]>();
  #withdrawnKeys = new Map<string, Set<string>>();
  #rootKeys = new Map<string, RootKey[]>();
  #authorities = new Map<string, Authority[]>();

  /** Replaces what one configured source contributes. */
  set(source: string, material: TrustMaterial): void {
    this.#configured.set(source, material);
    this.#index();
  }

  /** Replaces what peer files contribute. They cannot add keys to a name that a configured source covers. */
  setPeers(material: TrustMaterial): void {
    this.#peers = material;
    this.#index();
  }

  /** Replaces the withdrawals that are known. Each counts only while the CA that made it is trusted. */
  setWithdrawals(withdrawals: readonly Withdrawal[] = []): void {
    if (Bun.deepEquals(withdrawals, this.#withdrawals)) return;
    this.#withdrawals = withdrawals;
    this.#index();
  }

  withdrawals(trustDomain: string): readonly Withdrawal[] {
    return this.#inForce.get(trustDomain) ?? [];
  }

  /**
   * The fingerprints of a tenant's former root keys that were withdrawn. Anyone can list a public key, so one that is
   * still trusted, or whose source cannot be read just now, does not count.
   */
  withdrawnRootKeys(tenantId: string): string[] {
    const listed = this.#inForceByTenant.get(tenantId)?.flatMap((one) => one.keys);
    if (!listed || this.isUnreadable(tenantId)) return [];
    const trusted = new Set(this.rootKeys(tenantId).map(({ key }) => key.fingerprint));
    return listed.filter((fingerprint) => !trusted.has(fingerprint));
  }

  /** Whether a CA of the trust domain has withdrawn this key, whatever certificate it has. */
  isWithdrawn(trustDomain: string, key: Pick<Key, "fingerprint"> | undefined): boolean {
    const withdrawn = this.#withdrawnKeys.get(trustDomain);
    return withdrawn !== undefined && key !== undefined && withdrawn.has(key.fingerprint);
  }

  /** What the configured sources alone say now. */
  withoutPeers(): Trust {
    const trust = new Trust();
    for (const [source, material] of this.#configured) trust.set(source, material);
    return trust;
  }

  rootKey(tenantId: string, keyId: string): Key | undefined {
    return this.rootKeys(tenantId).find((entry) => entry.keyId === keyId)?.key;
  }

  rootKeys(tenantId: string): readonly RootKey[] {
    return this.#rootKeys.get(tenantId) ?? [];
  }

  authorities(trustDomain: string): Certificate[] {
    return (this.#authorities.get(trustDomain) ?? []).map((entry) => entry.certificate);
  }

  /** Whether this id still names this key. */
  hasRootKey(tenantId: string, keyId: string, key: Key | undefined): boolean {
    const current = this.rootKey(tenantId, keyId);
    return key !== undefined && (current === key || current?.object.equals(key.object) === true);
  }

  /** Whether this CA's key is still trusted for the trust domain, even under a renewed certificate. */
  hasAuthority(trustDomain: string, anchor: Certificate | undefined): boolean {
    const publicKey = anchor?.publicKey;
    if (!publicKey) return false;
    return this.authorities(trustDomain).some((ca) => ca === anchor || ca.publicKey?.equals(publicKey));
  }

  /** The tenant that a trust domain belongs to, if its sources name exactly one. */
  tenantOf(trustDomain: string): string | undefined {
    const entries = this.#authorities.get(trustDomain) ?? [];
    const first = entries.find((entry) => entry.tenantId !== undefined)?.tenantId;
    return entries.every(({ tenantId = first }) => tenantId === first) ? first : undefined;
  }

  /** Every tenant and trust domain that a configured source covers. */
  configuredNames(): Set<string> {
    return new Set([...this.#configured.values()].flatMap(namesIn));
  }

  /** Whether no configured source and no peer file covers this name. */
  isUnknown(tenantOrDomain: string): boolean {
    const isHeld = this.#rootKeys.has(tenantOrDomain) || this.#authorities.has(tenantOrDomain);
    return !isHeld && !this.configuredNames().has(tenantOrDomain);
  }

  isUnreadable(tenantOrDomain: string): boolean {
    return [...this.#configured.values()].some(({ unreadable }) => unreadable?.includes(tenantOrDomain));
  }

  async refreshFor(tenantOrDomain: string): Promise<void> {
    await Promise.all(this.sources.map((source) => source.refreshFor?.(tenantOrDomain)));
  }

  #index(): void {
    const taken = this.configuredNames();
    const fromPeers = {
      rootKeys: this.#peers.rootKeys.filter((entry) => !taken.has(entry.tenantId)),
      authorities: this.#peers.authorities.filter((entry) => !taken.has(entry.trustDomain)),
    };
    const { rootKeys, authorities } = mergeTrust([...this.#configured.values(), fromPeers]);
    this.#authorities = Map.groupBy(authorities, (entry) => entry.trustDomain);
    const inForce = this.#withdrawals.filter((one) => isWithdrawnBy(one, this.authorities(one.trust_domain)));
    this.#inForce = Map.groupBy(inForce, (one) => one.trust_domain);
    this.#withdrawnKeys = new Map(
      [...this.#inForce].map(([domain, all]) => [domain, new Set(all.flatMap((one) => one.keys))]),
    );
    this.#inForceByTenant = Map.groupBy(inForce, (one) => one.tenant_id);
    const isWithdrawn = (entry: RootKey): boolean =>
      (this.#inForceByTenant.get(entry.tenantId) ?? []).some(
        ({ trust_domain: domain }) => this.#ownsRootKey(domain, entry) && this.isWithdrawn(domain, entry.key),
      );
    const current = rootKeys.filter((entry) => !isWithdrawn(entry));
    this.#rootKeys = Map.groupBy(current, (entry) => entry.tenantId);
    this.generation++;
  }

  /**
   * Whether a trust domain's CAs may withdraw this root key. Root keys and tenant ids are public, so anyone can list
   * them. The key must have come with that domain's peer file, or something else must tie the tenant to the domain.
   */
  #ownsRootKey(trustDomain: string, entry: RootKey): boolean {
    if (entry.trustDomain === trustDomain) return true;
    const isPublishedByTenant =
      this.configuredNames().has(trustDomain) && this.tenantOf(trustDomain) === entry.tenantId;
    const derivesTenant = ({ publicKey }: Certificate): boolean =>
      publicKey !== undefined && Bun.deepEquals(derivedNames(publicKey), { trustDomain, tenantId: entry.tenantId });
    return isPublishedByTenant || this.authorities(trustDomain).some(derivesTenant);
  }
}
