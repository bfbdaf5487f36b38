import { databaseOf } from "../../config/database.ts";
import { statePathsOf } from "../../config/state-paths.ts";
import { messageOf } from "../../lib/errors.ts";
import { damageIn } from "../../store/sqlite/copies.ts";
import { withDatabaseCopies } from "../backup/database-copies.ts";
import { databasesOf } from "../backup/site-contents.ts";
import type { Site } from "../context.ts";
import { counted } from "../wording.ts";
import { type Finding, Findings } from "./finding.ts";

/** Runs SQLite's integrity check on copies of the state files, so a running sidecar keeps its locks and its speed. */
export async function checkDatabases({ config }: Site): Promise<Finding[]> {
  const findings = new Findings("state");
  if (databaseOf(config.sidecar)) {
    findings.ok("integrity", "it is in PostgreSQL, which you check with pg_amcheck and back up with pg_dump");
    return findings.all;
  }
  try {
    const [{ folder }, paths] = [statePathsOf(config, Date.now()), databasesOf(config)];
    if (!folder || paths.length === 0) return [];
    await withDatabaseCopies(folder, paths, async (copies) => {
      for (const [path, copy] of copies) {
        const damage = damageIn(copy);
        const fix = "Stop the sidecar, check its disk, and use `aac-sidecar restore` with your newest backup.";
        if (damage) findings.add("failed", "integrity", `${path} is damaged (${damage})`, fix);
      }
    });
    if (findings.all.length === 0)
      findings.ok("integrity", `SQLite finds no damage in ${counted(paths.length, "database")}`);
  } catch (error) {
    findings.add("warning", "integrity", "the databases could not be checked", messageOf(error));
  }
  return findings.all;
}
