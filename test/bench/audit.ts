// Searching a large audit file, beside `grep -F`.
import { appendFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { BINARY, tempFolder } from "../support/binary.ts";
import { percentile } from "../support/load.ts";
import { envelope } from "../support/messages.ts";
import { connect, Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { cpuMsOf } from "./commands.ts";
import { IS_QUICK, scaled } from "./measure.ts";
import { siteWithAgent } from "./stage.ts";

const MEGABYTES = 1000;
const ROUNDS = IS_QUICK ? 1 : 3;

/** The events that both ends write for one dispatch. */
async function eventsOfOneCall(task_ref: string): Promise<string> {
  const sites = await Promise.all([Site.init("sender"), siteWithAgent("receiver")]);
  await connect(...sites);
  await Promise.all(sites.map((site) => site.start()));
  await sites[0].dispatch(envelope("receiver", { task_ref }));
  await Promise.all(sites.map((site) => site.stop()));
  return sites.map((site) => readFileSync(site.path("state/audit.jsonl"), "utf8")).join("");
}

function fieldIn(events: string, name: string): string {
  const value = new RegExp(`"${name}":"(.+?)"`).exec(events)?.[1];
  if (!value) throw new Error(`No event has ${name}: ${events}`);
  return value;
}

export async function audit(): Promise<void> {
  const task = `task-${crypto.randomUUID()}`;
  const wanted = await eventsOfOneCall(task);
  const [chain, request] = [fieldIn(wanted, "root_token_id"), fieldIn(wanted, "dispatch_id")];
  const otherCall = (): string =>
    wanted
      .replaceAll(task, `task-${crypto.randomUUID()}`)
      .replaceAll(chain, crypto.getRandomValues(Buffer.alloc(chain.length / 2)).toString("hex"))
      .replaceAll(request, crypto.randomUUID());
  const megabyte = Buffer.from(Array.from({ length: 1e6 / wanted.length }, otherCall).join(""));
  const file = join(tempFolder(), "audit.jsonl");
  for (let written = 1; written <= scaled(MEGABYTES); written++) {
    appendFileSync(file, megabyte);
    if (written === scaled(MEGABYTES) / 2) appendFileSync(file, wanted);
  }

  const commands = Object.entries({
    "grep -F": ["grep", "-F", task, file],
    "audit --task": [BINARY, "audit", file, "--task", task],
    "audit --chain": [BINARY, "audit", file, "--chain", chain.slice(0, 12)],
    "audit --request": [BINARY, "audit", file, "--request", request, "--tree"],
  });
  const rounds = commands.map((): number[] => []);
  for (let round = 0; round < ROUNDS; round++)
    for (const [index, [, command]] of commands.entries()) rounds[index]?.push(await cpuMsOf(command, task));
  const medians = rounds.map((times) => percentile(times, 0.5));
  printTable(`Finding one call in ${figure(scaled(MEGABYTES))} MB of audit events`, [
    ["", "CPU ms", "CPU ratio"],
    ...medians.map((ms, index) => [commands[index]?.[0] ?? "", figure(ms), figure(ms / (medians[0] ?? 0), 2)]),
  ]);
}
