import { TASK_STATES, type TaskState } from "../a2a/objects.ts";
import type { Database } from "./database.ts";

// Reads how full the stores are, across all owners. Each list has the fullest holders first.

/** How much one owner or organization holds. */
export interface Held {
  holder: string;
  used: number;
}

/** `owner_counts` keeps the contexts under this number. */
const CONTEXTS = -1;

/** Counts the owners' tasks that are in `states`, or their contexts. */
export function fullestOwners(
  database: Database,
  states: readonly TaskState[] | "contexts",
  limit: number,
): Promise<Held[]> {
  const numbers = states === "contexts" ? [CONTEXTS] : states.map((state) => TASK_STATES.indexOf(state));
  const sql = `SELECT name AS holder, used FROM owners JOIN (SELECT owner, CAST(sum(count) AS BIGINT) AS used
    FROM owner_counts WHERE state IN (${numbers}) GROUP BY owner ORDER BY used DESC LIMIT ${limit}) counted
    ON owners.id = counted.owner ORDER BY used DESC`;
  return database.read((tx) => tx.all<Held>(sql));
}

const WEBHOOK_MEASURES = {
  count: "count(*)",
  bytes: "sum(queued_bytes)",
  longestQueue: "max(queued)",
  largestQueue: "max(queued_bytes)",
};

/** Measures the webhooks that each owner has in use. */
export function fullestWebhookOwners(
  database: Database,
  measure: keyof typeof WEBHOOK_MEASURES,
  limit: number,
): Promise<Held[]> {
  const sql = `SELECT owner AS holder, CAST(${WEBHOOK_MEASURES[measure]} AS BIGINT) AS used FROM push_webhooks
    WHERE expires_at IS NULL GROUP BY owner ORDER BY used DESC LIMIT ${limit}`;
  return database.read((tx) => tx.all<Held>(sql));
}

export async function countFollowedTasks(database: Database): Promise<number> {
  const sql = "SELECT count(*) AS used FROM followed_tasks";
  return (await database.read((tx) => tx.get<{ used: number }>(sql)))?.used ?? 0;
}

/** The bytes between each organization's oldest and newest row in `callers`. It reads only the two ends of each range. */
export function keptAuthority(database: Database): Promise<Held[]> {
  const end = (order: string): string => `(SELECT place FROM callers c WHERE c.organization = upcoming.organization
    AND task_id IS NULL ORDER BY place ${order} LIMIT 1)`;
  const sql = `SELECT organization AS holder, coalesce(${end("DESC")} - ${end("ASC")}, 0) AS used
    FROM (SELECT organization FROM callers WHERE organization > ? ORDER BY organization LIMIT 1) upcoming`;
  return database.read(async (tx) => {
    const held: Held[] = [];
    for (let row = await tx.get<Held>(sql, ""); row; row = await tx.get<Held>(sql, row.holder)) held.push(row);
    return held.sort((a, b) => b.used - a.used);
  });
}
