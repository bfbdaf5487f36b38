// `state import` moves sites that release 0.1.0 ran into PostgreSQL, and nothing that they held is lost.
import { afterAll, describe, expect, test } from "bun:test";
import { agentAsHuman } from "../../src/authority/human.ts";
import { BINARY, cleanUp, onCleanUp } from "../support/binary.ts";
import { AT_ONCE, eventsAt, Requester, reply } from "../support/hosted.ts";
import { answered, envelope, rpc, sendMessage, verdict } from "../support/messages.ts";
import { sharedPostgres } from "../support/postgres.ts";
import { releasedBinary } from "../support/released.ts";
import { Replica, startReplicas } from "../support/replica.ts";
import { connect, post, Site } from "../support/site.ts";
import { keepsTasks, keyPrincipal } from "../support/task-agent.ts";
import { startValkey } from "../support/valkey.ts";
import { valkeyReplica } from "../support/valkey-replica.ts";

const RELEASED = { binary: releasedBinary("0.1.0") };
const WORKER = ["--profile", "hosted", "--handler", "none"];

afterAll(cleanUp);

async function nameDatabase(...sites: Site[]): Promise<void> {
  const url = await (await sharedPostgres()).createDatabase();
  for (const site of sites) {
    site.binary = BINARY;
    site.edit(({ sidecar }) => Object.assign(sidecar, { database_url: url }));
  }
}

test("a hosted site keeps its policy, tasks, events, outcomes and used proofs", async () => {
  const [site, peer] = await Promise.all([Site.initWith(RELEASED, "desk", ...WORKER), Site.initWith(RELEASED, "peer")]);
  await connect(site, peer);
  const boss = await Requester.withKey(site, "boss", "--scope", "send,read,approve");
  const [peerAgent, sent] = [peer.agent(), envelope("peer")];
  await Promise.all([site.start(), peer.start()]);
  const { id } = await boss.open("Refund order 4182");
  await reply(site, id, "ask_caller", "Refund 900 EUR?", { approval: true });
  const proof = peer.credentials(site);
  const proved = () => answered(site.a2a(rpc("ListTasks", {}), proof));
  expect(verdict(await proved())).toBe("200");
  const before = [await boss.task(id), await eventsAt(site), (await site.dispatch(sent)).text];
  const { cursor } = (await site.paired("/v1/agent/events", {})).json;

  await nameDatabase(site);
  expect((await site.cli("state", "import")).stderr).toContain("Another process owns");
  await site.stop("SIGKILL");
  await expect(site.start()).rejects.toThrow("aac-sidecar state import");
  expect((await site.cli("key", "revoke", "boss")).stderr).toContain("aac-sidecar state import");
  expect(await site.must("state", "import")).toMatch(/Policy: copied[\s\S]*hosted_tasks +1 +0/);
  expect(await site.must("state", "import")).toBe("Policy: already imported.\nNo new rows.");

  await site.start();
  expect([await boss.task(id), await eventsAt(site), (await site.dispatch(sent)).text]).toEqual(before);
  expect([verdict(await proved()), peerAgent.calls.length]).toEqual(["403 ERR_DPOP_REPLAY", 1]);
  await boss.answer(id, { data: { approve: true } });
  const later = (await site.paired("/v1/agent/events", { after: cursor })).json.events;
  expect(later).toMatchObject([{ type: "a2a.task.message", payload: { settled: { approve: true } } }]);

  await site.must("key", "revoke", "boss");
  await site.must("state", "import");
  expect((await boss.call(rpc("GetTask", { id }))).status).toBe(401);
  await site.stop();
  site.edit(({ sidecar }) => delete sidecar.database_url);
  await expect(site.start()).rejects.toThrow("keeps its state in PostgreSQL");
});

test("an added agent keeps its own tasks, and what a chain has spent there stays spent", async () => {
  const site = await Site.init("desk", ...WORKER);
  await site.must("agent", "add", "shop", "--profile", "hosted", "--handler", "none");
  const key = { authorization: `Bearer ${await site.must("key", "create", "ann", "--for", "all")}` };
  const at = (path: string, body: unknown) =>
    answered(site.fetch(`${path}/a2a/v1`, post(body, { "a2a-version": "1.0", ...key })));
  const terms = { audience: site.id, predicates: new Map([["amount_max", "100"]]), validForMs: 600_000 };
  const root = site.issuer.mint(terms, agentAsHuman(site.id));
  const grant = site.issuer.delegate(root, { ...terms, predicates: new Map([["task_ref", "order"]]) }, new Map());
  const order = async (): Promise<string> => {
    await site.a2a(sendMessage("buy", {}, AT_ONCE), site.issuer.present(grant, `${site.made.url}/a2a/v1`));
    return JSON.stringify((await eventsAt(site)).at(-1).payload.context);
  };
  await site.start();
  const { id } = (await at("/agents/shop", sendMessage("hello", {}, AT_ONCE))).json.result.task;
  expect(await order()).toContain('"amount_max":"100"');
  await site.stop();

  await nameDatabase(site);
  expect(await site.must("state", "import")).toMatch(/desk +ledger_accounts[\s\S]*shop +hosted_tasks +1/);
  await site.start();
  const read = rpc("GetTask", { id });
  expect([(await at("/agents/shop", read)).json.result.id, (await at("", read)).code]).toEqual([id, -32001]);
  expect(await order()).toContain('"amount_max":"0"');
});

describe("two replicas", () => {
  test("bring all their tasks together, once their policies agree", async () => {
    const site = await Site.initWith(RELEASED, "desk", ...WORKER);
    const key = await site.must("key", "create", "ann");
    await site.must("key", "create", "eve");
    const replicas = [Replica.of(site), Replica.of(site)] as const;
    const [one, two] = replicas;
    await two.must("key", "revoke", "eve");
    await startReplicas(...replicas);
    // The same message ran at both, as 0.1.0 allowed.
    const message = { messageId: "twice" };
    const tasks = await Promise.all(replicas.map((at) => new Requester(keyPrincipal(at, key)).open("hello", message)));
    await Promise.all(replicas.map((replica) => replica.stop()));

    await nameDatabase(...replicas);
    await one.must("state", "import");
    expect(await two.cli("state", "import")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("key:eve: key.revoked"),
    });
    await one.must("key", "revoke", "eve");
    expect(await two.must("state", "import", "--keep-database-policy")).toContain("Policy: left out");

    await startReplicas(two);
    const ann = new Requester(keyPrincipal(two, key));
    for (const { id } of tasks) expect((await ann.task(id)).history).toMatchObject([message]);
    expect((await ann.call(rpc("ListTasks", {}))).json.result.totalSize).toBe(2);
    expect((await eventsAt(two)).map(({ payload }) => payload.taskId)).toEqual(tasks.map(({ id }) => id));

    // The import migrated a copy, so the earlier release can still open the files.
    one.edit(({ sidecar }) => delete sidecar.database_url).binary = RELEASED.binary;
    await startReplicas(one);
    expect((await new Requester(keyPrincipal(one, key)).task(tasks[0].id)).history).toMatchObject([message]);
  });

  test("on Valkey keep the owners of their tasks and contexts", async () => {
    const [site, valkey] = await Promise.all([Site.initWith(RELEASED, "orders"), startValkey()]);
    onCleanUp(valkey.stop);
    const keys = [await site.must("key", "create", "ann"), await site.must("key", "create", "bob")];
    const replica = valkeyReplica(site, valkey);
    const [ann, bob] = keys.map((key) => new Requester(keyPrincipal(replica, key))) as [Requester, Requester];
    const agent = site.agent(keepsTasks());
    await startReplicas(replica);
    const task = await ann.send("INPUT_REQUIRED");
    await replica.stop();

    replica.binary = BINARY;
    await expect(replica.start()).rejects.toThrow(/sidecar.database_url.*aac-sidecar state import/);
    await nameDatabase(replica);
    await valkey.admin("ACL", "SETUSER", "sidecar", "-scan");
    expect((await replica.cli("state", "import")).stderr).toContain("+scan");
    await valkey.admin("ACL", "SETUSER", "sidecar", "+scan");
    expect(await replica.must("state", "import")).toMatch(/contexts +1 +0\n.*tasks +1 +0/);
    expect(await replica.must("state", "import")).toContain("No new rows.");

    await valkey.flush();
    await startReplicas(replica);
    expect((await ann.call(rpc("ListTasks", { contextId: task.contextId }))).json.result.tasks).toMatchObject([task]);
    expect((await bob.call(rpc("GetTask", { id: task.id }))).code).toBe(-32001);
    // Another caller who names the context gets a private one, while its owner keeps it.
    for (const caller of [bob, ann]) await caller.call(sendMessage("WORKING", { contextId: task.contextId }));
    const [forBob, forAnn] = agent.calls.slice(-2).map(({ json }) => json.params.message.contextId);
    expect([forBob, forAnn]).toEqual([expect.not.stringContaining(task.contextId), task.contextId]);
  });
});
