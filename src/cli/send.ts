import { DISPATCH_ID } from "../api/local/envelope.ts";
import { isJwt } from "../authn/identity-providers.ts";
import { predicateProblem } from "../authority/predicates.ts";
import { SidecarError } from "../client/loopback.ts";
import { A2aError } from "../client/sidecar.ts";
import type { Part, SendResult } from "../client/types.ts";
import { OperatorError } from "../lib/errors.ts";
import { parseExact } from "../lib/json/exact.ts";
import { readText } from "../lib/json/text.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE } from "../store/policy-schema.ts";
import { AS_OPTION, actingConfig } from "./agent-options.ts";
import { type Command, type Input, tell, UsageError } from "./command.ts";
import { readNamedFile } from "./context.ts";
import { sendingSidecar } from "./running-sidecar.ts";

const ANSWER_HINT = ` Answer it with --task, and an approval with --data '{"approve": true}' too.`;

function textOf(parts: readonly Part[]): string[] {
  return parts.map(
    ({ text, data, url, filename, mediaType }) =>
      text ?? (data === undefined ? `[file ${filename ?? url ?? mediaType ?? ""}]` : JSON.stringify(data)),
  );
}

function replyText({ message, task }: SendResult): string {
  const artifacts = task?.artifacts?.flatMap((artifact) => artifact.parts) ?? [];
  return textOf(artifacts.length > 0 ? artifacts : ((message ?? task?.status.message)?.parts ?? [])).join("\n");
}

/** A receipt for the whole amount looks the same whether the agent spent it all or reported nothing. */
function describeSpending(spent: string, granted: string | undefined, peer: string): string {
  const isReported = spent === "0" || (granted !== undefined && BigInt(spent) < BigInt(granted));
  return isReported
    ? `Spent: ${spent}, by the signed receipt of ${peer}.`
    : `Counted as spent: ${spent}, by the signed receipt of ${peer}. If its agent reports no spending, the whole amount counts.`;
}

function predicatesOf(input: Input): Record<string, string> {
  const predicates = new Map<string, string>();
  for (const pair of input.options("predicate")) {
    const [, name, value] = /^(\w+)=(.+)$/s.exec(pair) ?? [];
    if (!name || !value || predicates.has(name)) throw new UsageError("--predicate takes NAME=VALUE, each name once.");
    const problem = predicateProblem(name, value);
    if (problem)
      throw new UsageError(`--predicate ${name} ${problem}. See docs/reference/configuration.md#predicates.`);
    predicates.set(name, value);
  }
  return Object.fromEntries(predicates);
}

function humanTokenOf(input: Input): string | undefined {
  const path = input.option("human-token-file");
  if (path === undefined) return undefined;
  const token = readNamedFile(path, readText).trim();
  if (!isJwt(token)) throw new OperatorError(`${path} must hold one JWT access token and nothing else.`);
  return token;
}

function partsOf(input: Input): Part[] {
  const data = input.parsed("data", "JSON, such as '{\"approve\": true}'", (given): Part | undefined => {
    try {
      return { data: parseExact(given) };
    } catch {
      return undefined;
    }
  });
  const text = input.arg(1) === "-" ? readNamedFile("standard input", () => readText(0)) : input.arg(1);
  return data ? [{ text }, data] : [{ text }];
}

export const send: Command = {
  arguments: ["DESTINATION", "TEXT"],
  options: {
    ...AS_OPTION,
    class: { value: "NAME", help: "The class of action (default: the destination's)" },
    predicate: { value: "NAME=VALUE", repeats: true, help: "Add or narrow a limit, such as amount_max=500" },
    "human-token-file": { value: "FILE", help: "The access token of the person for whom the message is sent" },
    data: { value: "JSON", help: 'Add a data part, such as {"approve": true}' },
    task: { value: "ID", help: "Answer this open task" },
    context: { value: "ID", help: "Continue the conversation that has this context id" },
    "dispatch-id": {
      value: "UUID",
      help: "With the same id and text, a repeat gets the first reply and sends nothing",
    },
  },
  async run(input) {
    if (!DESTINATION_NAME.test(input.arg(0)))
      throw new UsageError(`DESTINATION takes a name from \`aac-sidecar peer list\`: ${DESTINATION_NAME_RULE}.`);
    const [parts, predicates] = [partsOf(input), predicatesOf(input)];
    const dispatchId = input.parsed("dispatch-id", "a lower-case UUID version 4", (id) => DISPATCH_ID.exec(id)?.[0]);
    const sidecar = sendingSidecar(actingConfig(input));
    const options = {
      classOfAction: input.option("class"),
      humanToken: humanTokenOf(input),
      predicates,
      taskId: input.option("task"),
      contextId: input.option("context"),
      dispatchId,
    };
    const result = await sidecar.send(input.arg(0), parts, options).catch((error: unknown) => {
      if (error instanceof A2aError)
        throw new OperatorError(`The peer answered with A2A error ${error.code}: ${error.message}`);
      const mayRetry = error instanceof SidecarError && error.dispatchId && /IN_PROGRESS|^E(?!RR_)/.test(error.code);
      throw mayRetry
        ? new OperatorError(`${error.message} To retry safely, add --dispatch-id ${error.dispatchId}`)
        : error;
    });
    input.result(result, replyText(result));
    if (result.spent !== undefined) tell(describeSpending(result.spent, predicates.amount_max, input.arg(0)));
    const { id, status } = result.task ?? {};
    if (!status || status.state === "TASK_STATE_COMPLETED") return 0;
    const needsAnswer = status.state === "TASK_STATE_INPUT_REQUIRED";
    tell(`Task ${id} is ${status.state}.${needsAnswer ? ANSWER_HINT : ""}`);
    return /FAILED|REJECTED|CANCELED/.test(status.state) ? 1 : 0;
  },
};
