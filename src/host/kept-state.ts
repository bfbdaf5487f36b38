import type { StatePaths } from "../config/state-paths.ts";
import { agentItem, type Inventory } from "../store/inventory.ts";
import { assertNoLoss, fileItems, lostFile, lostSchema } from "../store/lost-state.ts";
import type { SiteDatabase } from "../store/postgres/site.ts";

/**
 * Runs `open`, which makes an agent's stores if they are missing, unless the agent has lost one. Then it lists them in
 * the inventory. `agent` is undefined for the site's first. Throws `OperatorError`.
 */
export async function openKeptState<T extends { close(): Promise<void> }>(
  { inventory, database }: { inventory: Inventory | undefined; database: SiteDatabase | undefined },
  agent: string | undefined,
  paths: StatePaths,
  open: () => Promise<T>,
): Promise<T> {
  if (!inventory) return open();
  const [files, schema] = [database ? [] : fileItems(inventory, agent, paths), agentItem("schema", agent)];
  assertNoLoss(files.filter(([item]) => inventory.knows(item)).flatMap(lostFile));
  if (database && inventory.knows(schema)) assertNoLoss(await lostSchema(database, agent));
  const opened = await open();
  try {
    inventory.add(...(database ? [schema] : files.map(([item]) => item)));
    return opened;
  } catch (error) {
    await opened.close();
    throw error;
  }
}
