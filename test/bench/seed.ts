// Fills a stopped site's state through the sidecar's own modules, which is quicker than calling it a million times.
import { randomBytes } from "node:crypto";
import { MemoryState } from "../../src/agent/memory-state.ts";
import { type AgentState, openState } from "../../src/agent/state.ts";
import { keyPrincipal } from "../../src/authn/api-keys.ts";
import { readConfig } from "../../src/config/load.ts";
import { statePathsOf } from "../../src/config/state-paths.ts";
import { Call } from "../../src/http/call.ts";
import { systemClock } from "../../src/lib/clock.ts";
import { DiskLimit } from "../../src/limits/disk.ts";
import { MemoryLimit, reserveMemory } from "../../src/limits/memory.ts";
import { UsageMonitor } from "../../src/limits/usage.ts";
import { ClockRecord } from "../../src/store/clock-record.ts";
import { createStateDir, readPolicyFile } from "../../src/store/policy.ts";
import { Log } from "../../src/telemetry/log.ts";
import { inParallel } from "../support/load.ts";
import { agentMessage, asBytes, resultFor, sendMessage } from "../support/messages.ts";
import type { Site } from "../support/site.ts";
import { TEXT } from "./stage.ts";

const IN_ONE_COMMIT = 5000;

async function seed(site: Site, count: number, addOne: (state: AgentState) => Promise<unknown>): Promise<void> {
  createStateDir(site.path("state"));
  const config = readConfig(site.made.config);
  // Seeding sends nothing, and counts against no quota.
  const context = (): never => ({ storage: { charge: () => {} } }) as never;
  const [paths, log] = [statePathsOf(config, Date.now()), new Log("error", systemClock)];
  const state = await openState({ config: () => config, context }, paths, {
    log,
    clock: systemClock,
    clockRecord: new ClockRecord(systemClock),
    memoryState: new MemoryState(systemClock),
    usage: new UsageMonitor(log, systemClock),
    database: undefined,
    disk: new DiskLimit([], systemClock),
  });
  await inParallel(
    IN_ONE_COMMIT,
    (index) => index < count,
    () => addOne(state),
  );
  await state.close();
}

export function seedOutcomes(site: Site, count: number): Promise<void> {
  const body = asBytes({ a2a_response: resultFor({ id: 1 }, { message: agentMessage("Quoted.") }) });
  return seed(site, count, async ({ sending }) => {
    const operation = { key: randomBytes(16), fingerprint: randomBytes(32), timeoutMs: 1000 };
    await (await sending?.idempotency.begin(operation))?.claim?.retain({ status: 200, body });
  });
}

/** Completed tasks of the site's first API key. Gives their ids. */
export async function seedTasks(site: Site, count: number): Promise<string[]> {
  const [key] = readPolicyFile(site.path("state"))?.keys ?? [];
  if (!key) throw new Error("The site needs an API key.");
  const principal = keyPrincipal({ key: key, secretSha256: key.sha256 }, undefined, "");
  const limit = new MemoryLimit(() => 2 ** 20);
  const ids: string[] = [];
  await seed(site, count, async ({ hosted }) => {
    if (!hosted) throw new Error("The site needs the hosted profile.");
    const call = new Call("a2a", systemClock, {});
    const viewer = { call, memory: reserveMemory(limit, call, "seed"), historyLength: () => 0 };
    const incoming = {
      principal,
      message: sendMessage(TEXT).params.message,
      idempotencyKey: randomBytes(32),
      context: {},
    };
    const task = (await hosted.tasks.accept(incoming, viewer)).view.head;
    call.finish(true);
    await hosted.tasks.reply(task.id, { intent: "complete", artifacts: [{ parts: [{ text: "Quoted." }] }] });
    ids.push(task.id);
  });
  return ids;
}
