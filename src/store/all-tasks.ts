import { TASK_STATES, type TaskState } from "../a2a/objects.ts";
import { nextLoopIteration } from "../lib/event-loop.ts";
import type { Database } from "./database.ts";
import type { TaskPage, TaskRecord } from "./ownership.ts";

// Reads the ownership tables across all owners, which only the operator may do.

/** How many tasks one owner has in one state. */
export interface TaskCount {
  owner: string;
  state: TaskState;
  count: number;
}

export interface TaskSelection {
  states: readonly TaskState[];
  /** A caller's name, which is the first part of an owner's. */
  caller?: string;
  limit: number;
}

interface Group {
  id: number;
  name: string;
  state: number;
  count: number;
  newest: number;
}

function groupsIn(states: readonly TaskState[]): string {
  const numbers = states.map((state) => TASK_STATES.indexOf(state));
  return `FROM owner_counts c JOIN owners o ON o.id = c.owner WHERE c.state IN (${numbers}) AND c.count > 0`;
}

export async function countTasks(database: Database, states: readonly TaskState[]): Promise<TaskCount[]> {
  const rows = await database.read((tx) => tx.all<Group>(`SELECT o.name, c.state, c.count ${groupsIn(states)}`));
  return rows.map(({ name, state, count }) => ({ owner: name, state: TASK_STATES[state] as TaskState, count }));
}

/** The most recently updated tasks. It merges one index range for each owner and state, and never sorts all tasks. */
export async function newestTasks(database: Database, { states, caller, limit }: TaskSelection): Promise<TaskPage> {
  const newest = "SELECT max(updated_at) FROM tasks t WHERE t.owner = c.owner AND t.state = c.state";
  const all = await database.read((tx) =>
    tx.all<Group>(`SELECT o.id, o.name, c.state, c.count, (${newest}) AS newest ${groupsIn(states)}`),
  );
  const groups = all.filter(({ name }) => caller === undefined || name.startsWith(`${caller} `));
  const sql = `SELECT id, context_id, updated_at FROM tasks WHERE owner = ? AND state = ? AND updated_at >= ?
    ORDER BY updated_at DESC LIMIT ?`;
  let records: TaskRecord[] = [];
  for (const group of groups.sort((a, b) => b.newest - a.newest)) {
    const oldestKept = records[limit - 1]?.updatedAt ?? Number.MIN_SAFE_INTEGER;
    if (group.newest <= oldestKept) break;
    const rows = await database.read((tx) =>
      tx.all<{ id: string; context_id: string; updated_at: number }>(sql, group.id, group.state, oldestKept, limit),
    );
    const known = { owner: group.name, state: TASK_STATES[group.state] as TaskState };
    const found = rows.map((row) => ({ ...known, id: row.id, contextId: row.context_id, updatedAt: row.updated_at }));
    records = [...records, ...found].sort((a, b) => b.updatedAt - a.updatedAt).slice(0, limit);
    await nextLoopIteration();
  }
  return { records, total: groups.reduce((total, { count }) => total + count, 0) };
}
