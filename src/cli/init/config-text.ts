import { stringify } from "yaml";
import { ACKNOWLEDGEMENT_BYTES } from "../../api/local/dispatch.ts";
import { SITE_FILES } from "../site-files.ts";
import type { DescribedAgent } from "./describe-agent.ts";
import type { Identity } from "./identity.ts";
import type { Plan } from "./plan.ts";

/** Holds a 5 MB file in base64. */
const BODY_BYTES = 8 * 1024 * 1024;
/** Over a thousand a second, sustained. It takes no disk space until it is used. */
const SENDS_PER_DAY = 100_000_000;

/** JSON's strings are YAML's too, and cannot be read as anything but text. */
const quoted = JSON.stringify;

function tlsSettings({ tls }: Plan): string {
  if (tls === "proxy") return "  # No TLS files: a proxy in front of this port ends TLS.";
  const { cert, key } = tls === "issue" ? { cert: SITE_FILES.tlsCert, key: SITE_FILES.tlsKey } : tls;
  return `  tls_cert_file: ${quoted(cert)}\n  tls_key_file: ${quoted(key)}`;
}

function agentSettings({ svid }: Plan): string {
  const { cert, key } = svid ?? { cert: SITE_FILES.svidCert, key: SITE_FILES.svidKey };
  const identity = `  svid_cert_file: ${quoted(cert)}\n  svid_key_file: ${quoted(key)}`;
  if (svid) return identity;
  return `${identity}
  attestation_cert_file: ${SITE_FILES.attestationCert} # signs the receipts of native delivery
  attestation_key_file: ${SITE_FILES.attestationKey}`;
}

/** A commented configuration that runs as it is. */
export function configText(
  plan: Plan,
  { spiffeId, tenantId, keyId }: Identity,
  { card, protocol = "1.0" }: DescribedAgent,
): string {
  // With the user's own SVID, the peer file carries their CA, so the CA of our TLS certificate must be named too.
  const tlsCa = plan.svid && plan.tls === "issue" ? SITE_FILES.caCert : plan.tlsCa;
  const isUnary = plan.profile === "unary";
  const outcomeBytes = BODY_BYTES + ACKNOWLEDGEMENT_BYTES;
  const cardText = stringify(card, { defaultStringType: "QUOTE_DOUBLE", defaultKeyType: "PLAIN", lineWidth: 0 });
  return `# Paths are relative to this file. After a change, run \`aac-sidecar check\` and send the sidecar SIGHUP.
schema_version: "1.0"

sidecar:
  external_bind_address: ${quoted(plan.listen.host)} # where peers and API keys call
  external_port: ${plan.listen.port}
  loopback_port: ${plan.loopbackPort} # where the agent calls, on 127.0.0.1
${tlsSettings(plan)}
  state_dir: ${SITE_FILES.state} # peers, keys, rules and tasks; the agent must not be able to write here
  agent_invoke_auth:
    secret_file: ${SITE_FILES.pairingSecret} # shared with the agent, and with nothing else
  # agent_invoke_url: http://127.0.0.1:8000/invoke # turns on native delivery
  log_level: info
  telemetry:
    sink: ${SITE_FILES.state}/audit.jsonl # or stdout, or none

tenant:
  id: ${tenantId}
  key_id: ${quoted(keyId)}
  signing_key_file: ${SITE_FILES.rootKey} # signs the root of each chain that this agent starts

agent:
  spiffe_id: ${spiffeId}
${agentSettings(plan)}

# Our own root key and CA. Those of peers come with \`aac-sidecar peer add\` and invitations.
trust_anchors:
  source: filesystem
  directory: ${SITE_FILES.trust}
spiffe_bundles:
  source: filesystem
  directory: ${SITE_FILES.trust}

replay_protection:
  backend: memory
  deployment_profile: basic
  memory_max_entries: 1000000 # each proof is remembered for about two minutes

timeouts:
  agent_invoke_timeout_seconds: 60
  cross_org_dispatch_timeout_seconds: 60

# The authority that this agent's messages carry.
classes_of_action:
  default:
    valid_for: 24h # as long as an approval may wait
    predicates: {} # such as {action: request_quote, amount_max: 5000}${isUnary ? "" : "\n    # budget: 10000/d # the most that this agent may grant under the class in a day"}

access:
  filter_mode: whitelist # another organization needs an allow rule, which \`peer add\` makes for its --direction
  # rate_limits: {total: 600/m, per_caller: 60/m, per_organization: 300/h}

a2a:
  profile: ${plan.profile} # unary, full (the agent has its own A2A server) or hosted (the sidecar keeps the tasks)
  public_base_url: ${quoted(plan.url)}${tlsCa ? `\n  public_tls_ca_file: ${quoted(tlsCa)} # what peers verify that address against` : ""}
  ${plan.handler ? `local_handler_url: ${quoted(plan.handler)}` : "# No local_handler_url: the agent reads events and replies to tasks."}${isUnary || !plan.handler ? "" : `\n  agent_protocol: "${protocol}" # what the agent speaks there: "1.0", "1.0-rest" (HTTP+JSON) or "0.3"`}
  card_signing_key_file: ${SITE_FILES.cardKey}
  agent_card:
${cardText.trimEnd().replace(/^/gm, "    ")}
  max_request_body_bytes: ${BODY_BYTES}
  max_json_nesting_depth: 32
  max_json_nodes: ${isUnary ? 10_000 : 100_000}
  max_concurrent_requests: 4096
  deadline_seconds: 60
  max_wait_seconds: 600 # in full and hosted, for a blocking send or a silent stream
  continuation_authority:
    retention_seconds: 3600 # how long the agent may pass on the authority of a call
  egress_idempotency:
    state_file: ${SITE_FILES.state}/outcomes.sqlite
    retention_seconds: 86400 # how long a retry gets the first outcome instead of sending again
    max_entries_per_pair: ${SENDS_PER_DAY}
    max_cached_response_body_bytes: ${outcomeBytes}
    max_reserved_cached_bytes_per_pair: ${SENDS_PER_DAY * outcomeBytes} # a bound for accounting, not disk space
`;
}
