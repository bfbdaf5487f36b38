import { factsOf, policyChanges } from "../../host/policy-changes.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { Policy } from "../../store/policy-schema.ts";
import { IMPORTS_SCHEMA, isFirstImport } from "../../store/postgres/import.ts";
import { readPolicyRow, writePolicyRow } from "../../store/postgres/policy.ts";
import type { SiteDatabase } from "../../store/postgres/site.ts";

const LISTED_DIFFERENCES = 20;

export type PolicyResult = "none" | "copied" | "already imported" | "left out";

/**
 * Gives the database a replica's policy. Two policies are never merged: a key or a peer that only one of them has may
 * have been added there or removed from the other, and guessing could bring back access that was withdrawn.
 */
export async function importPolicy(
  { shared }: SiteDatabase,
  ours: Policy | undefined,
  keepsDatabasePolicy: boolean,
): Promise<PolicyResult> {
  if (!ours) return "none";
  await shared.migrate(IMPORTS_SCHEMA);
  return shared.administer(async (tx) => {
    const [theirs, isNew] = [await readPolicyRow(tx), await isFirstImport(tx, ours)];
    if (!theirs) return writePolicyRow(tx, ours).then(() => "copied");
    if (!isNew || Bun.deepEquals(theirs, ours)) return "already imported";
    if (keepsDatabasePolicy) return "left out";
    throw new OperatorError(conflict(theirs, ours));
  });
}

function conflict(theirs: Policy, ours: Policy): string {
  const changes = policyChanges(factsOf(theirs), factsOf(ours)).flatMap((event) =>
    event.event_type === "access" ? `  ${event.subject}: ${event.change}` : [],
  );
  const more = changes.length - LISTED_DIFFERENCES;
  return [
    "This replica's policy differs from the one in the database, so nothing was imported. Compared with that, it has:",
    ...(changes.length > 0 ? changes.slice(0, LISTED_DIFFERENCES) : ["  other details, such as scopes or times"]),
    ...(more > 0 ? [`  and ${more} more`] : []),
    "Make the changes that should hold, such as `key revoke`, at a replica that has been imported. Then run this again with --keep-database-policy.",
  ].join("\n");
}
