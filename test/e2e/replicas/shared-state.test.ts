// Replicas that share a PostgreSQL database act as one sidecar towards their callers.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import {
  type Answered,
  answered,
  continuing,
  envelope,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { Replica, startReplicas } from "../../support/replica.ts";
import { type AgentCall, type Behaviour, connect, type MockAgent, Site } from "../../support/site.ts";

const PER_CALLER = 10;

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
  const [one, two] = [Replica.of(site), Replica.of(site)];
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
    await site.usePostgres();
    await connect(site, caller);
    site.edit((config) => {
      config.access.rate_limits = { per_caller: `${PER_CALLER}/h` };
    });
    fleet = await startFleet(site, ["ann", "bob", "cy", "dee"], keepTasks);
  });

  test("readiness names the database", async () => {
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
      rpc("CancelTask", { id }),
    ];
    const codes = async (key: string): Promise<unknown[]> => {
      const seen: unknown[] = [];
      for (const request of requests) seen.push((await ask(two, key, request)).code ?? "ok");
      return seen;
    };
    const listed = async (key: string): Promise<string[]> =>
      (await ask(two, key, rpc("ListTasks", {}))).json.result.tasks.map((task: Json) => task.id);
    expect([await codes("bob"), await listed("bob")]).toEqual([Array(4).fill(-32001), []]);
    expect(agent.calls).toHaveLength(before);
    expect([await listed("ann"), await codes("ann")]).toEqual([[id], Array(4).fill("ok")]);
    const seenByAgent = async (key: string): Promise<unknown> => {
      await ask(two, key, sendMessage("more", { contextId }));
      return agent.calls.at(-1)?.json.params.message.contextId;
    };
    expect([await seenByAgent("ann"), (await seenByAgent("bob")) === contextId]).toEqual([contextId, false]);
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

  test("a key works at both as soon as it is made, and at neither once it is revoked", async () => {
    const { one, two, agent } = fleet;
    const key = { authorization: `Bearer ${await one.must("key", "create", "new")}` };
    const { id } = (await answered(two.a2a(sendMessage(), key))).json.result.task;
    await one.must("key", "revoke", "new");
    for (const replica of [two, one])
      expect(verdict(await answered(replica.a2a(sendMessage(), key)))).toBe("401 ERR_API_KEY_INVALID");
    await eventually(() => tasks.get(id).status.state === "TASK_STATE_CANCELED");
    expect(agent.calls.filter(({ json }) => json.method === "CancelTask" && json.params.id === id)).toHaveLength(1);
  });

  test("an invitation that one replica answers connects both", async () => {
    const { site, one, two } = fleet;
    const guest = await Site.init("guest");
    await site.start();
    await guest.must("invite", "accept", await one.must("invite", "create"));
    await site.stop();
    expect(verdict(await answered(two.a2a(sendMessage(), guest.credentials(site))))).toBe("200");
  });

  describe("the agent's sends", () => {
    let peerAgent: MockAgent;
    beforeAll(async () => {
      peerAgent = caller.agent();
      await caller.start();
    });

    test("a dispatch id that is given to both is sent once, and has one outcome", async () => {
      const { one, two } = fleet;
      const [sent, before] = [envelope("caller"), peerAgent.calls.length];
      const first = await Promise.all([one, two, one, two].map((replica) => replica.dispatch(sent)));
      const outcome = first.find(({ status }) => status === 200)?.text ?? "";
      expect([(await one.dispatch(sent)).text, (await two.dispatch(sent)).text]).toEqual([outcome, outcome]);
      expect(peerAgent.calls).toHaveLength(before + 1);
    });

    test("a mirrored message that is given to both is sent once, and both answer", async () => {
      const [message, before] = [sendMessage(), peerAgent.calls.length];
      const answers = await Promise.all([fleet.one, fleet.two].map((at) => answered(at.mirror("caller", message))));
      expect([answers.map(verdict), peerAgent.calls.length]).toEqual([["200", "200"], before + 1]);
    });

    /** The call as the agent got it from replica one. */
    async function received(predicates = {}): Promise<AgentCall> {
      const { site, one, agent } = fleet;
      const message = sendMessage();
      await one.a2a(message, caller.credentials(site, { predicates }));
      return agent.calls.find(
        ({ json }) => json.params.message?.messageId === message.params.message.messageId,
      ) as AgentCall;
    }

    test("a chain that came to one is continued through the other, by its id or by its handle", async () => {
      const call = await received();
      await fleet.one.stop("SIGKILL");
      expect(verdict(await fleet.two.dispatch(continuing(call, "caller")))).toBe("200");
      await fleet.two.mirror("caller", sendMessage(), { tracestate: call.headers.get("tracestate") ?? "" });
      const roots = [call, ...peerAgent.calls.slice(-2)].map(({ context }) => context.chain?.rootTokenId);
      expect(roots).toEqual(Array(3).fill(expect.stringContaining(roots[0] ?? "none")));
      await startReplicas(fleet.one);
    });

    test("both take from one budget, and neither starts a chain that could escape it", async () => {
      const { one, two } = fleet;
      const call = await received({ amount_max: "100" });
      const pay = () => continuing(call, "caller", { additional_predicates: { amount_max: "40" } });
      const answers = await Promise.all([one, two, one, two].map((replica) => replica.dispatch(pay())));
      expect(answers.map(verdict).sort()).toEqual(["200", "200", ...Array(2).fill("409 ERR_BUDGET_EXCEEDED")]);
      expect(verdict(await answered(two.mirror("caller", sendMessage())))).toBe("409 ERR_AUTHORITY_AMBIGUOUS");
    });
  });
});
