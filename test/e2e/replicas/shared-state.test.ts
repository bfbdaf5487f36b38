// Replicas that share a Valkey server act as one sidecar towards their callers.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { copyFileSync, renameSync } from "node:fs";
import { cleanUp, eventually, freePort, onCleanUp } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import {
  type Answered,
  agentMessage,
  answered,
  type Json,
  resultFor,
  rpc,
  sendMessage,
} from "../../support/messages.ts";
import { type Behaviour, type MockAgent, Site } from "../../support/site.ts";
import { startValkey, type ValkeyServer } from "../../support/valkey.ts";
import { Replica, startReplicas } from "../../support/valkey-replica.ts";

const PER_CALLER = 10;

let server: ValkeyServer;
beforeAll(async () => {
  server = await startValkey();
  onCleanUp(server.stop);
});
afterAll(cleanUp);

interface Fleet {
  site: Site;
  one: Replica;
  two: Replica;
  agent: MockAgent;
  /** A request under the API key of that name. */
  ask(at: Replica, key: string, body: unknown): Promise<Answered>;
}

async function startFleet(site: Site, keyNames: string[], behaviour?: Behaviour): Promise<Fleet> {
  const keys = new Map<string, string>();
  for (const name of keyNames) keys.set(name, await site.must("key", "create", name));
  const [one, two] = [Replica.of(site, server), Replica.of(site, server)];
  await startReplicas(one, two);
  const ask: Fleet["ask"] = (at, key, body) => answered(at.a2a(body, { authorization: `Bearer ${keys.get(key)}` }));
  return { site, one, two, agent: site.agent(behaviour), ask };
}

describe("in the full profile", () => {
  const tasks = new Map<string, Json>();
  let held: Promise<void> | undefined;
  let fleet: Fleet;
  let caller: Site;

  /** Every task asks for more, and so stays open until it is canceled. */
  const keepTasks: Behaviour = async ({ json }) => {
    const { method, params } = json;
    if (method === "CancelTask") tasks.get(params.id).status = { state: "TASK_STATE_CANCELED" };
    if (method !== "SendMessage") return resultFor(json, tasks.get(params.id));
    await held;
    const { taskId: id = randomUUID(), contextId = randomUUID() } = params.message;
    if (!tasks.has(id)) tasks.set(id, { id, contextId, status: { state: "TASK_STATE_INPUT_REQUIRED" } });
    return resultFor(json, { task: tasks.get(id) });
  };

  beforeAll(async () => {
    const site = await Site.init("orders", "--profile", "full");
    caller = await Site.init("caller");
    await site.add(caller);
    site.edit((config) => {
      config.access.rate_limits = { per_caller: `${PER_CALLER}/h` };
    });
    fleet = await startFleet(site, ["ann", "bob", "cy", "dee", "eve"], keepTasks);
  });

  test("readiness names the shared profile", async () => {
    expect((await fleet.one.readiness()).json).toEqual(JSON.parse(example("docs/guides/replicas.md", "ready")));
  });

  test("a proof used at one is refused at the other, also after that one is killed and started", async () => {
    const { site, one, two, agent } = fleet;
    const [credentials, before] = [caller.credentials(site), agent.calls.length];
    expect((await answered(one.a2a(sendMessage(), credentials))).json.result).toBeDefined();
    const refused = { status: 403, code: "ERR_DPOP_REPLAY" };
    expect(await answered(two.a2a(sendMessage(), credentials))).toMatchObject(refused);
    await two.stop("SIGKILL");
    await two.start();
    expect((await two.readiness()).status).toBe(200);
    expect(await answered(two.a2a(sendMessage(), credentials))).toMatchObject(refused);
    expect(agent.calls).toHaveLength(before + 1);
  });

  test("of one proof sent to both at once, one call reaches the agent", async () => {
    const { site, one, two, agent } = fleet;
    const [credentials, before] = [caller.credentials(site), agent.calls.length];
    const sends = Array.from({ length: 20 }, (_, n) => answered((n % 2 ? one : two).a2a(sendMessage(), credentials)));
    const codes = (await Promise.all(sends)).map(({ code }) => code ?? "ok");
    expect(codes.sort()).toEqual([...Array(19).fill("ERR_DPOP_REPLAY"), "ok"]);
    expect(agent.calls).toHaveLength(before + 1);
  });

  test("a task and its context belong to the same caller at both", async () => {
    const { one, two, agent, ask } = fleet;
    const { id, contextId } = (await ask(one, "ann", sendMessage())).json.result.task;
    const before = agent.calls.length;
    const requests = [
      rpc("GetTask", { id }),
      sendMessage("more", { taskId: id }),
      sendMessage("more", { referenceTaskIds: [id] }),
      sendMessage("more", { contextId }),
      rpc("CancelTask", { id }),
    ];
    const codes = async (key: string): Promise<unknown[]> => {
      const seen: unknown[] = [];
      for (const request of requests) seen.push((await ask(two, key, request)).code ?? "ok");
      return seen;
    };
    const listed = async (key: string): Promise<string[]> =>
      (await ask(two, key, rpc("ListTasks", {}))).json.result.tasks.map((task: Json) => task.id);
    expect([await codes("bob"), await listed("bob")]).toEqual([[-32001, -32001, -32001, -32602, -32001], []]);
    expect(agent.calls).toHaveLength(before);
    expect([await listed("ann"), await codes("ann")]).toEqual([[id], Array(5).fill("ok")]);
  });

  test("a task takes one message at a time across both", async () => {
    const { one, two, agent, ask } = fleet;
    const { id: taskId } = (await ask(one, "cy", sendMessage())).json.result.task;
    const [gate, before] = [Promise.withResolvers<void>(), agent.calls.length];
    held = gate.promise;
    const first = ask(one, "cy", sendMessage("first", { taskId }));
    await eventually(() => agent.calls.length > before);
    const second = await ask(two, "cy", sendMessage("second", { taskId })).finally(gate.resolve);
    expect([second.code, (await first).code, agent.calls.length]).toEqual([-32004, undefined, before + 1]);
    await eventually(async () => (await ask(two, "cy", sendMessage("third", { taskId }))).json.result);
  });

  test("a rate limit counts the messages to both", async () => {
    const { one, two, agent, ask } = fleet;
    const before = agent.calls.length;
    const sends = Array.from({ length: 2 * PER_CALLER }, (_, n) => ask(n % 2 ? one : two, "dee", sendMessage()));
    const refused = (await Promise.all(sends)).filter(({ status }) => status !== 200);
    expect([refused.length, agent.calls.length]).toEqual([PER_CALLER, before + PER_CALLER]);
    for (const { status, code, headers } of refused) {
      expect([status, code]).toEqual([429, "ERR_RATE_LIMITED"]);
      expect(Number(headers.get("retry-after"))).toBeWithin(1, 3601);
    }
    expect((await ask(two, "bob", sendMessage())).status).toBe(200);
  });

  test("a revocation at one cancels a task begun at the other, and holds there once the policy is copied", async () => {
    const { one, two, ask } = fleet;
    const { id } = (await ask(two, "eve", sendMessage())).json.result.task;
    await one.must("key", "revoke", "eve");
    await eventually(() => tasks.get(id).status.state === "TASK_STATE_CANCELED");
    copyFileSync(one.path("state/policy.json"), two.path("state/policy.new"));
    renameSync(two.path("state/policy.new"), two.path("state/policy.json"));
    await eventually(async () => (await ask(two, "eve", rpc("GetTask", { id }))).status === 401);
  });
});

test("hosted replicas keep their own tasks, but a context has one owner at both", async () => {
  const site = await Site.init("helper", "--profile", "hosted", "--handler", `http://127.0.0.1:${freePort()}/a2a/v1`);
  const { one, two, agent, ask } = await startFleet(site, ["ann", "bob"], ({ json }) =>
    resultFor(json, { message: agentMessage("done") }),
  );
  for (const named of [{}, { contextId: "chosen" }]) {
    const { id, contextId } = (await ask(one, "ann", sendMessage("hello", named))).json.result.task;
    const before = agent.calls.length;
    expect((await ask(two, "bob", sendMessage("mine", { contextId }))).code).toBe(-32602);
    expect(agent.calls).toHaveLength(before);
    expect((await ask(two, "ann", sendMessage("more", { contextId }))).json.result.task.contextId).toBe(contextId);
    expect((await ask(two, "ann", rpc("GetTask", { id }))).code).toBe(-32001);
  }
});
