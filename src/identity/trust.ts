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
  /** Tenants and trust domains that this source speaks for even while it has nothing for them. */
  reserved?: readonly string[];
  /** Those whose files cannot be read just now. They are not trusted meanwhile, but nobody has withdrawn them. */
  unreadable?: readonly string[];
}

/** Every tenant and trust domain that it speaks for. */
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

/** Whom we trust right now. Keys are looked up by tenant and CAs by trust domain, never pooled. */
export class Trust {
  /** Changes with the material, so that what was verified under the old can be dropped. */
  generation = 0;
  sources: readonly TrustSource[] = [];
  readonly #configured = new Map<string, TrustMaterial>();
  #peers: TrustMaterial = { rootKeys: [], authorities: [] };
  #rootKeys = new Map<string, RootKey[]>();
  #authorities = new Map<string, Authority[]>();

  /** Replaces what one configured source contributes. */
  set(source: string, material: TrustMaterial): void {
    this.#configured.set(source, material);
    this.#index();
  }

  /** Replaces what peer files contribute. They never add to a name that a configured source speaks for. */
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

  /** Whether this CA's key still speaks for the trust domain. Renewing its certificate changes nothing. */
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

  /** Every tenant and trust domain that a configured source speaks for. */
  configuredNames(): Set<string> {
    return new Set([...this.#configured.values()].flatMap(namesIn));
  }

  /** Whether no source and no peer file speaks for this name. */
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
    const configured = [...this.#configured.values()];
    const taken = this.configuredNames();
    const rootKeys = this.#peers.rootKeys.filter((entry) => !taken.has(entry.tenantId));
    const authorities = this.#peers.authorities.filter((entry) => !taken.has(entry.trustDomain));
    this.#rootKeys = Map.groupBy(
      [...configured.flatMap((material) => material.rootKeys), ...rootKeys],
      (entry) => entry.tenantId,
    );
    this.#authorities = Map.groupBy(
      [...configured.flatMap((material) => material.authorities), ...authorities],
      (entry) => entry.trustDomain,
    );
    this.generation++;
  }
}
