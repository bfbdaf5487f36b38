import { statSync } from "node:fs";
import { ConfigSource } from "../config/source.ts";
import { isObject } from "../lib/json/admit.ts";
import { become, isRoot, ownerOf } from "./file-owner.ts";

const STATE_SETTINGS = ["sidecar.state_dir", "a2a.egress_idempotency.state_file"];

/** When run as root on another user's `path`, drops privileges to that user. If the command fails, it says so. */
export function becomeOwnerOf(path: string): void {
  const owner = ownerOf(path);
  if (!owner) return;
  become(owner);
  const note = `note: root ran this as user ${owner.uid}, who owns the site. Only that user's rights applied.\n`;
  process.once("exit", (status) => status === 1 && process.stderr.write(note));
}

/** Reads no other setting, so that access can be withdrawn while one is broken. */
function statePathsIn(configPath: string): string[] {
  try {
    // A pipe can be read only once.
    if (!statSync(configPath).isFile()) return [];
    const source = new ConfigSource(configPath);
    return STATE_SETTINGS.flatMap((setting) => {
      const path = setting.split(".").reduce((at, key) => (isObject(at) ? at[key] : undefined), source.value);
      return typeof path === "string" ? [source.resolve(path)] : [];
    });
  } catch {
    // The command will hit the same error before it touches the state, and will report it.
    return [];
  }
}

/** A site belongs to the owner of its configuration or, where that is root, to the owner of its state. */
export function becomeSiteOwner(configPath: string): void {
  becomeOwnerOf(configPath);
  if (isRoot()) for (const path of statePathsIn(configPath)) becomeOwnerOf(path);
}
