import { existsSync } from "node:fs";
import { dirname, isAbsolute } from "node:path";
import type { PartialSettings, Refuse } from "./partial-settings.ts";

/** Checks the folders that the sidecar needs at start-up and does not create itself. */
export function checkFolders({ sidecar, a2a, trust_anchors, spiffe_bundles }: PartialSettings, refuse: Refuse): void {
  const folderOf = (file = ""): string | undefined => (isAbsolute(file) ? dirname(file) : undefined);
  const folders = {
    "trust_anchors.directory": trust_anchors?.source === "filesystem" && trust_anchors.directory,
    "spiffe_bundles.directory": spiffe_bundles?.source === "filesystem" && spiffe_bundles.directory,
    "sidecar.telemetry.sink": folderOf(sidecar?.telemetry?.sink),
    "a2a.egress_idempotency.state_file": folderOf(a2a?.egress_idempotency?.state_file),
  };
  for (const [key, folder] of Object.entries(folders)) {
    const isMissing = folder && folder !== sidecar?.state_dir && !existsSync(folder);
    refuse(isMissing, key, `the folder ${folder} does not exist; create it, or correct the path`);
  }
}
