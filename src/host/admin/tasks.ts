import { isOpen, type TaskState } from "../../a2a/objects.ts";
import type { Agent } from "../../agent/agent.ts";
import { splitOwner } from "../../authz/principal.ts";
import { OperatorError } from "../../lib/errors.ts";
import { newestTasks, type TaskSelection } from "../../store/all-tasks.ts";
import type { TaskRecord } from "../../store/ownership.ts";
import type { RegisteredAgent } from "../registered-agent.ts";
import { approvalsAt } from "./approvals.ts";
import type { TaskDetail, TaskList, TaskSummary } from "./documents.ts";
import { type AdminSite, onlyOne, readAgents } from "./site.ts";

export function stateName(state: TaskState): string {
  return state.replace("TASK_STATE_", "").toLowerCase();
}

function summaryOf(agent: string, { id, owner, state, contextId, updatedAt }: TaskRecord): TaskSummary {
  return {
    id,
    agent,
    caller: splitOwner(owner)[0],
    state: stateName(state),
    context_id: contextId || undefined,
    updated_at: new Date(updatedAt).toISOString(),
  };
}

export async function tasksAt(
  { state }: Agent,
  name: string,
  selection: TaskSelection,
): Promise<Omit<TaskList, "skipped">> {
  const { records, total } = await newestTasks(state.database, selection);
  return { tasks: records.map((record) => summaryOf(name, record)), total };
}

export function newestFirst(tasks: readonly TaskSummary[], limit: number): TaskSummary[] {
  return tasks.toSorted((a, b) => Date.parse(b.updated_at) - Date.parse(a.updated_at)).slice(0, limit);
}

export async function listTasks(
  site: AdminSite,
  name: string | undefined,
  selection: TaskSelection,
): Promise<TaskList> {
  const list: TaskList = { tasks: [], total: 0, skipped: [] };
  const add = async (agent: Agent, entry: RegisteredAgent): Promise<void> => {
    const { tasks, total } = await tasksAt(agent, entry.name, selection);
    list.tasks = newestFirst([...list.tasks, ...tasks], selection.limit);
    list.total += total;
  };
  await readAgents(site, name, add, list.skipped);
  return list;
}

export async function findTask(
  site: AdminSite,
  name: string | undefined,
  id: string,
): Promise<[RegisteredAgent, TaskRecord]> {
  return onlyOne("task", await readAgents(site, name, ({ state }) => state.ownership.task(id)));
}

export function showTask(entry: RegisteredAgent, record: TaskRecord): Promise<TaskDetail> {
  return entry.hold(async (agent) => {
    const task = await agent.state.hosted?.tasks.viewAsOperator(record.id);
    const approvals = task ? (await approvalsAt(agent, entry.name)).filter(({ task_id }) => task_id === record.id) : [];
    return { ...summaryOf(entry.name, record), approvals, task };
  });
}

/** Throws unless the task is canceled afterwards. Canceling twice is the same as canceling once. */
export function cancelTask(entry: RegisteredAgent, record: TaskRecord): Promise<TaskSummary> {
  return entry.hold(async ({ state, snapshot }) => {
    if (state.hosted) {
      await state.hosted.tasks.cancel(record.id, "operator");
      state.hosted.runs.stop(record.id);
    } else if (isOpen(record.state)) await snapshot.api.a2a?.backend.revoke(record);
    // An agent that no longer knows the task has its record removed.
    const after = (await state.ownership.task(record.id)) ?? { ...record, state: "TASK_STATE_CANCELED" };
    if (after.state === "TASK_STATE_CANCELED") return summaryOf(entry.name, after);
    throw new OperatorError(
      isOpen(after.state)
        ? `The agent did not cancel the task, which is still ${stateName(after.state)}. See the agent's log, and try again.`
        : `The task is ${stateName(after.state)}, so there is nothing to cancel.`,
    );
  });
}
