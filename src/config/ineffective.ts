// Settings that are valid, but that another setting leaves without effect. A value equal to the default is not reported,
// because `init` and the vendor's samples write such values for every profile.
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import { isObject } from "../lib/json/admit.ts";
import type { Config } from "./load.ts";
import { A2A_DEFAULTS, DEFAULT_TIMEOUT_SECONDS, VALKEY_DEFAULTS } from "./schema.ts";

/** The settings of one block that have no effect where `applies` is true, each with a true value if it was set. */
type Unused = [applies: unknown, block: string, settings: Record<string, unknown>, when: string];

function changedFrom<T extends object>(defaults: Partial<T>, given: T): Record<string, boolean> {
  return Object.fromEntries(Object.entries(defaults).map(([key, value]) => [key, given[key as keyof T] !== value]));
}

function unusedBySite(config: Config): Unused[] {
  const { sidecar, tenant, replay_protection: replay, workload_projection: projection } = config;
  const { otlp_endpoint, otlp_ca_file } = sidecar.telemetry;
  const { control_plane_url, api_key_file } = projection ?? {};
  const hasEndpoints = Object.keys(config.spiffe_bundles?.endpoints ?? {}).length > 0;
  return [
    [!otlp_endpoint, "sidecar.telemetry", { otlp_ca_file }, "without otlp_endpoint"],
    [
      !tenant.signing_key_file,
      "tenant",
      { signing_key_algorithm: tenant.signing_key_algorithm },
      "without signing_key_file",
    ],
    [replay.backend === "memory", "replay_protection", changedFrom(VALKEY_DEFAULTS, replay), "with backend: memory"],
    [
      projection?.source === "static",
      "workload_projection",
      { control_plane_url, api_key_file },
      "with source: static",
    ],
    ...(["trust_anchors", "spiffe_bundles"] as const).map((kind): Unused => {
      const { source, refresh_interval, max_stale } = config[kind] ?? {};
      const isPolled = source === "control_plane" || (kind === "spiffe_bundles" && hasEndpoints);
      return [
        !isPolled,
        kind,
        { refresh_interval, max_stale },
        "with source: filesystem, whose folder is always watched",
      ];
    }),
    ...config.identity_providers.map(
      ({ jwks_file, ca_file, proxy }, index): Unused => [
        jwks_file,
        `identity_providers.${index}`,
        { ca_file, proxy },
        "with jwks_file",
      ],
    ),
  ];
}

function unusedByA2a({ a2a, added, source }: Config): Unused[] {
  if (!a2a) return [];
  const { allowed_origins, ...push } = a2a.push;
  const forHandler = { agent_protocol: a2a.agent_protocol !== "1.0", forward_headers: a2a.forward_headers.length };
  const written =
    isObject(source.value) && isObject(source.value.a2a) ? source.value.a2a.egress_idempotency : undefined;
  const ownStateFile = { state_file: isObject(written) && written.state_file };
  return [
    [!capabilitiesOf(a2a.profile).openTasks, "a2a", changedFrom(A2A_DEFAULTS, a2a), "in the unary profile"],
    [!a2a.local_handler_url, "a2a", forHandler, "without local_handler_url"],
    [allowed_origins.length === 0, "a2a.push", push, "without allowed_origins"],
    [added, "a2a.egress_idempotency", ownStateFile, "for an added agent, whose outcomes are in its own state folder"],
  ];
}

function unusedByPeers({ destinations, access }: Config): Unused[] {
  return [
    ...Object.entries(destinations).flatMap(([name, { url, ca_file, card_url, streaming }]): Unused[] => [
      [url?.toLowerCase().startsWith("http:"), `destinations.${name}`, { ca_file }, "with an http:// URL"],
      [
        card_url,
        `destinations.${name}`,
        { streaming: !streaming },
        "for an external agent, whose own card says whether it streams",
      ],
    ]),
    ...(access?.rules ?? []).map(
      (rule, index): Unused => [
        rule.direction === "outbound",
        `access.rules.${index}`,
        { class: rule.class },
        "in an outbound rule",
      ],
    ),
  ];
}

/** Settings of which only a part of the value counts, because another limit comes first. */
function overruled({ a2a, sidecar, timeouts }: Config): string[] {
  if (!a2a?.egress_idempotency) return [];
  const dispatchSeconds = timeouts.cross_org_dispatch_timeout_seconds;
  const warnings: [unknown, string][] = [
    [
      // Native delivery uses the whole value.
      !sidecar.agent_invoke_url &&
        dispatchSeconds !== DEFAULT_TIMEOUT_SECONDS &&
        dispatchSeconds > a2a.deadline_seconds,
      `timeouts.cross_org_dispatch_timeout_seconds is over a2a.deadline_seconds, which ends an A2A send first; give at most ${a2a.deadline_seconds}`,
    ],
    [
      Number(a2a.continuation_authority?.retention_seconds) > MAX_CHAIN_SECONDS,
      `a2a.continuation_authority.retention_seconds is longer than any chain lasts; give at most ${MAX_CHAIN_SECONDS}`,
    ],
  ];
  return warnings.flatMap(([applies, warning]) => (applies ? [warning] : []));
}

/** One warning for each setting that does less than it says. */
export function ineffectiveSettings(config: Config): string[] {
  const unused = [unusedBySite, unusedByA2a, unusedByPeers]
    .flatMap((find) => find(config))
    .flatMap(([applies, block, settings, when]) =>
      Object.entries(settings).flatMap(([key, isSet]) =>
        applies && isSet ? [`${block}.${key} has no effect ${when}; remove it`] : [],
      ),
    );
  return [...unused, ...overruled(config)];
}
