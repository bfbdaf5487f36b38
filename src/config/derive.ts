import { createPublicKey } from "node:crypto";
import { createLocalJWKSet } from "jose";
import type { BodyRules } from "../a2a/answer.ts";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { A2A_PATH } from "../a2a/card.ts";
import { keyHeaderNamed } from "../a2a/card-security.ts";
import { NATIVE_LIMITS, RECEIVE_PATH } from "../a2a/native.ts";
import type { IdentityProvider } from "../authn/identity-providers.ts";
import type { ProviderKeys } from "../authn/provider-keys.ts";
import type { ActionClass } from "../authority/issuer.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import { type AccessSettings, OPEN_ACCESS } from "../authz/authorizer.ts";
import { agentPrefix } from "../http/agent-path.ts";
import type { Credential } from "../identity/jws.ts";
import { type SpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";
import type { AacDestination, Destination, OAuthClientSettings } from "../peers/destination.ts";
import type { Configured } from "../peers/peers.ts";
import type { Peer, Policy } from "../store/policy-schema.ts";
import { agentNameOf } from "./agent-config.ts";
import { fileProblem, readApiKey } from "./file-fields.ts";
import type { Config } from "./load.ts";
import type { A2aSettings, DestinationSettings } from "./schema.ts";

const DEFAULT_CLASS = "default";

export function identityOf({ agent }: Config): Credential {
  return { id: agent.spiffe_id, key: agent.svid_key_file.content, chain: agent.svid_cert_file.content };
}

export function attestationOf({ agent }: Config): Credential | undefined {
  const { spiffe_id: id, attestation_key_file: key, attestation_cert_file: chain } = agent;
  return key && chain && { id, key: key.content, chain: chain.content };
}

export function loopbackUrlOf({ sidecar, added }: Config): string {
  const host = sidecar.loopback_bind_address.replace(/^(0\.0\.0\.0|::)$/, "127.0.0.1");
  return `http://${host.includes(":") ? `[${host}]` : host}:${sidecar.loopback_port}${agentPrefix(added?.name)}`;
}

export function bodyRulesOf(a2a: A2aSettings): BodyRules {
  const { max_request_body_bytes: maxBytes, max_json_nesting_depth: maxDepth, max_json_nodes: maxNodes } = a2a;
  return {
    capabilities: capabilitiesOf(a2a.profile),
    limits: { maxBytes, maxDepth, maxNodes, maxDigits: NATIVE_LIMITS.maxDigits },
  };
}

export function accessOf({ access, identity_providers: providers }: Config): AccessSettings {
  if (!access) return { ...OPEN_ACCESS, providers };
  const { filter_mode: filterMode, discoverable, allow_public_egress: allowPublicEgress, rules } = access;
  return {
    filterMode,
    discoverable,
    allowPublicEgress,
    sameOrganization: access.same_organization,
    rules,
    providers,
    requireVerifiedHuman: access.require_verified_human,
  };
}

export function providersOf({ identity_providers, sidecar }: Config, remoteKeys: ProviderKeys): IdentityProvider[] {
  return identity_providers.map(({ name, issuer, audience, token_type, jwks_file, ca_file, proxy }) => ({
    name,
    issuer,
    audience,
    tokenType: token_type,
    keys: jwks_file
      ? createLocalJWKSet(jwks_file.content)
      : remoteKeys.of(issuer, { ca: (ca_file ?? sidecar.tls_ca_file)?.content, proxy }),
  }));
}

function asPredicates(given: Record<string, string | bigint>): Predicates {
  return new Map(Object.entries(given).map(([name, value]) => [name, String(value)]));
}

export function classesOf({ classes_of_action, agent }: Config): Map<string, ActionClass> {
  return new Map(
    Object.entries(classes_of_action).map(([name, { predicates, valid_for, audience_self, budget }]) => [
      name,
      {
        audience: audience_self ?? agent.spiffe_id,
        predicates: asPredicates(predicates),
        validForMs: valid_for,
        budget,
        integers: new Set(Object.keys(predicates).filter((key) => typeof predicates[key] === "bigint")),
      },
    ]),
  );
}

/** The only class, or else the one called `default`. */
function defaultClassOf({ classes_of_action }: Config): string | undefined {
  const names = Object.keys(classes_of_action);
  return names.length === 1 ? names[0] : names.find((name) => name === DEFAULT_CLASS);
}

function oauthClientOf(
  { client_id, token_url, scope }: { client_id: string; token_url: string; scope?: string },
  clientSecret: string,
): OAuthClientSettings {
  return { clientId: client_id, clientSecret, tokenUrl: token_url, scope };
}

export function configuredDestination(config: Config, name: string, given: DestinationSettings): Destination {
  const connect = { ca: (given.ca_file ?? config.sidecar.tls_ca_file)?.content, proxy: given.proxy };
  const common = {
    name,
    connect,
    timeoutMs: given.timeout_ms,
    public: given.public,
    ownAuthority: given.own_authority,
  };
  const { card_url: cardUrl, url = "", audience_pattern: audience = "", valid_for: validForMs = 0 } = given;
  if (cardUrl) {
    return {
      ...common,
      kind: "outside",
      cardUrl,
      interfaceUrl: given.interface_url,
      apiKey: given.api_key_file?.content,
      apiKeyHeader: given.api_key_header,
      oauth: given.oauth && oauthClientOf(given.oauth, given.oauth.client_secret_file.content),
      cardKey: given.card_key_file?.content,
    };
  }
  return {
    ...common,
    kind: "aac",
    url,
    receiveUrl: url,
    terms: { audience, predicates: asPredicates(given.predicates), validForMs },
    classOfAction: given.class_of_action ?? defaultClassOf(config),
    streaming: given.streaming,
  };
}

export function peerDestination(
  config: Config,
  {
    name,
    peer,
    own_authority,
  }: { name: string; peer: Omit<Peer, "name" | "root_keys" | "identity_cas">; own_authority?: true },
): AacDestination {
  return {
    kind: "aac",
    name,
    connect: { ca: peer.tls_cas ?? config.sidecar.tls_ca_file?.content },
    public: false,
    ownAuthority: own_authority,
    url: peer.url + A2A_PATH,
    receiveUrl: peer.url + RECEIVE_PATH,
    // A hop never outlives its parent, so the class of action or the incoming chain sets the real expiry.
    terms: { audience: peer.spiffe_id, predicates: new Map(), validForMs: MAX_CHAIN_SECONDS * 1000 },
    classOfAction: defaultClassOf(config),
    tenantId: peer.tenant_id,
    agent: peer.card,
    streaming: peer.streaming,
  };
}

/** Throws if the file of its API key or client secret cannot be read. */
export function externalDestination(
  config: Config,
  agent: Policy["outside_agents"][number],
): Destination & { kind: "outside" } {
  const { name, card_url: cardUrl, api_key_file: keyFile, card_key: cardKey, tls_cas } = agent;
  const read = (what: string, path: string): string => {
    try {
      return readApiKey(path);
    } catch (error) {
      throw new Error(`the ${what} of peer ${name}, ${fileProblem(path, error)}`);
    }
  };
  const connect = { ca: tls_cas ?? config.sidecar.tls_ca_file?.content };
  return {
    kind: "outside",
    name,
    connect,
    public: false,
    ownAuthority: agent.own_authority,
    cardUrl,
    interfaceUrl: agent.interface_url,
    apiKey: keyFile && read("API key", keyFile),
    apiKeyHeader: keyHeaderNamed(agent.api_key_header ?? ""),
    oauth: agent.oauth && oauthClientOf(agent.oauth, read("client secret", agent.oauth.client_secret_file)),
    cardKey: cardKey ? createPublicKey(cardKey) : undefined,
  };
}

/** Every SPIFFE ID, pattern, tenant and trust domain that the file names. */
export function mentionsOf(config: Config): string[] {
  return [
    config.agent.spiffe_id,
    config.tenant.id,
    ...config.trust_anchors.tenant_ids,
    ...(config.spiffe_bundles?.trust_domains ?? []),
    ...config.authority.trusted_relays.flatMap(({ id, originators }) => [id, ...originators]),
    ...Object.entries(config.workload_projection?.static_workloads ?? {}).flat(),
    ...Object.values(config.destinations).flatMap((destination) => destination.audience_pattern ?? []),
    ...(config.access?.rules.map((rule) => rule.peer) ?? []),
  ];
}

/** Finds a workload's tenant in `static_workloads`, or else from the source of its trust domain's CA. */
export function tenantResolver(config: Config, trust: Trust): (id: SpiffeId) => string | undefined {
  const known = new Map([
    [config.agent.spiffe_id, config.tenant.id],
    ...Object.entries(config.workload_projection?.static_workloads ?? {}),
  ]);
  return (id) => known.get(id) ?? trust.tenantOf(trustDomainOf(id));
}

/** `agents` are the configurations of the site's agents. Trust is shared, so what any of them names is protected. */
export function configuredOf(site: Config, trust: Trust, agents: readonly (Config | undefined)[]): Configured {
  const configs = [site, ...agents.filter((config) => config !== undefined)];
  return {
    self: site.agent.spiffe_id,
    firstAgentName: agentNameOf(site),
    trust: trust.withoutPeers(),
    mentions: configs.flatMap(mentionsOf),
    destinations: new Set(configs.flatMap((config) => Object.keys(config.destinations))),
  };
}
