// Push and the operator's commands, on a small site and on one with a hundred times as much of everything.
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { BINARY, eventually, tempFolder } from "../support/binary.ts";
import { runOn } from "../support/console.ts";
import { AT_ONCE, reply, workerSite } from "../support/hosted.ts";
import { cpuTime, inParallel, keptConnections } from "../support/load.ts";
import { answered, type Json, sendMessage } from "../support/messages.ts";
import { connect, Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { notifying, WebhookServer } from "../support/webhook.ts";
import { cpuMsOf } from "./commands.ts";
import { IS_QUICK, scaled } from "./measure.ts";
import { a2aShot, startPinned, TEXT } from "./stage.ts";

const SMALL_TASKS = 40;
const TASKS_PER_CALLER = 500;
const TASKS_PER_DESTINATION = 4;
/** One stored task in this many is left waiting for an approval. */
const WAITING_ONE_IN = 10;
const REPEATS = scaled(100);

/** A hosted site, and the site that sends to it. */
interface Stage {
  site: Site;
  sender: Site;
  hooks: WebhookServer;
  /** Opens a task with a webhook at `url`, as one of the callers. */
  open(caller: number, url: string): Promise<string>;
}

/** Stores `tasks` tasks that have a webhook, and as many that came from the sender and so have evidence. */
async function stageWith(tasks: number): Promise<Stage> {
  const hooks = new WebhookServer();
  const [site, sender] = await Promise.all([workerSite("desk"), Site.init("sender")]);
  site.edit(({ a2a }) => Object.assign(a2a, { push: { allowed_origins: [hooks.url] } }));
  // These only fill the sender's directory, and nothing is sent to them.
  const others = Array.from({ length: tasks / TASKS_PER_DESTINATION }, (_, index) => [
    `other-${index}`,
    { url: `${site.made.url}/a2a/v1`, audience_pattern: `${site.id}-${index}`, valid_for: "5m" },
  ]);
  sender.edit((config) => Object.assign(config, { destinations: Object.fromEntries(others) }));
  await connect(site, sender);
  const keys: string[] = [];
  while (keys.length * TASKS_PER_CALLER < tasks) keys.push(await site.must("key", "create", `caller-${keys.length}`));
  await Promise.all([startPinned(site), startPinned(sender)]);
  const session = keptConnections(site.ca);
  const open = async (caller: number, url: string): Promise<string> => {
    const key = { authorization: `Bearer ${keys[caller % keys.length]}` };
    const init = { method: "POST", ...a2aShot(key, sendMessage(TEXT, {}, notifying(url))), session };
    const { json, text } = await answered(fetch(`${site.made.url}/a2a/v1`, init));
    if (!json?.result) throw new Error(text);
    return json.result.task.id;
  };
  await inParallel(
    16,
    (index) => index < tasks,
    async (index) => {
      const id = await open(index + Math.floor(index / WAITING_ONE_IN), hooks.newUrl());
      if (index % WAITING_ONE_IN > 0) await reply(site, id, "complete");
      else await reply(site, id, "ask_caller", "May I pay?", { approval: true, deciders: ["operator"] });
      const sent = await answered(sender.mirror("desk", sendMessage(TEXT, {}, AT_ONCE)));
      if (!sent.json?.result) throw new Error(sent.text);
      await reply(site, sent.json.result.task.id, "complete");
    },
  );
  const metrics = (): Promise<string> => fetch(`${site.made.loopback_url}/metrics`).then((answer) => answer.text());
  await eventually(async () => (await metrics()).includes("\naac_outbox_notifications 0\n"), 120_000);
  // Filling the large site has warmed it up, which would flatter it.
  if (!IS_QUICK) await Promise.all([site, sender].map((one) => one.stop().then(() => startPinned(one))));
  return { site, sender, hooks, open };
}

/** The processor time in milliseconds that both sidecars and `others` spend while `work` runs. */
async function cpuMsDuring(
  { site, sender }: Stage,
  work: () => Promise<unknown>,
  others: number[] = [],
): Promise<number> {
  const pids = [site.process?.pid ?? 0, sender.process?.pid ?? 0, ...others];
  const total = (): number => pids.reduce((sum, pid) => sum + cpuTime(pid), 0) / 1000;
  const before = total();
  await work();
  return total() - before;
}

async function repeatedly(work: (index: number) => Promise<unknown>): Promise<void> {
  await inParallel(8, (index) => index < REPEATS, work);
}

/** The command's own processor time, and what it causes in the sidecars. */
async function commandMs(stage: Stage, expected: string, ...args: string[]): Promise<number> {
  let own = 0;
  const caused = await cpuMsDuring(stage, async () => {
    own = await cpuMsOf([BINARY, ...args, "-config", stage.site.made.config], expected);
  });
  return own + caused;
}

function pushMs(stage: Stage): Promise<number> {
  const { site, hooks, open } = stage;
  hooks.requests = [];
  return cpuMsDuring(stage, () =>
    repeatedly(async (index) => {
      const url = hooks.newUrl();
      await reply(site, await open(index, url), "complete");
      await hooks.hears(url, "COMPLETED");
    }),
  );
}

async function consoleMs(stage: Stage): Promise<Record<string, number>> {
  const running = runOn(stage.site, "console");
  const { pid } = running.process;
  const caused = await cpuMsDuring(stage, () => eventually(() => running.output.includes("\n")));
  const start = caused + cpuTime(pid) / 1000;
  const { origin, hash } = new URL(running.output.trim());
  const init = { method: "POST", headers: { origin }, body: JSON.stringify({ secret: hash.slice(1) }) };
  const { session } = (await answered(fetch(`${origin}/api/session`, init))).json;
  const view = async (): Promise<void> => {
    const headers = { authorization: `Bearer ${session}` };
    const { text } = await answered(fetch(`${origin}/api/view?period=1h`, { headers }));
    if (!text.includes("May I pay?")) throw new Error(`The console shows no approval: ${text.slice(0, 400)}`);
  };
  const views = await cpuMsDuring(stage, () => repeatedly(view), [pid]);
  const idle = await cpuMsDuring(stage, () => Bun.sleep(IS_QUICK ? 0 : 3000), [pid]);
  running.process.kill();
  await running.process.exited;
  return { "Console: start": start, [`Console: ${REPEATS} views`]: views, "Console: 3 idle seconds": idle };
}

async function mcpMs(stage: Stage): Promise<number> {
  const client = new Client({ name: "bench", version: "1" });
  const transport = new StdioClientTransport({ command: BINARY, args: ["mcp", "-config", stage.sender.made.config] });
  await client.connect(transport);
  const call = async (name: string, input: Json): Promise<Json> => {
    const { structuredContent, isError } = await client.callTool({ name, arguments: { agent: "desk", ...input } });
    if (isError) throw new Error(JSON.stringify(structuredContent));
    return structuredContent;
  };
  const converse = async (): Promise<void> => {
    const { task_id } = await call("send_message", { message: TEXT, wait_seconds: 0 });
    await reply(stage.site, task_id, "complete");
    await call("get_task", { task_id });
  };
  return cpuMsDuring(stage, () => repeatedly(converse), [transport.pid ?? 0]).finally(() => client.close());
}

async function timesWith(tasks: number): Promise<Record<string, number>> {
  const stage = await stageWith(tasks);
  const { site, sender } = stage;
  const { json } = await sender.call(site, sendMessage(TEXT, {}, AT_ONCE));
  const times = {
    ...(await consoleMs(stage)),
    "evidence of one task": await commandMs(stage, json.result.task.id, "evidence", "--task", json.result.task.id),
    "backup of the whole site": await commandMs(stage, "Wrote", "backup", `${tempFolder()}/site.tar.gz`),
    [`Push: ${REPEATS} tasks`]: await pushMs(stage),
    [`mcp: ${REPEATS} tasks`]: await mcpMs(stage),
  };
  await Promise.all([site.stop(), sender.stop()]);
  return times;
}

export async function scale(): Promise<void> {
  const [few, many] = [scaled(SMALL_TASKS), scaled(100 * SMALL_TASKS)];
  const [small, large] = [await timesWith(few), await timesWith(many)];
  printTable("CPU ms of the command and the sidecars, by stored tasks", [
    ["", figure(few), figure(many), "Ratio"],
    ...Object.entries(small).map(([name, ms]) => [
      name,
      figure(ms),
      figure(large[name] ?? 0),
      figure((large[name] ?? 0) / ms, 2),
    ]),
  ]);
}
