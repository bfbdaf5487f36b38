import { createPublicKey } from "node:crypto";
import type { BodyRules } from "../a2a/answer.ts";
import { A2A_PATH } from "../a2a/card.ts";
import { NATIVE_LIMITS } from "../a2a/native.ts";
import type { ActionClass } from "../api/native/chain-start.ts";
import { RECEIVE_PATH } from "../api/native/receive.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import { type AccessSettings, OPEN_ACCESS } from "../authz/authorizer.ts";
import type { Credential } from "../identity/jws.ts";
import type { Destination } from "../peers/destination.ts";
import type { Policy } from "../store/policy.ts";
import { fileProblem, readApiKey } from "./file-fields.ts";
import type { Config } from "./load.ts";
import { type A2aSettings, DEFAULT_LABEL, DEFAULT_MAX_OPEN, type DestinationSettings } from "./schema.ts";

const DEFAULT_CLASS = "default";

export function identityOf({ agent }: Config): Credential {
  return { id: agent.spiffe_id, key: agent.svid_key_file.content, chain: agent.svid_cert_file.content };
}

export function attestationOf({ agent }: Config): Credential | undefined {
  const { spiffe_id: id, attestation_key_file: key, attestation_cert_file: chain } = agent;
  return key && chain && { id, key: key.content, chain: chain.content };
}

export function loopbackUrlOf({ sidecar }: Config): string {
  const host = sidecar.loopback_bind_address.replace(/^(0\.0\.0\.0|::)$/, "127.0.0.1");
  return `http://${host.includes(":") ? `[${host}]` : host}:${sidecar.loopback_port}`;
}

export function bodyRulesOf(a2a: A2aSettings): BodyRules {
  const { max_request_body_bytes: maxBytes, max_json_nesting_depth: maxDepth, max_json_nodes: maxNodes } = a2a;
  return { profile: a2a.profile, limits: { maxBytes, maxDepth, maxNodes, maxDigits: NATIVE_LIMITS.maxDigits } };
}

export function accessOf({ access }: Config): AccessSettings {
  if (!access) return OPEN_ACCESS;
  const { filter_mode: filterMode, discoverable, allow_public_egress: allowPublicEgress, rules } = access;
  return { filterMode, discoverable, allowPublicEgress, rules };
}

function asPredicates(given: Record<string, string | bigint>): Predicates {
  return new Map(Object.entries(given).map(([name, value]) => [name, String(value)]));
}

export function classesOf({ classes_of_action, agent }: Config): Map<string, ActionClass> {
  return new Map(
    Object.entries(classes_of_action).map(([name, { predicates, valid_for, audience_self }]) => [
      name,
      {
        audience: audience_self ?? agent.spiffe_id,
        predicates: asPredicates(predicates),
        validForMs: valid_for,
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

function configuredDestination(config: Config, name: string, given: DestinationSettings): Destination {
  const connect = { ca: (given.ca_file ?? config.sidecar.tls_ca_file)?.content, proxy: given.proxy };
  const common = { name, connect, timeoutMs: given.timeout_ms, public: given.public };
  const { card_url: cardUrl, url = "", audience_pattern: audience = "", valid_for: validForMs = 0 } = given;
  if (cardUrl) {
    return {
      ...common,
      kind: "outside",
      cardUrl,
      apiKey: given.api_key_file?.content,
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

function peerDestination(config: Config, { name, peer }: Policy["peers"][number]): Destination {
  return {
    kind: "aac",
    name,
    connect: { ca: peer.tls_cas ?? config.sidecar.tls_ca_file?.content },
    public: false,
    url: peer.url + A2A_PATH,
    receiveUrl: peer.url + RECEIVE_PATH,
    // A hop never outlives the authority that it narrows, so the class or the chain decides.
    terms: { audience: peer.spiffe_id, predicates: new Map(), validForMs: MAX_CHAIN_SECONDS * 1000 },
    classOfAction: defaultClassOf(config),
    tenantId: peer.tenant_id,
    agent: peer.card,
    streaming: peer.streaming,
  };
}

/** Throws if its API key file cannot be read. */
export function externalDestination(
  config: Config,
  agent: Policy["outside_agents"][number],
): Destination & { kind: "outside" } {
  const { name, card_url: cardUrl, api_key_file: keyFile, card_key: cardKey, tls_cas } = agent;
  let apiKey: string | undefined;
  try {
    apiKey = keyFile && readApiKey(keyFile);
  } catch (error) {
    throw new Error(`the API key of peer ${name}, ${fileProblem(keyFile ?? "", error)}`);
  }
  const connect = { ca: tls_cas ?? config.sidecar.tls_ca_file?.content };
  return {
    kind: "outside",
    name,
    connect,
    public: false,
    cardUrl,
    apiKey,
    cardKey: cardKey ? createPublicKey(cardKey) : undefined,
  };
}

/** Every destination by name. The configuration file wins over the policy. One that cannot be used is left out. */
export function destinationsOf(
  config: Config,
  policy: Policy | undefined,
  onProblem: (error: unknown) => void,
): Map<string, Destination> {
  const all = policy?.peers.map((peer) => peerDestination(config, peer)) ?? [];
  for (const agent of policy?.outside_agents ?? []) {
    try {
      all.push(externalDestination(config, agent));
    } catch (error) {
      onProblem(error);
    }
  }
  for (const [name, given] of Object.entries(config.destinations)) all.push(configuredDestination(config, name, given));
  return new Map(all.map((destination) => [destination.name, destination]));
}

/** Every SPIFFE ID, pattern, tenant and trust domain that the file names. */
export function mentionsOf(config: Config): string[] {
  return [
    config.agent.spiffe_id,
    config.tenant.id,
    ...config.trust_anchors.tenant_ids,
    ...(config.spiffe_bundles?.trust_domains ?? []),
    ...config.authority.trusted_relays,
    ...Object.entries(config.workload_projection?.static_workloads ?? {}).flat(),
    ...Object.values(config.destinations).flatMap((destination) => destination.audience_pattern ?? []),
    ...(config.access?.rules.map((rule) => rule.peer) ?? []),
  ];
}

/** Settings that start the sidecar but that its operator should hear about. */
export function warningsOf(config: Config): string[] {
  const { sidecar, workload_projection, trust_anchors, spiffe_bundles, replay_protection, a2a, access } = config;
  const notHosted = a2a?.profile === "hosted" ? undefined : a2a;
  const warnings: [unknown, string][] = [
    [
      !sidecar.tls_cert_file && !sidecar.dev_mode,
      "the external listener serves plain HTTP; keep it behind a proxy that ends TLS, or set sidecar.tls_cert_file",
    ],
    [sidecar.dev_mode, "sidecar.dev_mode is on; turn it off in production"],
    [
      sidecar.telemetry.central_forward,
      "sidecar.telemetry.central_forward is not carried out, as its protocol is not public; events go only to the sink",
    ],
    [
      workload_projection?.source === "control_plane",
      "workload_projection's lookup is not carried out, as its protocol is not public; a receipt's tenant comes from static_workloads, a peer file or the bundle's publisher",
    ],
    [!spiffe_bundles, "there is no spiffe_bundles block, so only peers added with `peer add` can call"],
    [
      trust_anchors.source === "filesystem" && trust_anchors.tenant_ids.length > 0,
      "trust_anchors.tenant_ids limits nothing with source: filesystem; every root key in the folder is trusted",
    ],
    [
      spiffe_bundles?.source === "filesystem" && spiffe_bundles.trust_domains.length > 0,
      "spiffe_bundles.trust_domains limits nothing with source: filesystem; every CA in the folder is trusted",
    ],
    ...Object.entries({ trust_anchors, spiffe_bundles }).map(([kind, trust]): [unknown, string] =>
      trust?.source === "filesystem"
        ? [trust.control_plane_url, `${kind}.control_plane_url is not polled with source: filesystem; remove one`]
        : [trust?.directory, `${kind}.directory is not read with source: control_plane; remove one`],
    ),
    [
      replay_protection.backend === "memory" && replay_protection.url,
      "replay_protection.url is not used with backend: memory, so replicas do not share proofs; set backend: valkey",
    ],
    [
      sidecar.agent_invoke_context?.include_full_prior_payloads,
      "sidecar.agent_invoke_context.include_full_prior_payloads adds nothing, as each arrival is delivered alone",
    ],
    [notHosted && notHosted.ai_label !== DEFAULT_LABEL, "a2a.ai_label applies only with profile: hosted; remove it"],
    [
      notHosted && notHosted.tasks.max_open_per_caller !== DEFAULT_MAX_OPEN,
      "a2a.tasks.max_open_per_caller limits nothing without profile: hosted; remove it",
    ],
    ...(access?.rules ?? []).map(({ peer, direction }): [unknown, string] =>
      peer.startsWith("key:")
        ? [direction === "outbound", `access.rules: ${peer} only calls us, so an outbound rule does nothing; remove it`]
        : [
            peer.startsWith("destination:") && direction !== "outbound",
            `access.rules: ${peer} covers only our calls to it; give direction: outbound, and name its SPIFFE ID for its calls to us`,
          ],
    ),
  ];
  return warnings.flatMap(([applies, warning]) => (applies ? [warning] : []));
}
