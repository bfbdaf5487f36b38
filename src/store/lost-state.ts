// Compares a site's state with its inventory. Starting without a part that it once had would forget blocks, revoked
// keys, budgets or dispatch ids, so that needs the operator's word.
import { existsSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { OperatorError } from "../lib/errors.ts";
import { databaseMarkerPath, holdsLocalState, markDatabase, markedDatabase } from "./database-marker.ts";
import { agentItem, type Inventory, isAbsent } from "./inventory.ts";
import { policyMarkerPath, policyPath, readPolicyFile } from "./policy.ts";
import { addedAgents } from "./policy-agents.ts";
import { PostgresPolicyStore } from "./postgres/policy.ts";
import { agentSchemaName, type SiteDatabase } from "./postgres/site.ts";

export const POLICY_ITEM = "policy";
export const DATABASE_POLICY_ITEM = "policy@database";
const DATABASE_ITEM = "database@";

/** A part of the state that the site had and no longer has. */
export interface Loss {
  /** What messages call it. */
  name: string;
  /** The items that the inventory forgets if the operator accepts the loss. */
  items: string[];
  /** Removes whatever else would stop a start without it. */
  clear?(): void;
}

/** The SQLite files of one agent. */
export interface StateFiles {
  working: string | undefined;
  outcomes: string | undefined;
}

export function databaseItem(id: string): string {
  return DATABASE_ITEM + id;
}

export function isInDatabase(item: string): boolean {
  return /^(database@|policy@database$|schema(@|$))/.test(item);
}

export function describeLosses(losses: readonly Loss[]): string {
  const names = losses.map(({ name }) => name);
  const listed = names.length > 5 ? [...names.slice(0, 5), `and ${names.length - 5} more`] : names;
  return `This site has lost state that it once had: ${listed.join("; ")}. Put it back, or use \`aac-sidecar restore\`. To go on without the blocks, revoked keys, tasks, budgets and dispatch ids that it held, start the sidecar once with --new-state.`;
}

export function assertNoLoss(losses: readonly Loss[]): void {
  if (losses.length > 0) throw new OperatorError(describeLosses(losses));
}

export function acceptLosses(inventory: Inventory, losses: readonly Loss[]): void {
  inventory.forget(losses.flatMap(({ items }) => items));
  for (const loss of losses) loss.clear?.();
}

/** An agent's files by their items. A vendor's configuration may keep its outcomes on a volume that is new at each start. */
export function fileItems(inventory: Inventory, agent: string | undefined, files: StateFiles): [string, string][] {
  return (["working", "outcomes"] as const).flatMap((part): [string, string][] => {
    const path = files[part];
    const isKept = path && (inventory.isMadeByInit || path.startsWith(`${inventory.stateDir}/`));
    return isKept ? [[agentItem(part, agent), path]] : [];
  });
}

export function lostFile([item, path]: [string, string]): Loss[] {
  if (!isAbsent(path)) return [];
  const log = `${path}-wal`;
  return [{ name: `${path} is gone`, items: [item], clear: () => existsSync(log) && renameSync(log, `${log}.lost`) }];
}

/** For a site without a database: the losses that would make a policy file, new or old, the wrong one to go by. */
export function policyLosses(inventory: Inventory): Loss[] {
  const { stateDir } = inventory;
  if (inventory.isFolderLost) return [{ name: `${stateDir} is gone or empty`, items: [...inventory.items()] }];
  // Looked at before the policy, as another process may be writing the first policy and then its item.
  const [items, marker] = [inventory.items(), policyMarkerPath(stateDir)];
  const hadPolicy = items.has(POLICY_ITEM) || existsSync(marker);
  const inDatabase = [...items].filter(isInDatabase);
  const losses: Loss[] = [];
  if (hadPolicy && isAbsent(policyPath(stateDir))) {
    const clear = (): void => rmSync(marker, { force: true });
    losses.push({ name: `${policyPath(stateDir)} is gone`, items: [POLICY_ITEM], clear });
  }
  if (inDatabase.length > 0 || markedDatabase(stateDir)) {
    const name = "it keeps its state in PostgreSQL, but sidecar.database_url names no database";
    losses.push({ name, items: inDatabase, clear: () => rmSync(databaseMarkerPath(stateDir), { force: true }) });
  }
  return losses;
}

/** The files that a site's agents had. A removed agent's data may be deleted. `first` are those of the first agent. */
export function fileLosses(inventory: Inventory, first: StateFiles): Loss[] {
  const { stateDir } = inventory;
  const items = inventory.items();
  const policy = existsSync(policyPath(stateDir)) ? readPolicyFile(stateDir) : undefined;
  const removed = new Set(policy?.agents.flatMap(({ name, removed_at }) => (removed_at ? name : [])));
  const added = [...items].flatMap((item): [string, string][] => {
    const [, part, name = ""] = /^(working|outcomes)@(.+)$/.exec(item) ?? [];
    return part && !removed.has(name) ? [[item, join(stateDir, "agents", name, `${part}.sqlite`)]] : [];
  });
  return [...fileItems(inventory, undefined, first).filter(([item]) => items.has(item)), ...added].flatMap(lostFile);
}

/** For a site with a database: the losses that would make its policy the wrong one to go by. */
export async function databaseLosses(inventory: Inventory, database: SiteDatabase): Promise<Loss[]> {
  const { stateDir } = inventory;
  const items = [...inventory.items()];
  const used =
    markedDatabase(stateDir) ?? items.find((item) => item.startsWith(DATABASE_ITEM))?.slice(DATABASE_ITEM.length);
  if (used === undefined) {
    // State that is still in the folder is not lost. It waits for `state import`.
    const hadFiles = items.some((item) => item !== "folder") && !holdsLocalState(stateDir);
    return hadFiles
      ? [{ name: `the state in ${stateDir} is gone, and was never imported into the database`, items }]
      : [];
  }
  if (used !== database.id) {
    const name = "the database is not the one that this site has used, so it is another or it was emptied";
    const clear = (): void => markDatabase(stateDir, database.id);
    return [{ name, items: items.filter(isInDatabase), clear }];
  }
  const isPolicyLost = items.includes(DATABASE_POLICY_ITEM) && !(await new PostgresPolicyStore(database).read());
  return isPolicyLost ? [{ name: "the policy in the database is gone", items: [DATABASE_POLICY_ITEM] }] : [];
}

export async function lostSchema(database: SiteDatabase, agent: string | undefined): Promise<Loss[]> {
  if (await database.hasAgent(agent)) return [];
  return [
    { name: `the schema ${agentSchemaName(agent)} is gone from the database`, items: [agentItem("schema", agent)] },
  ];
}

/** The schemas that a site's agents had. A removed agent's may be dropped. */
export async function schemaLosses(inventory: Inventory, database: SiteDatabase): Promise<Loss[]> {
  const [items, policy] = [inventory.items(), await new PostgresPolicyStore(database).read()];
  const agents = [undefined, ...(policy ? addedAgents(policy).map(({ name }) => name) : [])];
  const had = agents.filter((agent) => items.has(agentItem("schema", agent)));
  return (await Promise.all(had.map((agent) => lostSchema(database, agent)))).flat();
}
