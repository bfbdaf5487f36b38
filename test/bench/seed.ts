// Fills a stopped site's state through the sidecar's own modules, which is quicker than calling it a million times.
import { randomBytes } from "node:crypto";
import { Resources } from "../../src/agent/state.ts";
import { keyPrincipal } from "../../src/authz/principal.ts";
import { readConfig } from "../../src/config/load.ts";
import { statePathsOf } from "../../src/config/state-paths.ts";
import { systemClock } from "../../src/lib/clock.ts";
import { createStateDir, readPolicy } from "../../src/store/policy.ts";
import { Log } from "../../src/telemetry/log.ts";
import { inParallel } from "../support/load.ts";
import { agentMessage, asBytes, resultFor, sendMessage } from "../support/messages.ts";
import type { Site } from "../support/site.ts";
import { TEXT } from "./stage.ts";

const IN_ONE_COMMIT = 5000;

async function seed(site: Site, count: number, addOne: (resources: Resources) => Promise<unknown>): Promise<void> {
  createStateDir(site.path("state"));
  const config = readConfig(site.made.config);
  const reach = (): never => {
    throw new Error("Seeding sends nothing.");
  };
  const [paths, log] = [statePathsOf(config, Date.now()), new Log("error", systemClock)];
  const resources = new Resources({ config: () => config, reach }, paths, log, systemClock);
  await inParallel(
    IN_ONE_COMMIT,
    (index) => index < count,
    () => addOne(resources),
  );
  await resources.close();
}

export function seedOutcomes(site: Site, count: number): Promise<void> {
  const body = asBytes({ a2a_response: resultFor({ id: 1 }, { message: agentMessage("Quoted.") }) });
  return seed(site, count, async ({ sending }) => {
    const operation = { key: randomBytes(16), fingerprint: randomBytes(32), timeoutMs: 1000, permit: () => {} };
    await (await sending?.outcomes.begin(operation))?.claim?.retain({ status: 200, body });
  });
}

/** Completed tasks of the site's first API key. Gives their ids. */
export async function seedTasks(site: Site, count: number): Promise<string[]> {
  const [key] = readPolicy(site.path("state"))?.keys ?? [];
  if (!key) throw new Error("The site needs an API key.");
  const { owner } = keyPrincipal(key, undefined, "");
  const ids: string[] = [];
  await seed(site, count, async ({ hosted }) =>
    hosted?.tasks.change(() => {
      const { message } = sendMessage(TEXT).params;
      const arrival = { owner, message, idempotencyKey: randomBytes(32), context: {}, mayApprove: false };
      const { id } = hosted.tasks.acceptNow(arrival, true).task;
      hosted.tasks.replyNow(id, { intent: "complete", artifacts: [{ parts: [{ text: "Quoted." }] }] });
      ids.push(id);
    }),
  );
  return ids;
}
