import { existsSync, statSync } from "node:fs";
import { dirname } from "node:path";
import type { Config } from "../../config/load.ts";
import { shellWord } from "../command.ts";
import type { Site } from "../context.ts";
import { SITE_FILES } from "../site-files.ts";
import { counted } from "../wording.ts";
import { type Finding, Findings } from "./finding.ts";

const [OTHERS_READ, OTHERS_WRITE, STICKY] = [0o004, 0o002, 0o1000];
const NOT_OWNER = { read: 0o044, enter: 0o011 };

function existing(paths: readonly (string | undefined)[]): string[] {
  return [...new Set(paths)].flatMap((path) => (path && existsSync(path) ? [path] : []));
}

function secretsOf({ config, policy }: Site): string[] {
  const { sidecar, tenant, agent, a2a, destinations, source } = config;
  const named = [
    sidecar.tls_key_file,
    sidecar.agent_invoke_auth?.secret_file,
    tenant.signing_key_file,
    agent.svid_key_file,
    agent.attestation_key_file,
    a2a?.card_signing_key_file,
    ...Object.values(destinations).map((destination) => destination.api_key_file),
  ];
  return existing([
    ...named.map((file) => file?.path),
    ...policy.outside_agents.map((outside) => outside.api_key_file),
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

/** A file that root has made or replaced is often out of reach of the user who owns the state, and runs the sidecar. */
function checkOwners({ sidecar }: Config, paths: readonly string[], findings: Findings): void {
  const service = sidecar.state_dir ? statSync(sidecar.state_dir, { throwIfNoEntry: false })?.uid : undefined;
  for (const path of service ? paths : []) {
    const stats = statSync(path);
    const { uid, mode } = stats;
    if (uid === service || mode & (stats.isDirectory() ? NOT_OWNER.enter : NOT_OWNER.read)) continue;
    const message = `${path} cannot be read by user ${service}, who owns the state folder`;
    findings.add("failed", "owner", message, `Run: chown ${service} ${shellWord(path)}`);
  }
}

/** Who can read the secrets, and who can change what is trusted. Sharing through a group is the operator's choice. */
export function checkFiles(site: Site): Finding[] {
  const { config } = site;
  const findings = new Findings("files");
  const secrets = secretsOf(site);
  const read = existing([config.source.path, ...config.files.keys(), ...trustFilesOf(config)]);
  for (const path of secrets) {
    if (!(statSync(path).mode & OTHERS_READ)) continue;
    findings.add("failed", "mode", `${path} is a secret that any user may read`, `Run: chmod o= ${shellWord(path)}`);
  }
  const trustFolders = [config.trust_anchors.directory, config.spiffe_bundles?.directory];
  const all = existing([...read, ...secrets]);
  for (const path of existing([...all, ...all.map(dirname)])) {
    const { mode } = statSync(path);
    // In a sticky folder others can only add files, which matters only where every file is trusted.
    if (!(mode & OTHERS_WRITE) || (mode & STICKY && !trustFolders.includes(path))) continue;
    findings.add("failed", "mode", `any user may change ${path}`, `Run: chmod o-w ${shellWord(path)}`);
  }
  checkOwners(config, existing([...read, ...read.map(dirname)]), findings);
  if (findings.all.length === 0) {
    findings.ok("mode", `other users can read none of ${counted(secrets.length, "secret")}, and change no file`);
  }
  return findings.all;
}
