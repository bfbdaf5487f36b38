import type { Agent } from "../../agent/agent.ts";
import { OPERATOR } from "../../authz/deciders.ts";
import { MAX_PROMPT_LENGTH } from "../../backends/hosted/waiting.ts";
import { OperatorError, Refusal } from "../../lib/errors.ts";
import type { RegisteredAgent } from "../registered-agent.ts";
import type { Approval, ApprovalList } from "./documents.ts";
import { type AdminSite, notFound, onlyOne, readAgents } from "./site.ts";

export async function approvalsAt({ state }: Agent, name: string): Promise<Approval[]> {
  const waiting = (await state.hosted?.tasks.waitingApprovals()) ?? [];
  return waiting.map(({ id, taskId, requester, prompt, deadline, deciders }) => ({
    id,
    agent: name,
    task_id: taskId,
    caller: requester,
    prompt,
    prompt_is_partial: prompt === "" || prompt.length >= MAX_PROMPT_LENGTH,
    deadline,
    deciders,
    operator_decides: deciders?.includes(OPERATOR) ?? false,
  }));
}

/** Those that the operator can decide come first, and then those with the nearest deadline. */
export function mostUrgent(approvals: readonly Approval[], limit: number): Approval[] {
  const order = (a: Approval, b: Approval): number =>
    Number(b.operator_decides) - Number(a.operator_decides) || Date.parse(a.deadline) - Date.parse(b.deadline);
  return approvals.toSorted(order).slice(0, limit);
}

export async function listApprovals(site: AdminSite, name: string | undefined, limit: number): Promise<ApprovalList> {
  const skipped: string[] = [];
  const byAgent = await readAgents(site, name, (agent, entry) => approvalsAt(agent, entry.name), skipped);
  const all = byAgent.flatMap(([, approvals]) => approvals);
  return { approvals: mostUrgent(all, limit), total: all.length, skipped };
}

export async function findApproval(
  site: AdminSite,
  name: string | undefined,
  id: string,
): Promise<[RegisteredAgent, Approval]> {
  const find = async (agent: Agent, entry: RegisteredAgent): Promise<Approval | undefined> =>
    (await approvalsAt(agent, entry.name)).find((approval) => approval.id === id);
  // The sidecar makes these ids at random, so an agent that cannot be read does not have the same one.
  return onlyOne("approval", await readAgents(site, name, find, []));
}

/** The store checks again, in the transaction of the verdict, that the approval still waits and names the operator. */
export function decideApproval(
  entry: RegisteredAgent,
  { id, task_id }: Approval,
  approve: boolean,
  comment: string | undefined,
): Promise<void> {
  return entry.hold(async ({ state }) => {
    if (!state.hosted) throw notFound("approval");
    try {
      await state.hosted.tasks.decideAsOperator(task_id, id, approve, comment);
    } catch (error) {
      const code = error instanceof Refusal && error.code;
      if (code === "ERR_TASK_NOT_FOUND") throw notFound("approval");
      if (code !== "ERR_NOT_A_DECIDER") throw error;
      throw new OperatorError(
        `The operator is not among this approval's deciders. To end it, run \`aac-sidecar task cancel ${task_id}\`.`,
      );
    }
  });
}
