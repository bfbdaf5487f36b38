import { parseArgs } from "node:util";
import { messageOf, Refusal } from "../lib/errors.ts";
import { VERSION } from "../lib/version.ts";
import { type Command, columns, Input, type Option, print, tell, UsageError } from "./command.ts";
import { COMMANDS } from "./commands.ts";

const COMMON: Record<string, Option> = {
  config: {
    value: "FILE",
    help: "The configuration, or its folder (default: ./sidecar-config.yaml, then /etc/aac/sidecar-config.yaml)",
  },
  json: { help: "Print the result as JSON" },
  help: { help: "Show this help" },
};

/** Long options take one dash or two. Whatever follows `--` is an argument. */
function withTwoDashes(args: readonly string[]): string[] {
  const end = args.includes("--") ? args.indexOf("--") : args.length;
  return args.map((arg, index) =>
    index >= end ? arg : arg === "-h" ? "--help" : arg.replace(/^-(?=[a-z][a-z-]+(=|$))/, "--"),
  );
}

/** Finds the command's name, which common options may precede, and leaves the rest. */
function splitCommand(args: readonly string[]): { name: string; rest: string[] } {
  let start = 0;
  while (/^--(config|json|help)(=|$)/.test(args[start] ?? "")) start += args[start] === "--config" ? 2 : 1;
  const first = args[start];
  if (first === undefined || first.startsWith("-")) return { name: "", rest: [...args] };
  const length = COMMANDS.has(`${first} ${args[start + 1]}`) ? 2 : 1;
  return { name: args.slice(start, start + length).join(" "), rest: args.toSpliced(start, length) };
}

function indented(rows: string[][]): string {
  return columns(rows).replace(/^/gm, "  ");
}

function overview(group = ""): string {
  const rows = [...COMMANDS].filter(([name]) => name.startsWith(group));
  return indented(rows.map(([name, { summary }]) => [`aac-sidecar ${name || "-config FILE"}`, summary]));
}

function helpOf(name: string, command: Command): string {
  const options = Object.entries({ ...command.options, ...COMMON });
  const rows = indented(options.map(([flag, { value, help }]) => [`--${flag} ${value ?? ""}`, help]));
  const usage = ["aac-sidecar", name, ...(command.arguments ?? []), "[options]"].filter(Boolean).join(" ");
  if (name) return `${COMMANDS.get(name)?.summary}.\n\nUsage: ${usage}\n\n${rows}`;
  const about = "aac-sidecar makes an agent's A2A calls safe across organizations.";
  return `${about}\n\n${overview()}\n\nOptions take one dash or two, and every command has --help. To run the sidecar:\n\n${rows}`;
}

/** Refuses an empty or repeated value, so that an unset shell variable or an ignored value is noticed. */
function parse(command: Command, args: string[]): Input {
  const declared = new Map(Object.entries({ ...command.options, ...COMMON }));
  const options = Object.fromEntries(
    [...declared].map(([flag, { value }]) => [flag, { type: value ? "string" : "boolean", multiple: true } as const]),
  );
  const { values, positionals, tokens } = parseArgs({ args, options, strict: false, tokens: true });
  for (const token of tokens) {
    if (token.kind !== "option") continue;
    const { name, rawName, value, inlineValue } = token;
    const option = declared.get(name);
    if (!option)
      throw new UsageError(`There is no option ${rawName}. Put -- before an argument that starts with a dash.`);
    if (!option.value && value !== undefined) throw new UsageError(`${rawName} takes no value.`);
    if (!option.value) continue;
    if (!value || (!inlineValue && /^-./.test(value))) throw new UsageError(`${rawName} needs its ${option.value}.`);
    if (!option.repeats && values[name]?.length !== 1) throw new UsageError(`${rawName} is given twice. Give it once.`);
  }
  return new Input(positionals, values);
}

function checkArguments({ arguments: declared = [] }: Command, { args }: Input): void {
  const missing = declared.slice(args.length).find((name) => !name.startsWith("["));
  if (missing) throw new UsageError(`${missing} is missing.`);
  if (args.length > declared.length && !declared.at(-1)?.includes("...")) {
    throw new UsageError("There are too many arguments. Put quotes around one that has spaces.");
  }
}

async function run(name: string, args: string[]): Promise<number> {
  const entry = COMMANDS.get(name);
  if (!entry) {
    const family = overview(`${name} `).trim();
    if (family && args.includes("--help")) {
      print(`  ${family}`);
      return 0;
    }
    const problem = family ? `choose one of:\n  ${family}` : "there is no such command. See `aac-sidecar --help`.";
    tell(`aac-sidecar: ${problem}`);
    return 2;
  }
  const command = await entry.load();
  const input = parse(command, args);
  if (input.has("help")) print(helpOf(name, command));
  else if (input.has("version")) input.result({ version: VERSION }, `aac-sidecar ${VERSION}`);
  else {
    checkArguments(command, input);
    return (await command.run(input)) ?? 0;
  }
  return 0;
}

/** Resolves to the exit status: 0, 1 if refused or failed, 2 for wrong usage. */
export async function runCommandLine(given: readonly string[]): Promise<number> {
  const args = withTwoDashes(
    given[0] === "help" || given[0] === "version" ? [...given.slice(1), `--${given[0]}`] : given,
  );
  const { name, rest } = splitCommand(args);
  try {
    return await run(name, rest);
  } catch (error) {
    const detail = error instanceof Refusal ? ` (${error.detail ?? messageOf(error.cause ?? error.code)})` : "";
    const message = messageOf(error) + detail;
    tell(message.includes("\n") ? message : `aac-sidecar: ${message}`);
    if (!(error instanceof UsageError)) return 1;
    tell(`See \`aac-sidecar ${name && `${name} `}--help\`.`);
    return 2;
  }
}
