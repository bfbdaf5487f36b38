import { databaseOf, policyPlaceOf } from "../config/database.ts";
import type { Config } from "../config/load.ts";
import type { StatePaths } from "../config/state-paths.ts";
import { OperatorError } from "../lib/errors.ts";
import { type Inventory, isAbsent } from "../store/inventory.ts";
import {
  acceptLosses,
  assertNoLoss,
  DATABASE_POLICY_ITEM,
  fileLosses,
  type Loss,
  policyLosses,
  schemaLosses,
} from "../store/lost-state.ts";
import { filePolicyStore, openSiteDatabase, type PolicyStore } from "../store/policy-store.ts";
import { PostgresPolicyStore } from "../store/postgres/policy.ts";
import type { SiteDatabase } from "../store/postgres/site.ts";
import type { DatabaseAddress } from "../store/postgres/url.ts";
import type { HostOptions } from "./host.ts";
import { FilePolicySource, type PolicySource, SharedPolicySource } from "./policy-sources.ts";

/** What a site keeps for all of its agents together. A sidecar without a state folder has none of it. */
export interface SiteStorage {
  inventory?: Inventory;
  database?: SiteDatabase;
  policyStore?: PolicyStore;
  policySource?: PolicySource;
}

/**
 * `config` gives the newest configuration, so that a new password is taken up. Throws `OperatorError`, as when the site
 * has lost state and `newState` is not set.
 */
export async function openSiteStorage(
  config: () => Config,
  paths: StatePaths,
  { log, clock, newState }: Pick<HostOptions, "log" | "clock" | "newState">,
): Promise<SiteStorage> {
  const place = policyPlaceOf(config());
  if (!place) return {};
  const { inventory } = place;
  const onLosses = (losses: Loss[]): void => {
    if (!newState) assertNoLoss(losses);
    else if (losses.length === 0) log.warn("no state is lost; remove --new-state, or a later loss will go unnoticed");
    else {
      acceptLosses(inventory, losses);
      log.warn("the sidecar starts without state that it once had", {
        lost: losses.map(({ name }) => name).join("; "),
      });
    }
  };
  // A site that keeps nothing outside its state, as in a Pod, can tell a new state from a lost one only by the date.
  const refuseIfLate = (absence: string): void => {
    if (newState || clock.now() <= (config().sidecar.new_state_until ?? Number.POSITIVE_INFINITY)) return;
    throw new OperatorError(
      `${absence}, and sidecar.new_state_until has passed. If this site has run before, put its state back. If it is new, or is to go on without its blocks, revoked keys, tasks, budgets and dispatch ids, move that time ahead, or start once with --new-state.`,
    );
  };
  if (!place.database) {
    if (paths.working && isAbsent(paths.working)) refuseIfLate(`${place.stateDir} holds no state`);
    onLosses([...policyLosses(inventory), ...fileLosses(inventory, paths)]);
    return { inventory, policyStore: filePolicyStore(place), policySource: new FilePolicySource(place, log) };
  }
  const database = await openSiteDatabase(
    () => databaseOf(config().sidecar) as DatabaseAddress,
    place,
    async (site, losses) => {
      if (!(await site.hasAgent(undefined))) refuseIfLate("The database holds no state");
      onLosses([...losses, ...(await schemaLosses(inventory, site))]);
    },
  );
  const policyStore = new PostgresPolicyStore(database);
  const policySource = new SharedPolicySource(policyStore, clock);
  await policySource.refresh();
  if (!policySource.isAway && policySource.stamp() !== "absent") inventory.add(DATABASE_POLICY_ITEM);
  return { inventory, database, policyStore, policySource };
}
