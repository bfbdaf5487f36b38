import { inParallel, keptConnections, memory, percentile } from "../support/load.ts";
import { sendMessage } from "../support/messages.ts";
import { Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { IS_QUICK, scaled } from "./measure.ts";
import { a2aShot, MEASURED_CORE, newKey, siteWithAgent, startPinned } from "./stage.ts";

export const STARTS = IS_QUICK ? 1 : 15;
const SETTLE_MS = IS_QUICK ? 0 : 3000;
const STREAMS = 2000;

/** Starts a stopped site's sidecar once, and gives the milliseconds from the spawn to its `ready` line. */
export async function timeOneStart(site: Site): Promise<number> {
  const started = performance.now();
  const child = Bun.spawn([...MEASURED_CORE, site.binary, "-config", site.made.config], { stderr: "pipe" });
  let log = "";
  for await (const chunk of child.stderr) {
    log += Buffer.from(chunk).toString();
    if (log.includes(" INFO ready ")) break;
  }
  const ms = performance.now() - started;
  child.kill();
  if ((await child.exited) !== 0) throw new Error(log);
  return ms;
}

/** The median of several starts. */
export async function timeToReady(site: Site): Promise<number> {
  const times: number[] = [];
  while (times.length < STARTS) times.push(await timeOneStart(site));
  return percentile(times, 0.5);
}

function memoryRow(name: string, pid: number): string[] {
  return [name, figure(memory(pid)), figure(memory(pid, "RssAnon"))];
}

export async function footprint(): Promise<void> {
  const site = await siteWithAgent("receiver");
  await site.add(await Site.init("caller"));
  const key = await newKey(site);
  printTable("Start", [
    ["", "ms"],
    ["From spawn to ready", figure(await timeToReady(site))],
  ]);

  const pid = await startPinned(site);
  await Bun.sleep(SETTLE_MS);
  const rows = [["", "Resident MB", "Of which private"], memoryRow("Idle", pid)];
  using session = keptConnections(site.ca);
  const readers: unknown[] = [];
  await inParallel(
    16,
    (index) => index < scaled(STREAMS),
    async () => {
      const shot = a2aShot(key, { ...sendMessage(), method: "SendStreamingMessage" });
      const response = await fetch(`${site.made.url}/a2a/v1`, { method: "POST", ...shot, session });
      const reader = response.body?.getReader();
      const first = Buffer.from((await reader?.read())?.value ?? []).toString();
      if (!first.includes("TASK_STATE_WORKING")) throw new Error(`A stream did not open: ${first}`);
      readers.push(reader);
    },
  );
  await Bun.sleep(SETTLE_MS);
  printTable("Memory", [...rows, memoryRow(`${figure(readers.length)} open streams`, pid)]);
}
