import { OperatorError } from "../lib/errors.ts";
import { assertStateIsIn } from "./database-marker.ts";
import type { Inventory } from "./inventory.ts";
import {
  assertNoLoss,
  DATABASE_POLICY_ITEM,
  databaseItem,
  databaseLosses,
  type Loss,
  POLICY_ITEM,
  policyLosses,
} from "./lost-state.ts";
import { createStateDir, readPolicyFile, updatePolicyFile } from "./policy.ts";
import type { Policy } from "./policy-schema.ts";
import { PostgresPolicyStore } from "./postgres/policy.ts";
import { SiteDatabase } from "./postgres/site.ts";
import type { DatabaseAddress } from "./postgres/url.ts";

/** A site's keys, peers, rules and invitations: in its policy file, or in the database that its replicas share. */
export interface PolicyStore {
  /** Undefined if there never was a policy. Throws `OperatorError` if it cannot be read, since it may hold blocks. */
  read(): Promise<Policy | undefined>;
  /**
   * Lets `change` edit the current policy while nobody else can, and stores the result unless it throws. Resolves once
   * the change holds for every new call.
   */
  update<T>(change: (policy: Policy) => T): Promise<T>;
}

/** The settings that say where a site's policy is. */
export interface PolicyPlace {
  stateDir: string;
  inventory: Inventory;
  database?: DatabaseAddress | undefined;
  /** The SPIFFE ID of the site's first agent. */
  self: string;
  /** Whether Valkey is configured, which means that the site has replicas. */
  hasValkey?: boolean;
}

export const VALKEY_NEEDS_DATABASE =
  "Replicas that share only Valkey cannot agree on keys, peers, rules or tasks. Set sidecar.database_url, stop every replica, and run `aac-sidecar state import` at each.";

/** The policy in a site's folder. Throws if it is lost, or the site has moved to a database or has replicas that need one. */
export function readLocalPolicy({ stateDir, inventory, hasValkey }: PolicyPlace, earlier?: Policy): Policy | undefined {
  assertNoLoss(policyLosses(inventory));
  const policy = readPolicyFile(stateDir, earlier);
  if (policy && hasValkey) throw new OperatorError(VALKEY_NEEDS_DATABASE);
  return policy;
}

export function filePolicyStore(place: PolicyPlace): PolicyStore {
  return {
    read: async () => readLocalPolicy(place),
    async update(change) {
      assertNoLoss(policyLosses(place.inventory));
      if (place.hasValkey) throw new OperatorError(VALKEY_NEEDS_DATABASE);
      const changed = await updatePolicyFile(place.stateDir, change);
      place.inventory.add(POLICY_ITEM);
      return changed;
    },
  };
}

/**
 * Opens the database of a site, once its folder holds no state that the database lacks. `onLosses` is told what the site
 * has lost, and throws unless that is accepted. Throws `OperatorError`.
 */
export async function openSiteDatabase(
  address: () => DatabaseAddress,
  { stateDir, inventory, self }: PolicyPlace,
  onLosses: (site: SiteDatabase, losses: Loss[]) => unknown = (_, losses) => assertNoLoss(losses),
): Promise<SiteDatabase> {
  createStateDir(stateDir);
  const site = await SiteDatabase.open(address, self);
  try {
    await onLosses(site, await databaseLosses(inventory, site));
    assertStateIsIn(stateDir, site.id);
    inventory.add(databaseItem(site.id));
    return site;
  } catch (error) {
    await site.close();
    throw error;
  }
}

/** For a command, which holds a connection only while it uses the store. */
async function withPolicyStore<T>(place: PolicyPlace, work: (store: PolicyStore) => Promise<T>): Promise<T> {
  const { database } = place;
  if (!database) return work(filePolicyStore(place));
  const site = await openSiteDatabase(() => database, place);
  return work(new PostgresPolicyStore(site)).finally(() => site.close());
}

export function loadPolicy(place: PolicyPlace): Promise<Policy | undefined> {
  return withPolicyStore(place, (store) => store.read());
}

export async function changePolicy<T>(place: PolicyPlace, change: (policy: Policy) => T): Promise<T> {
  const changed = await withPolicyStore(place, (store) => store.update(change));
  if (place.database) place.inventory.add(DATABASE_POLICY_ITEM);
  return changed;
}
