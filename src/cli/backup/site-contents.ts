import { accessSync, constants, existsSync, lstatSync, readdirSync, realpathSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { AGENT_FILE } from "../../config/agent-config.ts";
import { fileProblem } from "../../config/file-fields.ts";
import type { Config } from "../../config/load.ts";
import { ConfigSource } from "../../config/source.ts";
import { statePathsOf } from "../../config/state-paths.ts";
import { overlapPath } from "../../http/pairing-secret.ts";
import { OperatorError } from "../../lib/errors.ts";
import { INVENTORY_FOLDER } from "../../store/inventory.ts";
import type { Policy } from "../../store/policy-schema.ts";
import { RETIRED_KEYS_FILE } from "../rotate/retired-keys.ts";
import { SITE_FILES } from "../site-files.ts";
import type { FileKind } from "./archive.ts";
import { pathSettingsIn } from "./paths.ts";

/** Drafts, locks and SQLite's logs mean nothing without the process that made them. */
const TRANSIENT = /\.(tmp|lock)$|-(wal|shm|journal)$|^lost\+found$/;
/** What `init` puts in an agent's own folder. Anything else there is the agent's business. */
const AGENT_FILES = [
  SITE_FILES.pairingSecret,
  overlapPath(SITE_FILES.pairingSecret),
  SITE_FILES.localToken,
  SITE_FILES.agentCaCert,
];

function namesIn(folder: string): string[] {
  return existsSync(folder) ? readdirSync(folder).filter((name) => !TRANSIENT.test(name)) : [];
}

function filesBelow(folder: string, above: readonly string[] = []): string[] {
  const real = realpathSync(folder);
  if (above.includes(real)) return [];
  return namesIn(folder).flatMap((name) => {
    const path = join(folder, name);
    const stats = statSync(path, { throwIfNoEntry: false });
    return stats?.isDirectory() ? filesBelow(path, [...above, real]) : stats?.isFile() ? [path] : [];
  });
}

/** The SQLite files of every agent that the site has or had. */
export function databasesOf(config: Config): string[] {
  const { folder, outcomes } = statePathsOf(config, Date.now());
  const inFolder = folder && existsSync(folder) ? filesBelow(folder).filter((path) => path.endsWith(".sqlite")) : [];
  return [...new Set([...inFolder, ...(outcomes && existsSync(outcomes) ? [outcomes] : [])])];
}

/** The files and folders that make up a site, by their absolute paths. */
export class SiteContents {
  readonly files = new Map<string, FileKind>();
  /** The folders that settings name or write into, which must exist even when they are empty. */
  readonly folders = new Set<string>();
  /** Why each file that is not in `files` was left out. */
  readonly leftOut: string[] = [];
  /** The files in folders that an agent may write. A link there could lead to a secret, so none is followed. */
  readonly agentsOwn = new Set<string>();

  constructor(config: Config, policy: Policy) {
    const agents = namesIn(config.source.resolve("agents")).map((name) => config.source.resolve(join("agents", name)));
    const homes = [dirname(config.source.path), ...agents];
    for (const home of homes) this.#addAgentsOwn(home);
    this.#addSettings(config.source, "site_config");
    for (const path of agents.map((home) => join(home, AGENT_FILE)).filter(existsSync))
      this.#addSettings(new ConfigSource(path), "agent_config");
    for (const home of agents) this.#add(join(home, `${AGENT_FILE}.removed`));
    for (const { path } of pathSettingsIn(policy)) this.#add(path);
    for (const home of homes) this.#addMadeByInit(home);
    for (const home of homes) this.#add(join(home, RETIRED_KEYS_FILE));
    this.#add(config.source.resolve(INVENTORY_FOLDER));
    for (const path of databasesOf(config)) this.files.set(path, "database");
    // A container or the service may have that folder hidden, which looks the same as an empty one.
    const [caKey, caCert] = [config.source.resolve(SITE_FILES.caKey), config.source.resolve(SITE_FILES.caCert)];
    if (this.files.has(caCert) && !this.files.has(caKey) && !this.leftOut.some((why) => why.startsWith(dirname(caKey))))
      this.leftOut.push(`${caKey}: it is not there; make sure that you have a copy of the CA's key`);
  }

  #addAgentsOwn(home: string): void {
    for (const path of AGENT_FILES.map((name) => join(home, name))) {
      this.agentsOwn.add(path);
      if (!existsSync(path)) continue;
      if (lstatSync(path).isFile() && lstatSync(dirname(path)).isDirectory()) this.files.set(path, "other");
      else this.leftOut.push(`${path}: it is a link in a folder that the agent may write; keep a copy yourself`);
    }
  }

  #addSettings(source: ConfigSource, kind: FileKind): void {
    for (const { keys, path: given } of pathSettingsIn(source.value)) {
      const path = source.resolve(given);
      if (keys.at(-1) === "sink" || keys.at(-1) === "state_file") this.folders.add(dirname(path));
      this.#add(path);
    }
    this.files.set(source.path, kind);
  }

  /** No setting names the CA's key, and an operator may have put it out of this user's reach on purpose. */
  #addMadeByInit(home: string): void {
    for (const folder of [SITE_FILES.caKey, SITE_FILES.caCert].map((file) => join(home, dirname(file)))) {
      const paths = this.#unlessUnreadable(folder, () => (existsSync(folder) ? filesBelow(folder) : [])) ?? [];
      for (const path of paths) {
        this.#unlessUnreadable(path, () => {
          accessSync(path, constants.R_OK);
          this.#addFile(path);
        });
      }
    }
  }

  #unlessUnreadable<T>(path: string, read: () => T): T | undefined {
    try {
      return read();
    } catch (error) {
      this.leftOut.push(`${fileProblem(path, error)}, or keep a copy yourself`);
      return undefined;
    }
  }

  #add(path: string): void {
    try {
      const stats = statSync(path, { throwIfNoEntry: false });
      if (stats?.isFile()) this.#addFile(path);
      if (!stats?.isDirectory()) return;
      this.folders.add(path);
      for (const file of filesBelow(path)) this.#addFile(file);
    } catch (error) {
      throw new OperatorError(`${fileProblem(path, error)}.`);
    }
  }

  #addFile(path: string): void {
    if (!this.files.has(path) && !this.agentsOwn.has(path)) this.files.set(path, "other");
  }
}
