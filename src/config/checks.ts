import type { KeyObject } from "node:crypto";
import { isAbsolute } from "node:path";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { A2A_PATH, type AgentDescription, UNARY_MODES } from "../a2a/card.ts";
import { ACKNOWLEDGEMENT_BYTES } from "../api/local/dispatch.ts";
import { type Key, keyFingerprint } from "../identity/keys.ts";
import { providerOf } from "../identity/provider-names.ts";
import { isSpiffeId, isTrustDomain, matchesPattern } from "../identity/spiffe.ts";
import { misdirectedKind } from "../peers/peers.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE } from "../store/policy-schema.ts";
import { valkeyUrlProblem } from "../store/valkey/client.ts";
import { databaseOf } from "./database.ts";
import type { Chain, Loaded } from "./file-fields.ts";
import {
  type A2aSettings,
  DEFAULT_MAX_OPEN,
  type DestinationSettings,
  MAX_TASKS_PER_CALLER,
  type Settings,
} from "./schema.ts";
import type { KeyPath } from "./source.ts";

/** The settings that passed the schema. One that did not is absent, and its error has already been reported. */
export type PartialSettings = { [Section in keyof Settings]?: Partial<Settings[Section]> };

/** Reports `message` at `key` if `isWrong`, unless that key or one of `related` is already reported. */
export type Refuse = (isWrong: unknown, key: string | KeyPath, message: string, ...related: string[]) => void;

function sameKey(a: KeyObject | undefined, b: KeyObject | undefined): boolean {
  return a !== undefined && b !== undefined && keyFingerprint(a) === keyFingerprint(b);
}

function checkPair(
  refuse: Refuse,
  [certKey, chain]: [string, Loaded<Chain> | undefined],
  [keyKey, key]: [string, KeyObject | undefined],
): void {
  refuse(chain && !key, keyKey, `is missing; give it together with ${certKey}`);
  refuse(key && !chain, certKey, `is missing; give it together with ${keyKey}`);
  const matches = !chain || !key || sameKey(chain.content[0].x509.publicKey, key);
  refuse(!matches, certKey, `its first certificate is not for the key in ${keyKey}; supply a matching pair`);
}

function checkKeys({ sidecar = {}, tenant = {}, agent = {}, a2a }: PartialSettings, refuse: Refuse): void {
  const keyOf = (file: Loaded<Key> | undefined): KeyObject | undefined => file?.content.object;
  const [root, svid, attestation] = [tenant.signing_key_file, agent.svid_key_file, agent.attestation_key_file].map(
    keyOf,
  );
  checkPair(
    refuse,
    ["sidecar.tls_cert_file", sidecar.tls_cert_file],
    ["sidecar.tls_key_file", sidecar.tls_key_file?.content],
  );
  for (const [kind, key] of [
    ["svid", svid],
    ["attestation", attestation],
  ] as const) {
    const chain = agent[`${kind}_cert_file`];
    checkPair(refuse, [`agent.${kind}_cert_file`, chain], [`agent.${kind}_key_file`, key]);
    const isOurs = !chain || !agent.spiffe_id || chain.content[0].uris.includes(agent.spiffe_id);
    refuse(!isOurs, `agent.${kind}_cert_file`, "does not name agent.spiffe_id; supply this agent's certificate");
  }
  refuse(sameKey(root, svid), "tenant.signing_key_file", "is also the SVID key; give each its own");
  refuse(
    sameKey(attestation, root) || sameKey(attestation, svid),
    "agent.attestation_key_file",
    "is also the root or SVID key; give each its own",
  );
  refuse(root && !tenant.key_id, "tenant.key_id", "is missing; give the id by which peers know the root key");
  const algorithm = tenant.signing_key_file?.content.algorithm === "ES256" ? "es256" : "ed25519";
  refuse(
    root && (tenant.signing_key_algorithm ?? algorithm) !== algorithm,
    "tenant.signing_key_algorithm",
    `does not fit tenant.signing_key_file; give ${algorithm}`,
  );
  refuse(
    a2a?.card_signing_key_file?.content.some((key) => key.algorithm === "EdDSA"),
    "a2a.card_signing_key_file",
    "is not a P-256 key; supply one",
  );
}

function checkSidecar({ sidecar = {}, a2a }: PartialSettings, refuse: Refuse): void {
  refuse(
    sidecar.loopback_port === sidecar.external_port,
    "sidecar.external_port",
    "is also sidecar.loopback_port; give each listener its own",
  );
  refuse(
    !sidecar.dev_mode && sidecar.loopback_bind_address !== "127.0.0.1",
    "sidecar.loopback_bind_address",
    "would open the agent's own routes to others; give 127.0.0.1, or set sidecar.dev_mode",
  );
  refuse(
    !sidecar.agent_invoke_auth && (a2a || !sidecar.dev_mode),
    "sidecar.agent_invoke_auth.secret_file",
    "is missing; name a file of at least 32 bytes that the agent also has",
  );
  refuse(
    sidecar.database_url && sidecar.database_url_file,
    "sidecar.database_url_file",
    "is given beside sidecar.database_url; keep one",
  );
  refuse(
    databaseOf(sidecar) && !sidecar.state_dir,
    "sidecar.state_dir",
    "is missing; with a database, each replica still needs a folder of its own",
  );
  const sink = sidecar.telemetry?.sink ?? "stdout";
  refuse(
    !["stdout", "none"].includes(sink) && !isAbsolute(sink) && !(sidecar.state_dir && /[./]/.test(sink)),
    "sidecar.telemetry.sink",
    "is not valid; give stdout, none or an absolute path",
    "sidecar.state_dir",
  );
}

function checkTrust(settings: PartialSettings, refuse: Refuse): void {
  const { sidecar, trust_anchors, spiffe_bundles, workload_projection } = settings;
  refuse(!spiffe_bundles && !sidecar?.dev_mode, "spiffe_bundles", "is missing; say which CAs vouch for callers");
  const sections = [
    ["trust_anchors", "tenant_ids", trust_anchors?.tenant_ids],
    ["spiffe_bundles", "trust_domains", spiffe_bundles?.trust_domains],
  ] as const;
  for (const [kind, listKey, names] of sections) {
    const { source, directory, control_plane_url } = settings[kind] ?? {};
    const isPolled = source === "control_plane";
    refuse(source === "filesystem" && !directory, `${kind}.directory`, "is missing; name the folder");
    refuse(isPolled && !control_plane_url, `${kind}.control_plane_url`, "is missing; give the URL to poll");
    refuse(isPolled && !names?.length, `${kind}.${listKey}`, "is missing or empty; list those to trust");
  }
  for (const name of Object.keys(spiffe_bundles?.endpoints ?? {})) {
    const problem = "is not a trust domain; give one in lower case, without spiffe://";
    refuse(!isTrustDomain(name), ["spiffe_bundles", "endpoints", name], problem);
  }
  for (const id of Object.keys(workload_projection?.static_workloads ?? {})) {
    refuse(!isSpiffeId(id), ["workload_projection", "static_workloads", id], "is not a SPIFFE ID; correct it");
  }
}

function checkReplay({ sidecar, a2a, replay_protection = {} }: PartialSettings, refuse: Refuse): void {
  const { backend, deployment_profile: profile, url } = replay_protection;
  const fitting = backend === "valkey" ? "ha-retained-write-safe" : "basic";
  refuse(
    backend && profile !== fitting && !(backend === "memory" && !profile && sidecar?.dev_mode),
    "replay_protection.deployment_profile",
    `does not fit the backend; give ${fitting}`,
  );
  const problem = url ? valkeyUrlProblem(url) : "is missing; give valkeys://user:password@host:6379/0";
  refuse(backend === "valkey" && problem, "replay_protection.url", problem ?? "");
  refuse(
    backend === "valkey" && capabilitiesOf(a2a?.profile).openTasks && !databaseOf(sidecar ?? {}),
    "sidecar.database_url",
    `is missing, and replicas in the ${a2a?.profile} profile need it; set it, stop every replica, and run \`aac-sidecar state import\` at each`,
    "sidecar.database_url_file",
  );
}

/** The setting that bounds how long one send may take, and its value. */
function longestWait(a2a: Partial<A2aSettings>): [key: string, seconds: number] {
  const key = capabilitiesOf(a2a.profile).openTasks ? "max_wait_seconds" : "deadline_seconds";
  return [`a2a.${key}`, a2a[key] ?? Number.NaN];
}

/** The card must not offer what the unary profile refuses. */
function checkUnaryCard(card: AgentDescription, refuse: Refuse): void {
  const at = (...path: KeyPath): KeyPath => ["a2a", "agent_card", ...path];
  const checkModes = (modes: string[] | undefined, ...path: KeyPath): void => {
    const message = `is not valid; give ${UNARY_MODES.join(" or ")}, or set a2a.profile: full`;
    for (const [index, mode] of (modes ?? []).entries())
      refuse(!UNARY_MODES.includes(mode), at(...path, index), message);
  };
  for (const key of ["extensions", "streaming"] as const)
    refuse(card[key], at(key), "is not in the unary profile; remove it, or set a2a.profile: full");
  checkModes(card.defaultInputModes, "default_input_modes");
  checkModes(card.defaultOutputModes, "default_output_modes");
  for (const [index, skill] of (card.skills ?? []).entries()) {
    checkModes(skill.inputModes, "skills", index, "input_modes");
    checkModes(skill.outputModes, "skills", index, "output_modes");
  }
}

function checkA2a({ sidecar, a2a }: PartialSettings, refuse: Refuse): void {
  if (!a2a?.profile) return;
  const { profile, local_handler_url: handler } = a2a;
  const { hostsTasks, vendorContract } = capabilitiesOf(profile);
  const hasPush = a2a.push?.allowed_origins.length;
  refuse(hasPush && vendorContract, "a2a.push.allowed_origins", "needs tasks; remove it, or set a2a.profile: full");
  refuse(
    hasPush && !a2a.card_signing_key_file,
    "a2a.card_signing_key_file",
    "is missing; supply a P-256 key, which also signs push notifications",
  );
  const { max_open_per_caller: maxOpen = 0, max_per_caller: maxKept = MAX_TASKS_PER_CALLER.onDisk } = a2a.tasks ?? {};
  refuse(
    hostsTasks && maxOpen !== DEFAULT_MAX_OPEN && maxOpen > maxKept,
    "a2a.tasks.max_open_per_caller",
    `is over a2a.tasks.max_per_caller, which counts open tasks too; give at most ${maxKept}, or raise that`,
  );
  refuse(!handler && !hostsTasks, "a2a.local_handler_url", "is missing; give the URL of the agent's handler");
  if (vendorContract) {
    const advice = "is outside the unary profile; remove it, or set a2a.profile: full";
    refuse(a2a.agent_protocol && a2a.agent_protocol !== "1.0", "a2a.agent_protocol", advice);
    refuse(a2a.allowed_url_origins?.length, "a2a.allowed_url_origins", advice);
    refuse(a2a.forward_headers?.length, "a2a.forward_headers", advice);
    checkUnaryCard(a2a.agent_card ?? {}, refuse);
    const hasPath = !handler || new URL(handler).href === new URL(A2A_PATH, handler).href;
    refuse(!hasPath, "a2a.local_handler_url", `must end in exactly ${A2A_PATH}; or set a2a.profile: full`);
    refuse(
      Number(a2a.max_json_nodes) > 10_000,
      "a2a.max_json_nodes",
      "is over 10000; lower it, or set a2a.profile: full",
    );
  } else {
    refuse(!sidecar?.state_dir, "sidecar.state_dir", `is missing; the ${profile} profile needs a folder for its state`);
  }
}

function checkSending({ sidecar, a2a = {} }: PartialSettings, refuse: Refuse): void {
  const { continuation_authority: continuation, egress_idempotency: egress } = a2a;
  refuse(egress && !continuation, "a2a.continuation_authority", "is missing; give both sending blocks or neither");
  refuse(continuation && !egress, "a2a.egress_idempotency", "is missing; give both sending blocks or neither");
  if (!egress) return;
  const at = (key: string): string => `a2a.egress_idempotency.${key}`;
  const isRelative = egress.state_file && !isAbsolute(egress.state_file) && !sidecar?.state_dir;
  refuse(isRelative, at("state_file"), "is relative; give an absolute path", "sidecar.state_dir");
  const [waitKey, wait] = longestWait(a2a);
  refuse(
    egress.retention_seconds < 2 * wait,
    at("retention_seconds"),
    `is under twice ${waitKey}; give at least ${2 * wait}`,
  );
  const needed = Number(a2a.max_request_body_bytes) + ACKNOWLEDGEMENT_BYTES;
  refuse(
    egress.max_cached_response_body_bytes < needed,
    at("max_cached_response_body_bytes"),
    `cannot hold a reply of a2a.max_request_body_bytes with its acknowledgement; give at least ${needed}`,
  );
  refuse(
    egress.max_reserved_cached_bytes_per_pair < egress.max_cached_response_body_bytes,
    at("max_reserved_cached_bytes_per_pair"),
    `leaves room for no outcome; give at least ${egress.max_cached_response_body_bytes}`,
  );
}

function checkDestination(
  settings: PartialSettings,
  refuse: Refuse,
  name: string,
  given: Partial<DestinationSettings>,
): void {
  const { a2a, timeouts, classes_of_action: classes } = settings;
  const at = (key: string): string[] => ["destinations", name, key];
  const isExternal = given.card_url !== undefined;
  const kind = `destinations.${name}.card_url`;
  refuse(
    isExternal && !DESTINATION_NAME.test(name),
    ["destinations", name],
    `cannot be dispatched to; rename it to ${DESTINATION_NAME_RULE}`,
  );
  for (const key of ["url", "audience_pattern", "valid_for"] as const) {
    refuse(!isExternal && !given[key], at(key), "is missing; give it, or card_url for an agent that has no AAC", kind);
  }
  for (const key of ["url", "audience_pattern", "valid_for", "class_of_action"] as const) {
    refuse(isExternal && given[key], at(key), "does not go with card_url; remove one of them");
  }
  const hasPredicates = Object.keys(given.predicates ?? {}).length > 0;
  refuse(isExternal && hasPredicates, at("predicates"), "cannot limit an agent that has no AAC; remove them");
  refuse(given.oauth && given.api_key_file, at("oauth"), "does not go with api_key_file; remove one of them");
  refuse(given.api_key_header && !given.api_key_file, at("api_key_file"), "is missing; api_key_header needs it");
  for (const key of ["api_key_file", "card_key_file", "oauth", "interface_url"] as const) {
    refuse(!isExternal && given[key], at(key), "goes only with card_url; remove it", kind);
  }
  refuse(
    given.class_of_action && classes && !Object.hasOwn(classes, given.class_of_action),
    at("class_of_action"),
    "is not in classes_of_action; name one that is",
  );
  if (!a2a?.egress_idempotency) return;
  const [waitKey, wait] = longestWait(a2a);
  const inherited = capabilitiesOf(a2a.profile).openTasks
    ? 0
    : Number(timeouts?.cross_org_dispatch_timeout_seconds) * 1000;
  refuse(
    (given.timeout_ms ?? Math.trunc(inherited)) > wait * 1000,
    at("timeout_ms"),
    `${given.timeout_ms ? "is" : "defaults to timeouts.cross_org_dispatch_timeout_seconds, which is"} over ${waitKey}; give at most ${wait * 1000}`,
  );
}

/** Refuses a block rule that would have no effect in a direction that it names. */
function checkBlocks({ access }: PartialSettings, refuse: Refuse): void {
  const problems = {
    destination: "stops only our calls to it; give direction: outbound, or name its SPIFFE ID to refuse its calls too",
    key: "only calls us, so an outbound block stops nothing; leave out direction",
  };
  for (const [index, rule] of (access?.rules ?? []).entries()) {
    const kind = rule.action === "block" && misdirectedKind(rule.peer, rule.direction);
    if (kind) refuse(true, ["access", "rules", index, "peer"], problems[kind]);
  }
}

function checkProviders(settings: PartialSettings, refuse: Refuse): void {
  const { identity_providers: providers, access, classes_of_action: classes, a2a } = settings;
  refuse(
    providers?.length && !capabilitiesOf(a2a?.profile).bearerCallers,
    "identity_providers",
    "need a2a.profile: full or hosted; set it, or remove them",
    "a2a",
  );
  for (const [index, provider] of (providers ?? []).entries()) {
    for (const key of ["name", "issuer"] as const) {
      const isRepeated = providers?.slice(0, index).some((other) => provider?.[key] && other?.[key] === provider[key]);
      refuse(isRepeated, ["identity_providers", index, key], "is also another provider's; give each its own");
    }
  }
  for (const [index, rule] of (access?.rules ?? []).entries()) {
    const at = (key: string): KeyPath => ["access", "rules", index, key];
    const provider = providerOf(rule.peer);
    refuse(
      provider && rule.action === "allow" && providers && !providers.some((one) => one?.name === provider),
      at("peer"),
      "names a provider that is not in identity_providers; add it there, or correct the name",
      "identity_providers",
    );
    if (rule.class === undefined) continue;
    refuse(!provider || rule.action !== "allow", at("class"), "goes only with a rule that allows idp:…; remove it");
    refuse(
      classes && !Object.hasOwn(classes, rule.class),
      at("class"),
      "is not in classes_of_action; name one that is",
    );
  }
}

/** Checks the rules that relate one setting to another. */
export function checkSettings(settings: PartialSettings, refuse: Refuse): void {
  for (const check of [
    checkSidecar,
    checkKeys,
    checkTrust,
    checkReplay,
    checkA2a,
    checkBudgets,
    checkSending,
    checkBlocks,
  ])
    check(settings, refuse);
  checkProviders(settings, refuse);
  for (const [name, given] of Object.entries(settings.destinations ?? {})) {
    if (given) checkDestination(settings, refuse, name, given);
  }
  const self = settings.agent?.spiffe_id;
  for (const [name, given] of Object.entries(settings.classes_of_action ?? {})) {
    refuse(
      self && given?.audience_self && !matchesPattern(given.audience_self, self),
      ["classes_of_action", name, "audience_self"],
      "does not cover agent.spiffe_id, so every peer would refuse its authority; correct or remove it",
    );
  }
}

/** A limit that the profile would not enforce must not look as if it held. */
function checkBudgets({ a2a, classes_of_action: classes = {} }: PartialSettings, refuse: Refuse): void {
  if (capabilitiesOf(a2a?.profile).budgets) return;
  const problem = "is enforced only with a2a.profile: full or hosted; set one of those, or remove it";
  refuse(a2a?.amount_pointer, "a2a.amount_pointer", problem, "a2a.profile");
  for (const [name, given] of Object.entries(classes))
    refuse(given?.budget, ["classes_of_action", name, "budget"], problem, "a2a.profile");
}
