import { statSync } from "node:fs";
import { join } from "node:path";
import { readConfig } from "../config/load.ts";
import { OperatorError } from "../lib/errors.ts";
import type { RecordedEvent } from "./audit/event.ts";
import { FILTER_OPTIONS, filterOf } from "./audit/filter.ts";
import { FOLLOW_MS, FollowedFile, followSite } from "./audit/follow.ts";
import { gather } from "./audit/gather.ts";
import { drawPage } from "./audit/page.ts";
import { AuditFile, distinctFiles, type Filter, merged } from "./audit/read.ts";
import { drawTrees, eventLine } from "./audit/terminal.ts";
import { type Command, type Input, print, printToReader, tell, UsageError } from "./command.ts";
import { counted } from "./wording.ts";

const VIEWS = ["list", "tree", "html"] as const;
const CHAINS = { usual: 200, most: 10_000 };

function viewOf(input: Input): (typeof VIEWS)[number] {
  input.refuseTogether(...VIEWS);
  input.refuseTogether("html", "json");
  for (const other of ["tree", "html", "limit", "until"]) input.refuseTogether("follow", other);
  const view = VIEWS.find((name) => input.has(name));
  return view ?? ((input.has("task") || input.has("chain")) && !input.has("json") ? "tree" : "list");
}

/** The files that were named, or else the one that the configuration writes. */
function namesOf(input: Input): readonly string[] {
  const folder = input.args.find((name) => statSync(name, { throwIfNoEntry: false })?.isDirectory());
  if (folder)
    throw new OperatorError(`${folder}: it is a folder; name a file, such as ${join(folder, "state/audit.jsonl")}.`);
  if (input.args.length > 0) return input.args;
  const sink = input.has("config") ? readConfig(input.configPath).sidecar.telemetry.sink : "none";
  if (sink !== "none" && sink !== "stdout") return [sink];
  throw new UsageError(
    "Name a file, such as DIR/state/audit.jsonl, or give -config a site whose sidecar.telemetry.sink is one.",
  );
}

function linesOf(input: Input, events: readonly RecordedEvent[]): string {
  return events.map(input.has("json") ? ({ line }) => line : eventLine).join("\n");
}

/** Lists the events that are there and then each new one, until the output's reader has left. */
async function follow(input: Input, filter: Filter): Promise<void> {
  const names = input.args.length > 0 ? distinctFiles(namesOf(input)) : undefined;
  const sources = names ? names.map((name) => new FollowedFile(name)) : [await followSite(input)];
  for (; ; await Bun.sleep(FOLLOW_MS)) {
    for await (const batch of merged(sources, filter)) if (!printToReader(linesOf(input, batch))) return;
  }
}

/** Resolves to whether any event matched. */
async function list(input: Input, files: readonly AuditFile[], filter: Filter): Promise<boolean> {
  if (input.has("limit")) throw new UsageError("--limit goes with --tree or --html. Pipe a list to head or tail.");
  let hasMatched = false;
  for await (const batch of merged(files, filter)) {
    print(linesOf(input, batch));
    hasMatched = true;
  }
  for (const { warning } of files) if (warning) tell(`warning: ${warning}`);
  return hasMatched;
}

async function draw(input: Input, files: readonly AuditFile[], filter: Filter): Promise<boolean> {
  const limit = input.parsed("limit", `a number from 1 to ${CHAINS.most}`, (text) =>
    /^[1-9]\d*$/.test(text) && Number(text) <= CHAINS.most ? Number(text) : undefined,
  );
  const gathered = await gather(files, filter, limit ?? CHAINS.usual);
  const { chains, truncated, unverified_refusals } = gathered;
  const names = files.map(({ name }) => name);
  if (input.has("html")) print(await drawPage(gathered, names));
  else input.result(gathered, drawTrees(gathered));
  if (truncated) tell(`Older chains matched too. To see more than ${counted(chains.length, "chain")}, raise --limit.`);
  return chains.length + unverified_refusals.length > 0;
}

export const audit: Command = {
  arguments: ["[FILE...]"],
  options: {
    ...FILTER_OPTIONS,
    follow: { help: "Go on listing new events as they are written" },
    list: { help: "Print one line for each event (the default)" },
    tree: { help: "Draw each chain that has a matching event" },
    html: { help: "Print those chains as one offline page; redirect it to a file" },
    limit: { value: "N", help: `Draw only the newest N chains (default: ${CHAINS.usual})` },
  },
  async run(input) {
    const [view, filter] = [viewOf(input), filterOf(input)];
    if (input.has("follow")) return follow(input, filter);
    const files = distinctFiles(namesOf(input)).map((name) => new AuditFile(name));
    if (!(await (view === "list" ? list : draw)(input, files, filter))) tell("No event matched.");
  },
};
