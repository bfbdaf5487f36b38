import type { Part } from "../a2a/objects.ts";
import type { TaskDetail, TaskList, TaskSummary } from "../host/admin/documents.ts";
import { oneLine } from "../lib/printable.ts";
import { AdminClient } from "./admin/client.ts";
import { AGENT_OPTION, LIMIT_OPTION } from "./admin/options.ts";
import { type Command, columns, table, tell } from "./command.ts";
import { timeSpan, utc } from "./wording.ts";

const MAX_SHOWN_CHARS = 200;

function ago(time: string): string {
  return `${timeSpan(Date.now() - Date.parse(time))} ago`;
}

/** The start of what a message or an artifact says. `--json` has the whole. */
function excerpt(parts: readonly Part[]): string {
  const said = parts
    .map(({ text, data }) => text ?? (data === undefined ? "(a file)" : JSON.stringify(data)))
    .join(" ");
  return said.length > MAX_SHOWN_CHARS ? `${said.slice(0, MAX_SHOWN_CHARS).toWellFormed()}…` : said;
}

function describe({ id, agent, caller, state, context_id, updated_at, task, approvals }: TaskDetail): string {
  const facts = [
    ["Task", id],
    ["Agent", agent],
    ["Caller", caller],
    ["State", state],
    ["Updated", `${utc(Date.parse(updated_at))}, ${ago(updated_at)}`],
    ...(context_id ? [["Context", context_id]] : []),
    ...approvals.map((approval) => ["Approval", `${approval.id}, until ${utc(Date.parse(approval.deadline))}`]),
  ];
  const said = [
    ...(task?.history ?? []).map(({ role, parts }) => [role === "ROLE_USER" ? "caller" : "agent", excerpt(parts)]),
    ...(task?.artifacts ?? []).map(({ parts }) => ["result", excerpt(parts)]),
  ];
  const tables = [facts, said].filter((rows) => rows.length > 0);
  return tables.map((rows) => columns(rows.map((row) => row.map(oneLine)))).join("\n\n");
}

export const taskList: Command = {
  options: {
    ...AGENT_OPTION,
    all: { help: "Finished tasks too" },
    state: { value: "STATE", help: "Only those in this state, such as working, input_required or failed" },
    caller: { value: "NAME", help: "Only those of this SPIFFE ID, key:NAME or idp:NAME/SUBJECT" },
    ...LIMIT_OPTION,
  },
  async run(input) {
    const state = input.option("state") ?? (input.has("all") ? "any" : "open");
    const query = { agent: input.option("as"), state, caller: input.option("caller"), limit: input.option("limit") };
    const list = await AdminClient.of(input).get<TaskList>("/v1/tasks", query);
    const rows = list.tasks.map((task) =>
      [task.id, task.agent, task.caller, task.state, ago(task.updated_at)].map(oneLine),
    );
    const none = state === "open" ? "No task is open." : "No task matches.";
    input.result(list, table(["TASK", "AGENT", "CALLER", "STATE", "UPDATED"], rows) || none);
    for (const reason of list.skipped) tell(`warning: ${reason}`);
    if (list.total > rows.length)
      tell(`These are the newest ${rows.length} of ${list.total}. Raise --limit, or narrow the list.`);
  },
};

export const taskShow: Command = {
  arguments: ["ID"],
  options: AGENT_OPTION,
  async run(input) {
    const task = await AdminClient.of(input).get<TaskDetail>("/v1/tasks/show", {
      id: input.arg(0),
      agent: input.option("as"),
    });
    input.result(task, describe(task));
  },
};

export const taskCancel: Command = {
  arguments: ["ID"],
  options: AGENT_OPTION,
  async run(input) {
    const task = await AdminClient.of(input).post<TaskSummary>("/v1/tasks/cancel", {
      id: input.arg(0),
      agent: input.option("as"),
    });
    input.result(task, oneLine(`Canceled task ${task.id} of ${task.caller} at ${task.agent}.`));
  },
};
