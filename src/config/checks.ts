import { isAbsolute } from "node:path";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { providerOf } from "../identity/provider-names.ts";
import { isSpiffeId, isTrustDomain, matchesPattern } from "../identity/spiffe.ts";
import { misdirectedKind } from "../peers/peers.ts";
import { valkeyUrlProblem } from "../store/valkey/client.ts";
import { checkA2a, checkBudgets, checkDestination, checkSending } from "./a2a-checks.ts";
import { databaseOf } from "./database.ts";
import { checkKeys } from "./key-checks.ts";
import type { PartialSettings, Refuse } from "./partial-settings.ts";
import type { KeyPath } from "./source.ts";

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
    checkProviders,
  ])
    check(settings, refuse);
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
