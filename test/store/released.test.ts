// Each folder of released/ is the state that one released format left behind, with what its sidecar had answered.
import { Database } from "bun:sqlite";
import { afterAll, expect, test } from "bun:test";
import { chmodSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp } from "../support/binary.ts";
import { answered, rpc, sendMessage } from "../support/messages.ts";
import { Site } from "../support/site.ts";

const RELEASED = join(import.meta.dir, "released");

afterAll(cleanUp);

test.each(readdirSync(RELEASED))("state in format %s opens whole", async (version) => {
  const stored = (name: string): string => readFileSync(join(RELEASED, version, name), "utf8");
  const site = (await Site.init("site", "--profile", "hosted")).edit(({ a2a }) => {
    a2a.tasks = { retention: "36500d" };
  });
  mkdirSync(site.path("state"), { recursive: true, mode: 0o700 });
  writeFileSync(site.path("state/policy.json"), stored("policy.json"), { mode: 0o600 });
  for (const name of ["working", "outcomes"]) {
    using database = new Database(site.path(`state/${name}.sqlite`));
    database.run(stored(`${name}.sql`));
    chmodSync(database.filename, 0o600);
  }
  site.agent();
  await site.start();

  const { key, task, sent, outcome } = JSON.parse(stored("seen.json"));
  const call = (request: unknown) => answered(site.a2a(request, { authorization: `Bearer ${key}` }));
  expect((await call(rpc("GetTask", { id: task.id }))).json.result).toEqual(task);
  expect((await site.dispatch(sent)).text).toBe(outcome);
  expect(await site.must("peer", "list")).toMatch(/\/agents\/peer[\s\S]*blocked\.example/);
  const next = await call(sendMessage("And back", { contextId: task.contextId }));
  expect(next.json.result.task.status.state).toBe("TASK_STATE_COMPLETED");
  // The stored event is about a finished task, so reading passes over it, and its id is still a cursor.
  const { events, cursor } = (await site.paired("/v1/agent/events", {})).json;
  expect([events, cursor]).toEqual([[], expect.stringMatching(/^\w{12}-1$/)]);
  expect((await site.paired("/v1/agent/events", { after: cursor })).status).toBe(200);
});
