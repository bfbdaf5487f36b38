import { isAbsolute } from "node:path";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { A2A_PATH, type AgentDescription, UNARY_MODES } from "../a2a/card.ts";
import { ACKNOWLEDGEMENT_BYTES } from "../api/local/dispatch.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE } from "../store/policy-schema.ts";
import type { PartialSettings, Refuse } from "./partial-settings.ts";
import { type A2aSettings, DEFAULT_MAX_OPEN, type DestinationSettings, MAX_TASKS_PER_CALLER } from "./schema.ts";
import type { KeyPath } from "./source.ts";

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

export function checkA2a({ sidecar, a2a }: PartialSettings, refuse: Refuse): void {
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

export function checkSending({ sidecar, a2a = {} }: PartialSettings, refuse: Refuse): void {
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

export function checkDestination(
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

/** A limit that the profile would not enforce must not look as if it held. */
export function checkBudgets({ a2a, classes_of_action: classes = {} }: PartialSettings, refuse: Refuse): void {
  if (capabilitiesOf(a2a?.profile).budgets) return;
  const problem = "is enforced only with a2a.profile: full or hosted; set one of those, or remove it";
  refuse(a2a?.amount_pointer, "a2a.amount_pointer", problem, "a2a.profile");
  for (const [name, given] of Object.entries(classes))
    refuse(given?.budget, ["classes_of_action", name, "budget"], problem, "a2a.profile");
}
