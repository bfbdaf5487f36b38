import type { Grant } from "../authority/grant.ts";
import type { Human } from "../authority/issuer.ts";
import { providerCaller, subjectsCovering } from "../identity/provider-names.ts";
import { type SpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";
import { Refusal } from "../lib/errors.ts";
import type { Destination } from "../peers/destination.ts";
import { isClosedFor } from "../peers/directions.ts";
import type { TaskSenders } from "../store/ownership.ts";
import { FIRST_AGENT, isFor } from "../store/policy-agents.ts";
import type { ApiKey, Direction, Policy, RuleAction } from "../store/policy-schema.ts";
import { decide, type FilterMode, type Verdict } from "./decide.ts";
import { secretExpiry } from "./key-secrets.ts";
import { PolicyIndex } from "./policy-index.ts";
import { issuerId, KeyWithdrawn, type Principal, splitOwner } from "./principal.ts";
import { type Rule, RuleIndex, stricter } from "./rules.ts";
import { partiesOf, SEALED_BY } from "./task-senders.ts";

export interface AccessSettings {
  filterMode: FilterMode;
  discoverable: boolean;
  allowPublicEgress: boolean;
  /** With `rules`, an agent of our own trust domain needs an allow rule too. */
  sameOrganization: "allow" | "rules";
  rules: readonly Rule[];
  requireVerifiedHuman?: boolean;
  providers?: readonly { name: string; issuer: string }[];
}

/** Without an `access` block, everyone who is trusted is admitted. */
export const OPEN_ACCESS: AccessSettings = {
  filterMode: "blacklist",
  discoverable: false,
  allowPublicEgress: false,
  sameOrganization: "allow",
  rules: [],
};

/** The other end of a call, as rules name it. */
export interface Party {
  /** A SPIFFE ID, `key:NAME`, `idp:NAME/SUB` or `destination:NAME`. */
  name: string;
  /** Other subjects that a rule may name it by. */
  aliases?: readonly string[];
  sameOrganization: boolean;
  /** A key is allowed by having been created. */
  allowed?: boolean;
  isPublic?: boolean;
  /** A peer that was added only for other agents of the site. No filter mode admits it here without a rule. */
  isForOthers?: boolean;
  /** Only an allow rule admits it, however open the other settings are. */
  needsRule?: boolean;
}

function denied(side: "requester" | "worker"): Refusal {
  return new Refusal("ERR_ACCESS_DENIED", side);
}

/** Says who may call whom under one state of the policy and the settings. */
export class Authorizer {
  readonly keysById: ReadonlyMap<string, ApiKey>;
  /** The rules of the configuration file. */
  readonly #rules: RuleIndex;
  readonly #index: PolicyIndex | undefined;
  readonly #trustDomain: string;

  constructor(
    private readonly self: SpiffeId,
    private readonly settings: AccessSettings,
    /** Undefined while the policy file cannot be read. */
    private readonly policy: Policy | undefined,
    private readonly trust: Trust,
    /** The id of the agent that it decides for. */
    readonly agent: string = FIRST_AGENT,
  ) {
    this.#index = policy && PolicyIndex.of(policy);
    this.keysById = this.#index?.keysById ?? new Map();
    this.#rules = new RuleIndex(settings.rules);
    this.#trustDomain = trustDomainOf(self);
  }

  get hasPolicy(): boolean {
    return this.policy !== undefined;
  }

  /**
   * Whether a refusal by the policy should end open tasks too. It should not while the policy cannot be read, nor under
   * a suspension that keeps tasks, as a restored site's does.
   */
  get endsRefusedTasks(): boolean {
    return this.policy !== undefined && !this.policy.suspended?.keeps_tasks;
  }

  assertPolicyReadable(): void {
    if (!this.policy) throw new Refusal("ERR_POLICY_UNAVAILABLE");
  }

  verdict(direction: Direction, party: Party): Verdict {
    let rule = this.#rule(direction, party.name) ?? (party.allowed ? "allow" : undefined);
    for (const alias of party.aliases ?? []) rule = stricter(rule, this.#rule(direction, alias));
    const { filterMode, discoverable, allowPublicEgress } = this.settings;
    const isClosed = rule === undefined && !party.sameOrganization && this.#isClosed(direction, party.name);
    const needsRule = party.needsRule || (party.sameOrganization && this.settings.sameOrganization === "rules");
    const isPublic = direction === "inbound" ? discoverable : allowPublicEgress && party.isPublic === true;
    return decide({
      suspended: this.#index?.isSuspended(this.agent) ?? true,
      rule,
      sameOrganization: party.sameOrganization && !needsRule,
      isClosed,
      isPublic: isPublic && !needsRule,
      filterMode: needsRule || party.isForOthers ? "whitelist" : filterMode,
    });
  }

  /** The verdict on each direction. An external agent has none for `inbound`, as it cannot call us under its name. */
  verdictsOn(destination: Destination): Record<Direction, Verdict | undefined> {
    const caller = destination.kind === "aac" ? this.workloadParty(destination.terms.audience) : undefined;
    return {
      inbound: caller && this.verdict("inbound", caller),
      outbound: this.verdict("outbound", this.destinationParty(destination)),
    };
  }

  workloadParty(id: string): Party {
    const domain = trustDomainOf(id);
    const tenant = this.trust.tenantOf(domain);
    return {
      name: id,
      aliases: tenant ? [`tenant:${tenant}`] : undefined,
      sameOrganization: domain === this.#trustDomain,
      isForOthers: this.settings.filterMode === "blacklist" && this.#isTrustedOnlyForOthers(domain),
    };
  }

  keyParty(key: ApiKey): Party {
    return { name: `key:${key.name}`, sameOrganization: !key.organization, allowed: true };
  }

  tokenParty(name: string): Party {
    return { name, aliases: subjectsCovering(name).slice(1), sameOrganization: false, needsRule: true };
  }

  /** The class of a caller from an identity provider: that of its own rule, or else that of its provider's rule. */
  classOf(caller: string): string | undefined {
    return subjectsCovering(caller).flatMap(
      (subject) => this.#rules.classOf(subject) ?? this.#index?.rules.classOf(subject, this.agent) ?? [],
    )[0];
  }

  /** The identity providers that have callers, as opposed to those that only name the person behind a chain. */
  get callerProviders(): { name: string; issuer: string }[] {
    return (this.settings.providers ?? []).filter(
      ({ name }) => this.#rules.allowsProvider(name) || this.#index?.rules.allowsProvider(name, this.agent),
    );
  }

  /** When a caller's credential stops working, in Unix milliseconds. A rotation during the call may bring it forward. */
  expiryOf(principal: Principal): number {
    if (principal.kind !== "key") return principal.expiresAt;
    return Math.min(principal.expiresAt, secretExpiry(this.keysById.get(principal.key.id), principal.secretSha256));
  }

  destinationParty(destination: Destination): Party {
    const name = `destination:${destination.name}`;
    if (destination.kind === "outside") return { name, sameOrganization: false, isPublic: destination.public };
    const party = this.workloadParty(destination.terms.audience);
    return { ...party, aliases: [name, ...(party.aliases ?? [])], isPublic: destination.public };
  }

  /** Throws unless this caller may call us. An open task or an earlier call counts for nothing. */
  admit(principal: Principal): void {
    this.assertPolicyReadable();
    this.#assertStillTrusted(principal);
    const party = this.#partyOf(principal);
    if (!this.verdict("inbound", party).allowed || (principal.grant && this.#isTainted(principal.grant)))
      throw denied("worker");
  }

  /** Throws if this caller may not start new work, because it is from another organization and has no verified person. */
  admitNewWork(principal: Principal): void {
    if (!this.settings.requireVerifiedHuman) return;
    const { grant } = principal;
    if (principal.kind === "workload" ? principal.grant.humanIssuer : principal.person) return;
    // A chain that another organization started or relayed is its work, even if one of our own agents presents it.
    const isOurs =
      this.#partyOf(principal).sameOrganization &&
      (grant?.holders ?? []).every((holder) => trustDomainOf(holder) === this.#trustDomain);
    if (!isOurs) throw new Refusal("ERR_ACCESS_DENIED", "org.not_verified");
  }

  /** Whether the owner of a task could still call us, as far as policy and trust say. */
  admitsOwner(owner: string): boolean {
    const [name, tenantOrKeyId] = splitOwner(owner);
    if (name.startsWith("idp:"))
      return this.#hasProviderOf(owner) && this.verdict("inbound", this.tokenParty(name)).allowed;
    if (!name.startsWith("key:")) {
      const domain = trustDomainOf(name);
      if (this.trust.isUnknown(domain) || this.trust.isUnknown(tenantOrKeyId)) return false;
      // While a trust source has no CA for the domain, we cannot tell whether a `tenant:` rule allows it, so it stays.
      const party = { ...this.workloadParty(name), allowed: this.trust.authorities(domain).length === 0 };
      return this.verdict("inbound", party).allowed && !this.#isBlocked(`tenant:${tenantOrKeyId}`);
    }
    const key = this.keysById.get(tenantOrKeyId);
    const isLive = key !== undefined && !key.revoked_at && isFor(key, this.agent);
    return isLive && this.verdict("inbound", this.keyParty(key)).allowed;
  }

  /** Whether a workload's own CA has withdrawn the key with this fingerprint. */
  isKeyWithdrawn(workload: string, fingerprint: string): boolean {
    return this.trust.isWithdrawn(trustDomainOf(workload), { fingerprint });
  }

  /**
   * Whether the messages of an owner's task would still be admitted. One from a withdrawn key would not, because nobody
   * can tell it from a thief's.
   */
  admitsSenders(owner: string, { signingKeys, parties }: TaskSenders): boolean {
    if (signingKeys.length === 0 && parties.length === 0) return true;
    const [name, tenantId] = splitOwner(owner);
    const rootKeys = new Set(this.trust.withdrawnRootKeys(tenantId));
    if (signingKeys.some((key) => rootKeys.has(key) || this.isKeyWithdrawn(name, key))) return false;
    const hasLostAccess = (party: string): boolean =>
      party.startsWith(SEALED_BY) ? this.trust.isUnknown(party.slice(SEALED_BY.length)) : this.#blocksParty(party);
    return !parties.some(hasLostAccess);
  }

  mayCall(destination: Destination): boolean {
    return this.verdict("outbound", this.destinationParty(destination)).allowed;
  }

  /** Throws unless we may call this destination. */
  permit(destination: Destination): void {
    this.assertPolicyReadable();
    if (!this.mayCall(destination)) throw denied("requester");
  }

  /** Throws unless we may pass on this authority. */
  permitContinuing(grant: Grant): void {
    if (this.#isTainted(grant)) throw denied("requester");
  }

  /** Throws unless we may still send for this caller, under its chain if it has one. */
  permitActingFor(owner: string, grant: Grant | undefined): void {
    if (grant) this.permitContinuing(grant);
    else if (!this.admitsOwner(owner)) throw denied("requester");
  }

  /** Throws if a rule blocks this person as a caller, since the agent would otherwise be a way around that rule. */
  permitPerson({ iss, sub }: Pick<Human, "iss" | "sub">): void {
    const provider = this.settings.providers?.find(({ issuer }) => issuer === iss);
    if (provider && subjectsCovering(providerCaller(provider.name, sub)).some((subject) => this.#isBlocked(subject)))
      throw denied("requester");
  }

  assertNotSuspended(): void {
    this.assertPolicyReadable();
    if (this.#index?.isSuspended(this.agent)) throw denied("requester");
  }

  #partyOf(principal: Principal): Party {
    if (principal.kind === "key") return this.keyParty(principal.key);
    return principal.kind === "token" ? this.tokenParty(principal.name) : this.workloadParty(principal.name);
  }

  #hasProviderOf(owner: string): boolean {
    const [caller, id] = splitOwner(owner);
    return (this.settings.providers ?? []).some(
      ({ name, issuer }) => caller.startsWith(`idp:${name}/`) && issuerId(issuer) === id,
    );
  }

  /** The policy or the trust may have changed since the credential was verified, or while it was. */
  #assertStillTrusted(principal: Principal): void {
    if (principal.kind === "key") {
      if (this.expiryOf(principal) === 0) throw new Refusal("ERR_API_KEY_INVALID");
      // To a key, an agent that it is not for does not exist.
      if (!isFor(this.keysById.get(principal.key.id) ?? principal.key, this.agent))
        throw new Refusal("ERR_ROUTE_NOT_FOUND");
      return;
    }
    if (principal.kind === "token") {
      if (!this.#hasProviderOf(principal.owner)) throw denied("worker");
      return;
    }
    const { grant, organization } = principal;
    const { tenantId, keyId } = grant.token.root;
    if (this.trust.isWithdrawn(organization, grant.presenterKey)) {
      throw new KeyWithdrawn();
    }
    if (this.trust.hasRootKey(tenantId, keyId, grant.rootKey) && this.trust.hasAuthority(organization, grant.anchor))
      return;
    // Trust that is only unreadable must not look like a denial, which would cancel the caller's task.
    if (this.trust.isUnreadable(tenantId)) throw new Refusal("ERR_UNKNOWN_TENANT_KEY");
    throw this.trust.isUnreadable(organization) ? new Refusal("ERR_DPOP_CHAIN") : denied("worker");
  }

  /** Whether a blocked peer started or relayed the chain. */
  #isTainted(grant: Grant): boolean {
    return (
      this.#isBlocked(`tenant:${grant.token.root.tenantId}`) ||
      partiesOf(grant).some((party) => this.#blocksParty(party))
    );
  }

  #blocksParty(party: string): boolean {
    return party.includes(":") ? party !== this.self && this.#isBlockedWorkload(party) : this.#blocksCreator(party);
  }

  #isBlockedWorkload(id: string): boolean {
    return [id, ...(this.workloadParty(id).aliases ?? [])].some((subject) => this.#isBlocked(subject));
  }

  #isBlocked(subject: string): boolean {
    return this.#rule("inbound", subject) === "block";
  }

  #blocksCreator(hash: string): boolean {
    if (this.#index?.removedCreators.has(hash)) return true;
    return this.#rules.blocksCreator(hash) || this.#index?.rules.blocksCreator(hash, this.agent) === true;
  }

  /** A removed agent counts as blocked, because its certificate stays valid for a while. */
  #rule(direction: Direction, subject: string): RuleAction | undefined {
    if (this.#index?.removedIds.has(subject)) return "block";
    return stricter(this.#rules.lookup(direction, subject), this.#index?.rules.lookup(direction, subject, this.agent));
  }

  /** Whether a workload is known through peers that were added without this direction. */
  #isClosed(direction: Direction, name: string): boolean {
    if (!name.startsWith("spiffe://")) return false;
    const domain = trustDomainOf(name);
    const peers = this.#index?.peersByTrustDomain.get(domain);
    if (!peers || !isClosedFor(peers, name, direction, this.agent)) return false;
    // Adding a peer takes nothing from a caller that the configuration trusts by itself.
    return direction === "outbound" || !this.trust.configuredNames().has(domain);
  }

  #isTrustedOnlyForOthers(trustDomain: string): boolean {
    const peers = this.#index?.peersByTrustDomain.get(trustDomain);
    if (!peers || peers.some((peer) => isFor(peer, this.agent))) return false;
    return !this.trust.configuredNames().has(trustDomain);
  }
}
