import { existsSync, realpathSync, statSync } from "node:fs";
import { dirname } from "node:path";
import type { Config } from "../../config/load.ts";
import { shellWord } from "../command.ts";
import type { Site } from "../context.ts";
import { SITE_FILES } from "../site-files.ts";
import { counted } from "../wording.ts";
import { type Finding, Findings } from "./finding.ts";

const [OTHERS_READ, OTHERS_WRITE, STICKY] = [0o004, 0o002, 0o1000];

function existing(paths: readonly (string | undefined)[]): string[] {
  return [...new Set(paths)].flatMap((path) => (path && existsSync(path) ? [path] : []));
}

function holdsPassword({ sidecar, replay_protection, destinations }: Config): boolean {
  if (sidecar.database_url?.password) return true;
  const urls = [replay_protection.url, ...Object.values(destinations).map(({ proxy }) => proxy)];
  return urls.some((url) => url?.includes("@"));
}

function secretsOf({ config, policy }: Site): string[] {
  const { sidecar, tenant, agent, a2a, destinations, source } = config;
  const named = [
    sidecar.tls_key_file,
    sidecar.database_url_file,
    sidecar.agent_invoke_auth?.secret_file,
    tenant.signing_key_file,
    agent.svid_key_file,
    agent.attestation_key_file,
    a2a?.card_signing_key_file,
    ...Object.values(destinations).map((one) => one.api_key_file ?? one.oauth?.client_secret_file),
  ];
  return existing([
    ...named.map((file) => file?.path),
    ...policy.outside_agents.map((one) => one.api_key_file ?? one.oauth?.client_secret_file),
    holdsPassword(config) ? source.path : undefined,
    source.resolve(SITE_FILES.caKey),
    source.resolve(SITE_FILES.localToken),
  ]);
}

function trustFilesOf({ trust_anchors, spiffe_bundles }: Config): string[] {
  return existing([trust_anchors.directory, spiffe_bundles?.directory]).flatMap((cwd) => [
    cwd,
    ...new Bun.Glob("*.pem").scanSync({ cwd, absolute: true, onlyFiles: false }),
  ]);
}

/** Names the real path, so that the operator sees which file a link would make them change. */
function chmod(change: string, path: string): string {
  return `Run: chmod ${change} ${shellWord(realpathSync(path))}`;
}

/** Who can read the secrets, and who can change what is trusted. Sharing through a group is the operator's choice. */
export function checkFiles(site: Site): Finding[] {
  const { config } = site;
  const findings = new Findings("files");
  const secrets = secretsOf(site);
  const read = existing([config.source.path, ...config.files.keys(), ...trustFilesOf(config)]);
  for (const path of secrets) {
    if (!(statSync(path).mode & OTHERS_READ)) continue;
    findings.add("failed", "mode", `${path} is a secret that any user may read`, chmod("o=", path));
  }
  const trustFolders = [config.trust_anchors.directory, config.spiffe_bundles?.directory];
  const all = existing([...read, ...secrets]);
  for (const path of existing([...all, ...all.map(dirname)])) {
    const { mode } = statSync(path);
    // In a sticky folder others can only add files, which matters only where every file is trusted.
    if (!(mode & OTHERS_WRITE) || (mode & STICKY && !trustFolders.includes(path))) continue;
    findings.add("failed", "mode", `any user may change ${path}`, chmod("o-w", path));
  }
  if (findings.all.length === 0) {
    findings.ok("mode", `other users can read none of ${counted(secrets.length, "secret")}, and change no file`);
  }
  return findings.all;
}
