import { databaseOf, policyPlaceOf } from "../config/database.ts";
import type { Config } from "../config/load.ts";
import type { Clock } from "../lib/clock.ts";
import { filePolicyStore, openSiteDatabase, type PolicyStore } from "../store/policy-store.ts";
import { PostgresPolicyStore } from "../store/postgres/policy.ts";
import type { SiteDatabase } from "../store/postgres/site.ts";
import type { DatabaseAddress } from "../store/postgres/url.ts";
import type { Log } from "../telemetry/log.ts";
import { FilePolicySource, type PolicySource, SharedPolicySource } from "./policy-sources.ts";

/** What a site keeps for all of its agents together. A sidecar without a state folder has none of it. */
export interface SiteStorage {
  database?: SiteDatabase;
  policyStore?: PolicyStore;
  policySource?: PolicySource;
}

/** `config` gives the newest configuration, so that a new password is taken up. Throws `OperatorError`. */
export async function openSiteStorage(config: () => Config, log: Log, clock: Clock): Promise<SiteStorage> {
  const place = policyPlaceOf(config());
  if (!place) return {};
  if (!place.database) return { policyStore: filePolicyStore(place), policySource: new FilePolicySource(place, log) };
  const database = await openSiteDatabase(() => databaseOf(config().sidecar) as DatabaseAddress, place);
  const policyStore = new PostgresPolicyStore(database);
  const policySource = new SharedPolicySource(policyStore, clock);
  await policySource.refresh();
  return { database, policyStore, policySource };
}
