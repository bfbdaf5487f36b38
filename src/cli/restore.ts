import {
  chmodSync,
  closeSync,
  fsyncSync,
  mkdirSync,
  openSync,
  readdirSync,
  renameSync,
  rmdirSync,
  rmSync,
} from "node:fs";
import { join, resolve } from "node:path";
import { readPolicyHome } from "../config/load.ts";
import { ConfigSource } from "../config/source.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { syncDirectory } from "../lib/files.ts";
import { POLICY_ITEM } from "../store/lost-state.ts";
import { updatePolicyFile } from "../store/policy.ts";
import { damageIn, markRestored } from "../store/sqlite/copies.ts";
import { type Manifest, readArchive } from "./backup/archive.ts";
import { Relocation } from "./backup/relocate.ts";
import { type Command, shellWord, tell } from "./command.ts";
import { readNamedFile, untilStopped } from "./context.ts";
import { becomeOwnerOf } from "./site-owner.ts";
import { counted, utc } from "./wording.ts";

const STAGING = "restoring.tmp";

interface Restored {
  manifest: Manifest;
  configName: string;
  suspendedBecause: string | undefined;
  changes: string[];
}

/** Makes the staging folder in `target`, which must be new or empty. Returns the function that removes what it made. */
function prepare(target: string): () => void {
  try {
    const made = mkdirSync(target, { recursive: true, mode: 0o700 });
    if (readdirSync(target).some((name) => name !== "lost+found"))
      throw new OperatorError(`${target} is not empty, and a restore never overwrites. Name a new or empty folder.`);
    mkdirSync(join(target, STAGING), { mode: 0o700 });
    return () => {
      rmSync(join(target, STAGING), { recursive: true, force: true });
      if (made && readdirSync(target).length === 0) rmdirSync(target);
    };
  } catch (error) {
    if (error instanceof OperatorError) throw error;
    throw new OperatorError(`${target} cannot be used: ${messageOf(error)}. Name a folder that this user may write.`);
  }
}

/** Unpacks and checks the backup in `staging`, and makes it a site that is safe to start. */
async function stage(fd: number, file: string, staging: string, target: string): Promise<Restored> {
  const manifest = await readArchive(fd, file, staging);
  const damaged = (cause: string): OperatorError =>
    new OperatorError(`${file} is damaged (${cause}). Nothing was restored. Use another backup.`);
  const configName = manifest.files.find(({ kind }) => kind === "site_config")?.name;
  if (!configName) throw damaged("it holds no configuration");
  for (const folder of manifest.folders) mkdirSync(join(staging, folder), { recursive: true });

  const relocation = new Relocation(manifest.site_folder, staging, target);
  for (const { name, kind } of manifest.files) {
    if (kind === "site_config" || kind === "agent_config") relocation.configuration(name);
    if (kind !== "database") continue;
    const damage = damageIn(join(staging, name));
    if (damage) throw damaged(`${name}: ${damage}`);
    markRestored(join(staging, name), Date.now());
  }
  const restored = { manifest, configName, changes: relocation.changes };
  if (manifest.postgresql) return { ...restored, suspendedBecause: undefined };

  const { stateDir, inventory } = readPolicyHome(new ConfigSource(join(staging, configName)));
  if (!`${stateDir}/`.startsWith(`${staging}/`)) throw damaged("its sidecar.state_dir is outside the backup");
  const reason = `It was restored from a backup made at ${utc(Date.parse(manifest.created_at))}. It knows of no revocation, spending or dispatch id after that time.`;
  await updatePolicyFile(stateDir, (policy) => {
    relocation.policy(policy);
    const earlier = policy.suspended?.reason && ` It was suspended before that: ${policy.suspended.reason}`;
    policy.suspended = { at: new Date().toISOString(), reason: reason + (earlier || ""), keeps_tasks: true };
  });
  // The backup brought the inventory in the state folder, and this makes its copy beside the configuration.
  inventory.add(POLICY_ITEM);
  return { ...restored, suspendedBecause: reason };
}

/** Moves the site into place. The configuration goes last, so a restore that is cut short leaves nothing that starts. */
function publish(staging: string, target: string, configName: string): void {
  for (const entry of readdirSync(staging, { recursive: true, withFileTypes: true })) {
    const path = join(entry.parentPath, entry.name);
    chmodSync(path, entry.isDirectory() ? 0o700 : /\.(crt|pub\.pem|ca\.pem)$/.test(entry.name) ? 0o644 : 0o600);
    const fd = openSync(path, "r");
    fsyncSync(fd);
    closeSync(fd);
  }
  for (const name of readdirSync(staging)) if (name !== configName) renameSync(join(staging, name), join(target, name));
  syncDirectory(target);
  renameSync(join(staging, configName), join(target, configName));
  syncDirectory(target);
}

function nextSteps({ suspendedBecause }: Restored, config: string): string {
  if (!suspendedBecause) {
    return `The policy and all other state are in PostgreSQL, which was not touched. If you restore that too, run \`aac-sidecar suspend --keep-tasks -config ${config}\` before any replica starts.`;
  }
  return `The site is suspended. ${suspendedBecause}
Before it serves again:
  1. Stop the old sidecar for good.
  2. Repeat each block, revocation, removal and key rotation that was made after the backup, and add each newer peer file again.
  3. Make sure that no agent retries a dispatch or reuses a budget from after the backup.
  4. Start the sidecar without its agent, and cancel each task in \`aac-sidecar task list\` that has ended since.
  5. aac-sidecar resume -config ${config}`;
}

export const restore: Command = {
  arguments: ["FILE", "DIR"],
  async run(input) {
    process.umask(0o077);
    const [file, target] = [input.arg(0), resolve(input.arg(1))];
    const fd = readNamedFile(file, (path) => openSync(path, "r"));
    becomeOwnerOf(target);
    const interrupted = untilStopped().then((signal) =>
      Promise.reject(new OperatorError(`${signal} ended the restore.`)),
    );
    const cleanUp = prepare(target);
    const staging = join(target, STAGING);
    try {
      const restored = await Promise.race([stage(fd, file, staging, target), interrupted]);
      const { manifest, configName, suspendedBecause, changes } = restored;
      publish(staging, target, configName);
      const config = join(target, configName);
      input.result(
        { config, created_at: manifest.created_at, suspended: suspendedBecause ?? null, changed_settings: changes },
        [`Restored ${counted(manifest.files.length, "file")} into ${target}.`, ...changes].join("\n  "),
      );
      if (!input.has("json")) tell(nextSteps(restored, shellWord(config)));
    } finally {
      cleanUp();
    }
  },
};
