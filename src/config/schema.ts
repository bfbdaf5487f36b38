import type * as z from "zod";
import { keyHeaderNamed } from "../a2a/card-security.ts";
import { isForwardable } from "../a2a/forwarded-headers.ts";
import { PROTOCOLS } from "../a2a/protocol.ts";
import { parseAmount } from "../authority/amounts.ts";
import type { PeriodBudget } from "../authority/issuer.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import { parseTrustedRelay, TRUSTED_RELAY_HINT } from "../authority/trusted-relays.ts";
import { parsePointer } from "../authz/amount-pointer.ts";
import { BASE_URL_RULE, baseUrlOf } from "../http/agent-path.ts";
import { ROOT_KEY_ID } from "../identity/key-files.ts";
import { isIssuerText, PROVIDER_NAME } from "../identity/provider-names.ts";
import { isSpiffeId, isSpiffePattern, isTenantId, isTrustDomain } from "../identity/spiffe.ts";
import { DURATION_HINT, parseDuration } from "../lib/clock.ts";
import { isSubject, SUBJECT_RULE } from "../store/policy-schema.ts";
import { type DatabaseAddress, parseDatabaseUrl } from "../store/postgres/url.ts";
import { parseRate, RATE_HINT } from "../store/rate-counts.ts";
import { LOG_LEVELS } from "../telemetry/log.ts";
import { cardSchema } from "./card-schema.ts";
import {
  block,
  duration,
  field,
  flag,
  httpUrl,
  isSecureUrl,
  list,
  moment,
  named,
  oneOf,
  parsedText,
  predicates,
  refused,
  seconds,
  secureUrl,
  text,
  whole,
} from "./fields.ts";
import type { FileFields } from "./file-fields.ts";

const DAY_SECONDS = 86_400;
export const DEFAULT_MAX_OPEN = 1000;
/** The default of `a2a.tasks.max_per_caller`. */
export const MAX_TASKS_PER_CALLER = { onDisk: 1_000_000, inMemory: 10_000 };
export const DEFAULT_TIMEOUT_SECONDS = 5;
/** The defaults of the settings that the unary profile does not use. */
export const A2A_DEFAULTS = { max_wait_seconds: 600, max_delegation_depth: 8 };
/** The defaults of the settings that only Valkey uses. */
export const VALKEY_DEFAULTS = {
  connect_timeout_ms: 100,
  operation_timeout_ms: 50,
  max_connections: 32,
  cold_start_quarantine_seconds: 120,
};
export const DEFAULT_LABEL = "An AI agent wrote this.";

export const spiffeId = parsedText("an exact SPIFFE ID, such as spiffe://example.com/agents/orders", (value) =>
  isSpiffeId(value) ? value : undefined,
);
export const tenantId = text("tnt- followed by a lower-case UUID", isTenantId);
const port = whole(1, 65_535);
const address = text("an IP address or a host name", (value) => /^[\w.:-]+$/.test(value));
const proxyUrl = text(
  "the http:// or https:// URL of a proxy",
  (value) => /^https?:\/\//.test(value) && URL.canParse(value),
);
const webhookOrigin = parsedText(
  "an https:// origin without a path or a *, such as https://hooks.example.com",
  (value) => {
    const url = isSecureUrl(value) && !value.includes("*") ? new URL(value) : undefined;
    return url?.href === `${url?.origin}/` ? url.origin : undefined;
  },
);
const linkOrigin = parsedText("an origin without a path or a *, such as https://files.example.com", (value) => {
  const url = httpUrl.safeParse(value).success && !value.includes("*") ? new URL(value) : undefined;
  return url?.href === `${url?.origin}/` ? url.origin : undefined;
});
const forwardedHeader = parsedText(
  "a header name such as X-User-Token that is none of the sidecar's own: not Authorization, X-API-Key, DPoP, AAC-*, X-AAC-*, A2A-*, a trace header or one that HTTP itself uses",
  (name) => (isForwardable(name) ? name.toLowerCase() : undefined),
);
/** Without quotes, YAML reads 1.0 and 0.3 as numbers. */
const agentProtocol = field(PROTOCOLS.map((name) => `"${name}"`).join(" or "), (value) =>
  PROTOCOLS.find((name) => name === value || Number(name) === value),
);
const source = oneOf(["filesystem", "control_plane"]);

const validFor = parsedText(
  'a duration of at most 24h, which is the longest that a chain can last, such as "90s", "+5m" or "1h30m"',
  (value) => {
    const ms = parseDuration(value);
    return ms !== undefined && ms <= MAX_CHAIN_SECONDS * 1000 ? ms : undefined;
  },
);

const rate = parsedText(RATE_HINT, parseRate);

const budget = parsedText(
  "a whole number of minor units and a period, such as 10000/d or 500/12h",
  (value): PeriodBudget | undefined => {
    const [, count, length, unit] = /^(\d+)\/(\d*)([smhd])$/.exec(value) ?? [];
    const [limit, periodMs] = [parseAmount(count), parseDuration(`${length || 1}${unit}`)];
    return limit === undefined || periodMs === undefined ? undefined : { limit, periodMs };
  },
);

const access = block({
  filter_mode: oneOf(["whitelist", "blacklist"]).default("whitelist"),
  discoverable: flag.default(false),
  allow_public_egress: flag.default(false),
  require_verified_human: flag.default(false),
  same_organization: oneOf(["allow", "rules"]).default("allow"),
  rules: list(
    block({
      peer: text(SUBJECT_RULE, isSubject),
      action: oneOf(["allow", "block"]),
      direction: oneOf(["inbound", "outbound", "both"]).default("both"),
      class: text("the name of a class").optional(),
    }),
  ).default([]),
  rate_limits: block({
    total: rate.optional(),
    per_caller: rate.optional(),
    per_organization: rate.optional(),
  }).default({}),
});

/** What an `access` block that sets nothing amounts to. */
export const ACCESS_DEFAULTS = access.parse({});

const replayProtection = block({
  backend: oneOf(["memory", "valkey"]),
  deployment_profile: oneOf(["basic", "ha-retained-write-safe"]).optional(),
  memory_max_entries: whole(1, 1_000_000).default(100_000),
  url: text("a valkeys:// URL").optional(),
  connect_timeout_ms: whole(1, 60_000).default(VALKEY_DEFAULTS.connect_timeout_ms),
  operation_timeout_ms: whole(1, 60_000).default(VALKEY_DEFAULTS.operation_timeout_ms),
  max_connections: whole(1, 4096).default(VALKEY_DEFAULTS.max_connections),
  cold_start_quarantine_seconds: whole(0, DAY_SECONDS).default(VALKEY_DEFAULTS.cold_start_quarantine_seconds),
});

export const databaseUrl = text("a postgres:// URL").transform((given, context) => {
  const address = parseDatabaseUrl(given);
  if (typeof address === "string") context.addIssue({ code: "custom", message: address });
  return address as DatabaseAddress;
});

function sidecar(files: FileFields) {
  return block({
    loopback_port: port.default(8080),
    external_port: port.default(9443),
    loopback_bind_address: address.default("127.0.0.1"),
    external_bind_address: address.default("0.0.0.0"),
    tls_cert_file: files.chain.optional(),
    tls_key_file: files.tlsKey.optional(),
    tls_ca_file: files.roots.optional(),
    agent_invoke_url: httpUrl.optional(),
    agent_invoke_auth: block({ secret_file: files.secret }).optional(),
    agent_invoke_context: block({ include_full_prior_payloads: flag.optional() }).optional(),
    dev_mode: flag.default(false),
    log_level: oneOf(LOG_LEVELS).default("info"),
    telemetry: block({
      sink: text("stdout, none or the path of a file").default("stdout"),
      rotate_bytes: whole(0).default(64 * 1024 * 1024),
      keep_files: whole(1).optional(),
      otlp_endpoint: httpUrl.optional(),
      otlp_ca_file: files.roots.optional(),
      central_forward: block({ control_plane_url: httpUrl, api_key_file: files.path }).optional(),
    }).prefault({}),
    state_dir: files.path.optional(),
    new_state_until: moment.optional(),
    database_url: databaseUrl.optional(),
    database_url_file: files.databaseUrl.optional(),
  });
}

function a2a(files: FileFields) {
  return block({
    profile: oneOf(["unary", "full", "hosted"]).default("unary"),
    public_base_url: parsedText(BASE_URL_RULE, baseUrlOf),
    public_tls_ca_file: files.roots.optional(),
    local_handler_url: httpUrl.optional(),
    agent_protocol: agentProtocol.default("1.0"),
    allowed_url_origins: list(linkOrigin).default([]),
    forward_headers: list(forwardedHeader).default([]),
    max_request_body_bytes: whole(1, 2 ** 28),
    deadline_seconds: whole(1, 60),
    max_wait_seconds: whole(1, DAY_SECONDS / 2).default(A2A_DEFAULTS.max_wait_seconds),
    repeat_window: field(`${DURATION_HINT}, or false`, (value) =>
      typeof value === "string" ? parseDuration(value) : value === false ? value : undefined,
    ).optional(),
    shared_contexts: flag.default(false),
    max_concurrent_requests: whole(1),
    max_json_nesting_depth: whole(1, 32),
    max_json_nodes: whole(1, 1_000_000),
    max_delegation_depth: whole(1, 127).default(A2A_DEFAULTS.max_delegation_depth),
    card_signing_key_file: files.signingKeys.optional(),
    agent_card: cardSchema.default({}),
    card_access: oneOf(["public", "callers"]).default("public"),
    amount_pointer: parsedText("a JSON Pointer, such as /order/total", parsePointer).optional(),
    ai_label: field("a sentence, or false", (value) =>
      value === false || (typeof value === "string" && value.trim() !== "" && value.length <= 1024) ? value : undefined,
    ).default(DEFAULT_LABEL),
    tasks: block({
      retention: duration.default(30 * DAY_SECONDS * 1000),
      max_per_caller: whole(1).optional(),
      max_bytes_per_organization: whole(1).optional(),
      max_open_per_caller: whole(1).default(DEFAULT_MAX_OPEN),
    }).prefault({}),
    push: block({
      allowed_origins: list(webhookOrigin).default([]),
      ca_file: files.roots.optional(),
      proxy: proxyUrl.optional(),
    }).prefault({}),
    continuation_authority: block({ retention_seconds: whole(1) }).optional(),
    egress_idempotency: block({
      state_file: text("a path"),
      retention_seconds: whole(120, DAY_SECONDS),
      max_entries_per_pair: whole(1),
      max_cached_response_body_bytes: whole(203),
      max_reserved_cached_bytes_per_pair: whole(1),
    }).optional(),
  });
}

function destination(files: FileFields) {
  return block({
    url: httpUrl.optional(),
    audience_pattern: spiffeId.optional(),
    predicates,
    valid_for: validFor.optional(),
    timeout_ms: whole(1, 9_223_372_036_000).optional(),
    class_of_action: text("the name of a class").optional(),
    streaming: flag.default(true),
    public: flag.default(false),
    own_authority: flag.default(false),
    ca_file: files.roots.optional(),
    proxy: proxyUrl.optional(),
    card_url: secureUrl.optional(),
    interface_url: secureUrl.optional(),
    api_key_file: files.apiKey.optional(),
    api_key_header: parsedText("a header's name, such as X-Api-Key", keyHeaderNamed).optional(),
    oauth: block({
      client_id: text("the client's id, in quotes if it looks like a number"),
      client_secret_file: files.apiKey,
      token_url: secureUrl,
      scope: text("the scopes, separated by spaces").optional(),
    }).optional(),
    card_key_file: files.cardKey.optional(),
  });
}

function identityProvider(files: FileFields) {
  return block({
    name: text("1 to 64 of a-z, 0-9, _, . and -, starting with a letter", (value) => PROVIDER_NAME.test(value)),
    issuer: text(
      "the provider's exact issuer, an https:// URL without a query",
      (value) => isSecureUrl(value) && isIssuerText(value),
    ),
    audience: text("the aud of the access tokens that are meant for this sidecar"),
    token_type: oneOf(["at+jwt", "JWT"]).default("at+jwt"),
    jwks_file: files.keySet.optional(),
    ca_file: files.roots.optional(),
    proxy: proxyUrl.optional(),
  });
}

/** The schema of every setting. Rules that relate two settings are in `checks.ts`. */
export function settingsSchema(files: FileFields) {
  const polling = {
    control_plane_url: secureUrl.optional(),
    refresh_interval: duration.optional(),
    max_stale: duration.optional(),
  };
  return block({
    schema_version: field('"1.0"', (value) => (value === "1.0" || value === 1 ? "1.0" : undefined)).optional(),
    sidecar: sidecar(files),
    tenant: block({
      id: tenantId,
      key_id: text("the root key's id", (value) => ROOT_KEY_ID.test(value)).optional(),
      signing_key_file: files.rootKey.optional(),
      signing_key_algorithm: oneOf(["ed25519", "es256"]).optional(),
    }),
    agent: block({
      spiffe_id: spiffeId,
      svid_key_file: files.signingKey,
      svid_cert_file: files.chain,
      attestation_key_file: files.signingKey.optional(),
      attestation_cert_file: files.chain.optional(),
    }),
    signers: refused(
      "remote signers such as Azure Key Vault are not supported; remove it, and use tenant.signing_key_file and agent.attestation_key_file",
    ),
    trust_anchors: block({
      source,
      directory: files.path.optional(),
      tenant_ids: list(tenantId).default([]),
      ...polling,
    }),
    spiffe_bundles: block({
      source,
      directory: files.path.optional(),
      trust_domains: list(text("a trust domain in lower case, without spiffe://", isTrustDomain)).default([]),
      endpoints: named(block({ url: secureUrl, ca_file: files.roots.optional() })).default({}),
      ...polling,
    }).optional(),
    workload_projection: block({
      source: oneOf(["control_plane", "static"]),
      control_plane_url: httpUrl.optional(),
      api_key_file: files.path.optional(),
      static_workloads: named(tenantId).default({}),
    }).optional(),
    replay_protection: replayProtection,
    state_store: block({
      hot: block({ source: oneOf(["in-process"]).optional() }).optional(),
      cold: refused("is not supported in any form; remove it"),
    }).optional(),
    timeouts: block({
      agent_invoke_timeout_seconds: seconds.default(DEFAULT_TIMEOUT_SECONDS),
      cross_org_dispatch_timeout_seconds: seconds.default(DEFAULT_TIMEOUT_SECONDS),
    }).prefault({}),
    classes_of_action: named(
      block({
        predicates,
        valid_for: validFor,
        budget: budget.optional(),
        audience_self: text("a SPIFFE ID, or a pattern that ends in /*", isSpiffePattern).optional(),
      }),
    ).default({}),
    destinations: named(destination(files)).default({}),
    authority: block({ trusted_relays: list(parsedText(TRUSTED_RELAY_HINT, parseTrustedRelay)).default([]) }).prefault(
      {},
    ),
    a2a: a2a(files).optional(),
    access: access.optional(),
    identity_providers: list(identityProvider(files)).default([]),
  });
}

export type Settings = z.output<ReturnType<typeof settingsSchema>>;
export type A2aSettings = NonNullable<Settings["a2a"]>;
export type DestinationSettings = Settings["destinations"][string];
