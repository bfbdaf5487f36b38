import type { Certificate } from "./certificate.ts";
import type { Key } from "./keys.ts";

export interface RootKey {
  tenantId: string;
  keyId: string;
  key: Key;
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
    this.#rootKeys = Map.groupBy(rootKeys, (entry) => entry.tenantId);
    this.#authorities = Map.groupBy(authorities, (entry) => entry.trustDomain);
    this.generation++;
  }
}
