import { Inventory } from "../store/inventory.ts";
import type { PolicyPlace } from "../store/policy-store.ts";
import type { DatabaseAddress } from "../store/postgres/url.ts";
import type { Loaded } from "./file-fields.ts";

/** The two settings that can name the database. At most one is given. */
interface DatabaseSettings {
  database_url?: DatabaseAddress | undefined;
  database_url_file?: Loaded<DatabaseAddress> | undefined;
}

/** Undefined for a sidecar without a state folder, which has no policy. Give it the site's settings, not an added agent's. */
export function policyPlaceOf(settings: {
  sidecar: DatabaseSettings & { state_dir?: string | undefined };
  source: { path: string };
  agent: { spiffe_id: string };
  replay_protection?: { backend?: unknown } | undefined;
}): PolicyPlace | undefined {
  const { sidecar, source, agent, replay_protection: replay } = settings;
  if (!sidecar.state_dir) return undefined;
  const hasValkey = replay?.backend === "valkey";
  const inventory = new Inventory(sidecar.state_dir, source.path);
  return { stateDir: sidecar.state_dir, inventory, database: databaseOf(sidecar), self: agent.spiffe_id, hasValkey };
}

/** Undefined for a site that keeps its state in SQLite. */
export function databaseOf(sidecar: DatabaseSettings): DatabaseAddress | undefined {
  return sidecar.database_url ?? sidecar.database_url_file?.content;
}
