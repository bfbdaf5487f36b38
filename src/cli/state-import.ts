import { agentNameOf, readAgentConfig } from "../config/agent-config.ts";
import { type Config, readConfig, readPolicyHome } from "../config/load.ts";
import { statePathsOf } from "../config/state-paths.ts";
import { OperatorError } from "../lib/errors.ts";
import { markDatabase, markedDatabase } from "../store/database-marker.ts";
import {
  assertNoLoss,
  databaseItem,
  databaseLosses,
  fileLosses,
  isInDatabase,
  policyLosses,
} from "../store/lost-state.ts";
import { createStateDir, readPolicyFile } from "../store/policy.ts";
import { addedAgents } from "../store/policy-agents.ts";
import { SiteDatabase } from "../store/postgres/site.ts";
import { type Command, table, tell } from "./command.ts";
import { importAgent, lockStateFiles } from "./state/agent.ts";
import { importPolicy } from "./state/policy.ts";

export const stateImport: Command = {
  options: {
    "keep-database-policy": { help: "If this replica's policy differs from the database's, keep the database's" },
  },
  async run(input) {
    const config = readConfig(input.configPath);
    const { stateDir, inventory, self, database } = readPolicyHome(config.source);
    if (!database) throw new OperatorError("There is no database to import into. Set sidecar.database_url first.");
    createStateDir(stateDir);
    // An import would make a loss look like a site that never had more.
    if (!markedDatabase(stateDir) && ![...inventory.items()].some(isInDatabase))
      assertNoLoss([...policyLosses(inventory), ...fileLosses(inventory, statePathsOf(config, Date.now()))]);
    const policy = readPolicyFile(stateDir);
    // A removed agent's data stays in its folder, where `agent remove` left it.
    const added = policy ? addedAgents(policy).map(({ name }) => readAgentConfig(config, name)) : [];
    const site = await SiteDatabase.open(() => database, self);
    const rows: { agent: string; table: string; copied: number; kept: number }[] = [];
    try {
      assertNoLoss(await databaseLosses(inventory, site));
      // A running sidecar holds the first agent's files, so this refuses before anything is copied.
      using firstFiles = lockStateFiles(config);
      const policyResult = await importPolicy(site, policy, input.has("keep-database-policy"));
      const copy = async (agent: Config, files: typeof firstFiles): Promise<void> => {
        for (const [name, counts] of await importAgent(site, agent, files))
          if (counts.copied + counts.kept > 0) rows.push({ agent: agentNameOf(agent), table: name, ...counts });
      };
      await copy(config, firstFiles);
      for (const agent of added) {
        using files = lockStateFiles(agent);
        await copy(agent, files);
      }
      markDatabase(stateDir, site.id);
      inventory.add(databaseItem(site.id));
      const cells = rows.map((row) => [row.agent, row.table, String(row.copied), String(row.kept)]);
      const tables = rows.length > 0 ? table(["AGENT", "TABLE", "COPIED", "ALREADY THERE"], cells) : "No new rows.";
      input.result({ policy: policyResult, tables: rows }, `Policy: ${policyResult}.\n${tables}`);
      tell(
        "This replica now uses the database. Its policy file and SQLite files were not changed, and are no longer read.",
      );
    } finally {
      await site.close();
    }
  },
};
