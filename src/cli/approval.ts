import type { Approval, ApprovalList } from "../host/admin/documents.ts";
import { oneLine } from "../lib/printable.ts";
import { AdminClient } from "./admin/client.ts";
import { AGENT_OPTION, LIMIT_OPTION } from "./admin/options.ts";
import { type Command, tell } from "./command.ts";
import { timeSpan } from "./wording.ts";

/** The question is marked, so that none of its lines can pass for one of ours. */
function describe(approval: Approval): string {
  const { id, agent, caller, task_id, prompt, deadline, deciders, operator_decides } = approval;
  const lines = [
    `${id}  ${agent} asks, for ${caller}, in task ${task_id}`,
    ...prompt.split("\n").map((line) => `  | ${line}`),
    ...(approval.prompt_is_partial
      ? [`  That is not the whole request. See \`aac-sidecar task show ${task_id} --json\`.`]
      : []),
    `  ${operator_decides ? "You can decide it" : `Only ${(deciders ?? [caller]).join(" or ")} can decide it`}. It is denied in ${timeSpan(Date.parse(deadline) - Date.now())} if nobody does.`,
  ];
  return lines.map(oneLine).join("\n");
}

export const approvalList: Command = {
  options: { ...AGENT_OPTION, ...LIMIT_OPTION },
  async run(input) {
    const query = { agent: input.option("as"), limit: input.option("limit") };
    const list = await AdminClient.of(input).get<ApprovalList>("/v1/approvals", query);
    const { approvals, total } = list;
    input.result(list, approvals.map(describe).join("\n\n") || "No approval is waiting.");
    for (const reason of list.skipped) tell(`warning: ${reason}`);
    if (total > approvals.length)
      tell(`These are the first ${approvals.length} of ${total}. Raise --limit to see more.`);
  },
};

function decision(verdict: "approve" | "deny", done: string): Command {
  return {
    arguments: ["ID"],
    options: { ...AGENT_OPTION, comment: { value: "TEXT", help: "Passed to the agent with the verdict" } },
    async run(input) {
      const body = { id: input.arg(0), agent: input.option("as"), comment: input.option("comment") };
      const approval = await AdminClient.of(input).post<Approval>(`/v1/approvals/${verdict}`, body);
      const text = `${done} ${approval.id} in task ${approval.task_id} at ${approval.agent}.`;
      input.result({ ...approval, approved: verdict === "approve" }, oneLine(text));
    },
  };
}

export const approvalApprove = decision("approve", "Approved");
export const approvalDeny = decision("deny", "Denied");
