import { AdminClient } from "./admin/client.ts";
import { AS_OPTION } from "./agent-options.ts";
import { type Command, print, UsageError } from "./command.ts";

export const evidence: Command = {
  options: {
    task: { value: "ID", help: "The task, here or at a peer, or the task_ref of a message that had no task" },
    ...AS_OPTION,
  },
  async run(input) {
    const id = input.option("task");
    if (!id) throw new UsageError("Name the task with --task ID.");
    const { text } = await AdminClient.of(input).get<{ text: string }>("/v1/evidence", {
      id,
      agent: input.option("as"),
    });
    print(text);
  },
};
