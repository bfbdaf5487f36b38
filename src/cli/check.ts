import { accessSync, constants, existsSync, statSync } from "node:fs";
import { dirname } from "node:path";
import { A2A_PATH } from "../a2a/card.ts";
import { credentialFaults, receiptCredentialOf } from "../config/credentials.ts";
import { tenantResolver } from "../config/derive.ts";
import { destinationsOf } from "../config/destinations.ts";
import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import type { Config } from "../config/load.ts";
import { ConfigError } from "../config/source.ts";
import { type StatePaths, statePathsOf } from "../config/state-paths.ts";
import { warningsOf } from "../config/warnings.ts";
import { acceptedSecrets } from "../http/pairing-secret.ts";
import { sha256 } from "../identity/keys.ts";
import { isTenantId, type SpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import { messageOf } from "../lib/errors.ts";
import { describeLosses } from "../store/lost-state.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE } from "../store/policy-schema.ts";
import { canBeClosed, othersMayWrite, stateFolderProblem } from "../store/private-paths.ts";
import { stateFileProblem } from "../store/sqlite/open.ts";
import { eachAgent, type ReadAgent } from "./agent-options.ts";
import { type Command, tell } from "./command.ts";
import { lostFilesOf, MIGRATION_OPTIONS, migrationFlags, openSite, type Site } from "./context.ts";

export interface CheckResult {
  /** Problems that would stop the sidecar from starting, or would fail calls. */
  errors: string[];
  warnings: string[];
}

function writeProblem(path: string): string | undefined {
  try {
    accessSync(existsSync(path) ? path : dirname(path), constants.W_OK);
    return undefined;
  } catch {
    return `${path} cannot be written. Create its folder, and give that to the user that runs the sidecar.`;
  }
}

function stateProblems({ sidecar, added }: Config, { folder, working, outcomes }: StatePaths): (string | undefined)[] {
  const { sink } = sidecar.telemetry;
  // The sidecar makes an added agent's folder inside its own when that agent is first called.
  if (added && folder && !existsSync(folder)) return [];
  const isInNewFolder = (path: string): boolean => dirname(path) === folder && !existsSync(folder);
  const files = [working, outcomes].flatMap((path) => (path && !isInNewFolder(path) ? [path] : []));
  return [
    folder && (stateFolderProblem(folder) ?? writeProblem(folder)),
    ...files.map((path) => stateFileProblem(path) ?? writeProblem(path)),
    sink === "stdout" || sink === "none" || isInNewFolder(sink) ? undefined : writeProblem(sink),
  ];
}

function destinationWarnings({ config, policy, trust }: Site, errors: string[]): string[] {
  const tenantOf = tenantResolver(config, trust);
  const published = config.spiffe_bundles?.source === "control_plane" ? config.spiffe_bundles.trust_domains : [];
  const destinations = destinationsOf(config, policy, (error) => errors.push(messageOf(error)));
  return [...destinations.values()].flatMap((destination) => {
    if (destination.kind !== "aac") return [];
    const { name, terms, url, receiveUrl } = destination;
    const warnings: [unknown, string][] = [
      [url.startsWith("http:") && !config.sidecar.dev_mode, "is reached over plain HTTP; give it an https URL"],
      [
        config.a2a && !DESTINATION_NAME.test(name),
        `cannot be dispatched to over A2A; rename it to ${DESTINATION_NAME_RULE}`,
      ],
      [
        config.sidecar.agent_invoke_url &&
          !receiveUrl.endsWith(A2A_PATH) &&
          !destination.tenantId &&
          !tenantOf(terms.audience as SpiffeId) &&
          !published.includes(trustDomainOf(terms.audience)),
        `has no known tenant, so its receipts would be workload_unresolved; add ${terms.audience} to workload_projection.static_workloads`,
      ],
    ];
    return warnings.flatMap(([applies, warning]) => (applies ? [`destination ${name} ${warning}`] : []));
  });
}

/** The vendor's sidecar writes no peer file, so its peers are trusted through the configuration. */
function mayHaveVendorPeers({ config, trust }: Site): boolean {
  const tenants = [...trust.configuredNames()].filter(isTenantId).concat(config.trust_anchors.tenant_ids);
  return !config.sidecar.state_dir || tenants.some((tenant) => tenant !== config.tenant.id);
}

/** Runs every check that needs no port, no state lock and no network. */
export function checkSite(
  site: Site,
  { trustedRelays, forgetVendorRetries }: ReturnType<typeof migrationFlags>,
): CheckResult {
  const { config } = site;
  const paths = statePathsOf(config, Date.now());
  const errors = stateProblems(config, paths).filter((problem) => problem !== undefined);
  const losses = config.added ? [] : lostFilesOf(config);
  if (losses.length > 0) errors.push(describeLosses(losses));
  const warnings = [...warningsOf(config), ...destinationWarnings(site, errors)];
  for (const [setting, certificate] of ownCertificates(config)) {
    const { state, text } = expiryOfCertificate(certificate, Date.now());
    if (state !== "valid") (state === "expiring" ? warnings : errors).push(`${setting}: the certificate ${text}`);
  }
  // These are only warnings, because peers may trust other CAs, and a proxy may show them another certificate.
  for (const [setting, fault] of credentialFaults(config, site.trust, Date.now()))
    warnings.push(`${setting}: ${fault}`);
  if (config.sidecar.agent_invoke_url && !receiptCredentialOf(config)) {
    warnings.push("the agent cannot settle; if it should, set agent.attestation_key_file and attestation_cert_file");
  }
  const folder = paths.folder && statSync(paths.folder, { throwIfNoEntry: false });
  if (folder && othersMayWrite(folder) && canBeClosed(folder))
    warnings.push(`other users may write in ${paths.folder} until the sidecar starts; run: chmod 700 ${paths.folder}`);
  if (paths.vendorRetries) (forgetVendorRetries ? warnings : errors).push(paths.vendorRetries);
  if (mayHaveVendorPeers(site) && trustedRelays.length + config.authority.trusted_relays.length === 0) {
    warnings.push(
      "a relayed chain needs a seal from each earlier hop, which the vendor's sidecar does not add; if one is upstream of a peer that relays to this agent, start with --trusted-relay ID=TENANT, naming that peer's SPIFFE ID and the tenant that starts the chains",
    );
  }
  return { errors, warnings };
}

/** An agent that has another's pairing secret can send with that one's identity, and can pose as the sidecar to it. */
function sharedSecretProblems(agents: readonly ReadAgent[]): string[] {
  const holders = new Map<string, string>();
  return agents.flatMap(({ name, config }) => {
    const secret = config?.sidecar.agent_invoke_auth?.secret_file.content;
    const others = (secret ? acceptedSecrets(secret) : []).map((one) => holders.getOrInsert(sha256(one), name));
    const other = others.find((holder) => holder !== name);
    return other
      ? `agent ${name}: it has the pairing secret of ${other}, so each can act as the other; give it a secret of its own in sidecar.agent_invoke_auth.secret_file`
      : [];
  });
}

/** The site's own result, and then what is different for each added agent. */
function checkEveryAgent(site: Site, flags: ReturnType<typeof migrationFlags>): CheckResult {
  const shared = checkSite(site, flags);
  const all = structuredClone(shared);

  const agents = eachAgent(site);
  all.errors.push(...sharedSecretProblems(agents));
  for (const { name, config, problem } of agents.slice(1)) {
    const own = config ? checkSite({ ...site, config }, flags) : { errors: problem?.split("\n") ?? [], warnings: [] };
    for (const kind of ["errors", "warnings"] as const) {
      const added = own[kind].filter((text) => text.startsWith("agent.") || !shared[kind].includes(text));
      all[kind].push(...added.map((text) => `agent ${name}: ${text}`));
    }
  }
  return all;
}

export const check: Command = {
  options: MIGRATION_OPTIONS,
  async run(input) {
    const flags = migrationFlags(input);
    const site = await openSite(input.configPath, { offline: true }).catch((error: unknown) => {
      const errors = messageOf(error).split("\n");
      input.result(
        { ok: false, errors, warnings: [], problems: error instanceof ConfigError ? error.problems : undefined },
        "",
      );
      throw error;
    });
    const { errors, warnings } = checkEveryAgent(site, flags);
    for (const warning of warnings) tell(`warning: ${warning}`);
    for (const error of errors) tell(`error: ${error}`);
    const ok = errors.length === 0;
    input.result({ ok, errors, warnings }, ok ? `${site.config.source.path} is valid.` : "");
    return ok ? 0 : 1;
  },
};
