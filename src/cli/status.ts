import type { Status } from "../host/admin/documents.ts";
import { oneLine } from "../lib/printable.ts";
import { AdminClient } from "./admin/client.ts";
import { type Command, table } from "./command.ts";
import { counted, timeSpan, utc } from "./wording.ts";

const STORAGE = { sqlite: "SQLite", postgresql: "PostgreSQL" };

function describe(status: Status): string {
  const { version, uptime_seconds, url, storage, suspended, agents, warnings, waiting_approvals } = status;
  const count = (number: number): string => (number > 0 ? String(number) : "-");
  const rows = agents.map((agent) => [
    agent.name,
    agent.profile ?? "-",
    agent.health,
    ...[agent.calls_in_flight, agent.open_tasks, agent.waiting_approvals].map(count),
    oneLine(agent.detail),
  ]);
  const paragraphs = [
    `aac-sidecar ${version}, up ${timeSpan(uptime_seconds * 1000)}${url ? ` at ${url}` : ""}, with its state in ${STORAGE[storage]}`,
    suspended &&
      `Suspended since ${utc(Date.parse(suspended.at))}. Every call is refused until \`aac-sidecar resume\`.${suspended.reason ? `\n  ${oneLine(suspended.reason)}` : ""}`,
    table(["AGENT", "PROFILE", "HEALTH", "CALLS", "TASKS", "APPROVALS", ""], rows),
    waiting_approvals > 0 &&
      `Waiting for a decision: ${counted(waiting_approvals, "approval")}. See \`aac-sidecar approval list\`.`,
    warnings.length === 0
      ? "Nothing is near a limit."
      : [
          "Needs attention:",
          ...warnings.map(({ agent, message }) => oneLine(`  - ${agent ? `${agent}: ` : ""}${message}`)),
        ].join("\n"),
  ];
  return paragraphs.filter(Boolean).join("\n\n");
}

export const status: Command = {
  async run(input) {
    const current = await AdminClient.of(input).get<Status>("/v1/status");
    input.result(current, describe(current));
  },
};
