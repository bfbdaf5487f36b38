import { afterAll, beforeAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { type Json, rpc, sendMessage } from "../../support/messages.ts";
import { type MockAgent, Site } from "../../support/site.ts";
import { type Caller, callerBy, keepsTasks, keyPrincipal } from "../../support/task-agent.ts";

const tasks = new Map<string, Json>();
let shop: Site;
let agent: MockAgent;
let adasKey: string;
const callers = {} as Record<"bob" | "carol" | "workload", Caller>;

async function start(caller: Caller, state: string): Promise<string> {
  return (await caller(sendMessage(state))).json.result.task.id;
}

/** A page, and the ids of the tasks that the agent was asked for because of it. */
async function list(caller: Caller, params: Json = {}): Promise<{ page: Json[]; asked: string[] }> {
  const before = agent.calls.length;
  const page = (await caller(rpc("ListTasks", params))).json.result.tasks;
  return { page, asked: [...new Set(agent.calls.slice(before).map(({ json }) => json.params.id as string))] };
}

beforeAll(async () => {
  shop = (await Site.init("shop")).edit((config) => Object.assign(config.a2a, { forward_headers: ["x-user"] }));
  const peer = await Site.init("workload", "--tenant-of", shop.folder);
  callers.workload = callerBy((body, init) =>
    shop.a2a(body, peer.credentials(shop, { predicates: { task_ref: "order-7" } }), init),
  );
  for (const name of ["bob", "carol"] as const)
    callers[name] = keyPrincipal(shop, await shop.must("key", "create", name));
  adasKey = await shop.must("key", "create", "ada");
  agent = shop.agent(keepsTasks(tasks));
  await shop.start();
});
afterAll(cleanUp);

test.each(["bob", "workload"] as const)("a second list of %s asks the agent only for open tasks", async (name) => {
  const caller = callers[name];
  const [finished, open] = [await start(caller, "COMPLETED"), await start(caller, "WORKING")];
  const first = await list(caller);
  expect(first.asked.sort()).toEqual([finished, open].sort());
  expect(await list(caller)).toEqual({ page: first.page, asked: [open] });
  tasks.get(open).status = { state: "TASK_STATE_FAILED" };
  expect((await list(caller)).page.find(({ id }) => id === open).status.state).toBe("TASK_STATE_FAILED");
});

test("the agent is asked again when it would be told or asked something else", async () => {
  const adaFor = (user: string): Caller =>
    callerBy((body, init) => shop.a2a(body, { authorization: `Bearer ${adasKey}`, "x-user": user }, init));
  const id = await start(adaFor("ann"), "COMPLETED");
  for (const [user, params] of [
    ["ann", {}],
    ["ben", {}],
    ["ben", { historyLength: 0 }],
    ["ben", { historyLength: 0, includeArtifacts: true }],
  ] as const) {
    expect((await list(adaFor(user), params)).asked).toEqual([id]);
    expect((await list(adaFor(user), params)).asked).toEqual([]);
  }
});

test("a list is never behind what its caller has read of a task", async () => {
  const { carol } = callers;
  const id = await start(carol, "COMPLETED");
  await list(carol);
  tasks.get(id).metadata = { rated: 5 };
  await carol(rpc("GetTask", { id }));
  expect((await list(carol)).page[0].metadata).toEqual({ rated: 5 });
  tasks.delete(id);
  expect((await carol(rpc("GetTask", { id }))).code).toBe(-32001);
  expect((await list(carol)).page).toEqual([]);
});
