import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { cleanUp, eventually } from "../../support/binary.ts";
import { agentMessage, eventsOf, type Json, resultFor, rpc, sendMessage } from "../../support/messages.ts";
import { holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import {
  type Caller,
  callerBy,
  EventSource,
  keepsTasks,
  keyPrincipal,
  streaming,
  taskIn,
  updateOf,
} from "../../support/task-agent.ts";

const CAP = 30;
const tasks = new Map<string, Json>();
let shop: Site;
let agent: MockAgent;
const callers = {} as Record<"ada" | "bob" | "lister" | "hoarder" | "workload" | "sibling", Caller>;
/** Ada's open task, and one of Bob's. */
let hers: Json;
let his: Json;

async function start(caller: Caller, state = "INPUT_REQUIRED", message: Json = {}): Promise<Json> {
  return (await caller(sendMessage(state, message))).json.result.task;
}

/** Runs `check` while the agent behaves otherwise. */
async function withAgent(behaviour: MockAgent["behaviour"], check: () => Promise<void>): Promise<void> {
  agent.behaviour = behaviour;
  await check().finally(() => {
    agent.behaviour = keepsTasks(tasks);
  });
}

beforeAll(async () => {
  shop = await Site.init("shop");
  shop.edit((config) => Object.assign(config.a2a, { tasks: { max_per_caller: CAP } }));
  for (const name of ["workload", "sibling"] as const) {
    const site = await Site.init(name, "--tenant-of", shop.folder);
    callers[name] = callerBy((body, init) => shop.a2a(body, site.credentials(shop), init));
  }
  for (const name of ["ada", "bob", "lister", "hoarder"] as const) {
    callers[name] = keyPrincipal(shop, await shop.must("key", "create", name));
  }
  agent = shop.agent(keepsTasks(tasks));
  await shop.start();
  [hers, his] = [await start(callers.ada), await start(callers.bob)];
});
afterAll(cleanUp);

const ABOUT_A_TASK: [string, (id: string) => Json][] = [
  ["GetTask", (id) => rpc("GetTask", { id })],
  ["CancelTask", (id) => rpc("CancelTask", { id })],
  ["SubscribeToTask", (id) => rpc("SubscribeToTask", { id })],
  ["taskId", (taskId) => sendMessage("WORKING", { taskId })],
  ["taskId in a stream", (taskId) => streaming(sendMessage("WORKING", { taskId }))],
  ["task_id", (task_id) => sendMessage("WORKING", { task_id })],
  ["taskId with a context", (taskId) => sendMessage("WORKING", { taskId, contextId: hers.contextId })],
  ["referenceTaskIds", (id) => sendMessage("WORKING", { referenceTaskIds: ["", id] })],
  ["reference_task_ids", (id) => sendMessage("WORKING", { reference_task_ids: [id] })],
];

describe.each(["bob", "workload"] as const)("another's task is to %s as one that never existed", (name) => {
  test.each(ABOUT_A_TASK)("%s", async (_, request) => {
    const reached = agent.calls.length;
    const [foreign, unknown] = [await callers[name](request(hers.id)), await callers[name](request(randomUUID()))];
    expect(foreign.json.error).toEqual({
      code: -32001,
      message: "Task not found",
      data: [
        { "@type": "type.googleapis.com/google.rpc.ErrorInfo", reason: "TASK_NOT_FOUND", domain: "a2a-protocol.org" },
      ],
    });
    expect([foreign.status, foreign.text]).toEqual([unknown.status, unknown.text]);
    expect(agent.calls.length).toBe(reached);
  });
});

const inMessage = (members: string): string =>
  `"method":"SendMessage","params":{"message":{"messageId":"m","role":"ROLE_USER","parts":[{"text":"WORKING"}],${members}}}`;
const inGet = (members: string): string => `"method":"GetTask","params":{${members}}`;

/** HERS and CTX stand for Ada's task and context, and HIS for a task that the sender does own. */
test.each([
  [inMessage('"taskId":"HIS","taskId":"HERS"'), -32600],
  [inMessage('"taskId":"HERS","task\\u0049d":"HIS"'), -32600],
  [inMessage('"task\\u0049d":"HERS"'), -32001],
  [inMessage('"taskId":"HIS","task_id":"HERS"'), -32602],
  [inMessage('"task_id":"HERS","taskId":""'), -32602],
  [inMessage('"taskId":null,"task_id":"HERS"'), -32602],
  [inMessage('"TASKID":"HERS"'), -32602],
  [inMessage('"taskId":"HIS","TaskID":"HERS"'), -32602],
  [inMessage('"taſKId":"HERS"'), -32602],
  [inMessage('"task-id":"HERS"'), -32602],
  [inMessage('"taskId":["HERS"]'), -32602],
  [inMessage('"taskId":{"value":"HERS"}'), -32602],
  [inMessage('"taskId":7'), -32602],
  [inMessage('"taskId":" HERS"'), -32602],
  [inMessage('"taskId":"HERS\\u0000x"'), -32602],
  [inMessage('"taskId":"HIS,HERS"'), -32001],
  [inMessage('"referenceTaskIds":"HERS"'), -32602],
  [inMessage('"referenceTaskIds":[["HERS"]]'), -32602],
  [inMessage('"referenceTaskIds":["HIS","HERS"]'), -32001],
  [inMessage('"referenceTaskIds":["HIS"],"reference_task_ids":["HERS"]'), -32602],
  [inMessage('"taskId":"HIS","referenceTaskIds":["HERS"]'), -32001],

  [inMessage('"contextId":"","context_id":"CTX"'), -32602],
  [inMessage('"ContextId":"CTX"'), -32602],
  [inMessage('"contextId":["CTX"]'), -32602],
  [inMessage('"contextId":"CTX\\n"'), -32602],
  [inMessage('"contextId":"CTX\\ud800"'), -32602],
  [inMessage('"taskId":"HIS","contextId":"CTX"'), -32602],
  [`${inMessage('"taskId":"HIS"').slice(0, -1)},"Message":{"taskId":"HERS"}}`, -32602],
  [`${inMessage('"taskId":"HIS"').slice(0, -1)},"tenant":"ada"}`, -32602],
  [
    `${inMessage('"taskId":"HIS"').slice(0, -1)},"configuration":{"task_push_notification_config":{"taskId":"HERS"}}}`,
    -32003,
  ],
  [inGet('"id":"HIS","id":"HERS"'), -32600],
  [inGet('"id":"HIS","ID":"HERS"'), -32602],
  [inGet('"id":"HIS","_id":"HERS"'), -32602],
  [inGet('"id":["HERS"]'), -32602],
  [inGet('"__proto__":{"id":"HERS"}'), -32602],
  [`${inGet('"id":"HIS"')},"params":{"id":"HERS"}`, -32600],
  [`${inGet('"id":"HIS"')},"Params":{"id":"HERS"}`, -32600],
  [`${inGet('"id":"HIS"')},"METHOD":"ListTasks"`, -32600],
  ['"method":"GetTask","params":["HERS"]', -32602],
  ['"method":"tasks/get","params":{"id":"HERS"}', -32601],
  ['"method":"gettask","params":{"id":"HERS"}', -32601],
  ['"method":"ListTaskPushNotificationConfigs","params":{"taskId":"HERS"}', -32003],
])("%s is refused with %d", async (members, code) => {
  const ids: Record<string, string> = { HERS: hers.id, HIS: his.id, CTX: hers.contextId };
  const reached = agent.calls.length;
  const answer = await callers.bob(
    `{"jsonrpc":"2.0","id":1,${members.replace(/HERS|HIS|CTX/g, (name) => ids[name] ?? "")}}`,
  );
  expect([answer.code, agent.calls.length]).toEqual([code, reached]);
});

describe("a context", () => {
  const seenByAgent = (): string => agent.calls.at(-1)?.json.params.message.contextId;

  test("is out of another caller's reach in every spelling that a database may take for it", async () => {
    const uuid: string = hers.contextId;
    for (const contextId of [uuid, uuid.toUpperCase(), uuid.replaceAll("-", ""), `{${uuid}}`, `urn:uuid:${uuid}`]) {
      expect((await start(callers.bob, "COMPLETED", { contextId })).contextId).toBe(contextId);
      expect(seenByAgent().toLowerCase().replaceAll("-", "")).not.toContain(uuid.replaceAll("-", ""));
    }
  });

  test("that several callers choose at once is a different one for each", async () => {
    const [contextId, reached] = [randomUUID(), agent.calls.length];
    const { ada, bob, workload, sibling } = callers;
    await Promise.all([ada, bob, workload, sibling].map((one) => start(one, "COMPLETED", { contextId })));
    expect(new Set(agent.calls.slice(reached).map(({ json }) => json.params.message.contextId)).size).toBe(4);
  });

  test("that only a plain message named is owned too", async () => {
    const contextId = randomUUID();
    await withAgent(
      ({ json }) => resultFor(json, { message: agentMessage("hi", { contextId }) }),
      async () => expect((await callers.ada(sendMessage())).code).toBeUndefined(),
    );
    await start(callers.bob, "COMPLETED", { contextId });
    expect(seenByAgent()).not.toBe(contextId);
    await start(callers.ada, "COMPLETED", { contextId });
    expect(seenByAgent()).toBe(contextId);
  });
});

test("two workloads of one tenant do not share tasks", async () => {
  const get = rpc("GetTask", { id: (await start(callers.workload)).id });
  expect([(await callers.workload(get)).code, (await callers.sibling(get)).code]).toEqual([undefined, -32001]);
});

test.each<[string, () => Json]>([
  ["task", () => ({ task: { ...hers, contextId: undefined } })],
  ["context", () => ({ task: taskIn("WORKING", { contextId: hers.contextId }) })],
  ["task in a message", () => ({ message: agentMessage("hi", { task_id: hers.id }) })],
  ["task as a reference", () => ({ message: agentMessage("hi", { referenceTaskIds: [hers.id] }) })],
  [
    "context in a history",
    () => ({ task: taskIn("WORKING", { history: [agentMessage("hi", { contextId: hers.contextId })] }) }),
  ],
])("a reply that names another's %s is withheld", (_, result) =>
  withAgent(
    ({ json }) => resultFor(json, result()),
    async () => {
      const [unary, stream] = [await callers.bob(sendMessage()), await callers.bob(streaming(sendMessage()))];
      expect([unary.status, unary.code]).toEqual([200, -32006]);
      expect(stream.text).toContain('"code":-32006');
      for (const id of [hers.id, hers.contextId]) expect(unary.text + stream.text).not.toContain(id);
      expect((await callers.bob(rpc("GetTask", { id: hers.id }))).code).toBe(-32001);
    },
  ),
);

test("a task that the agent has lost is answered in the sidecar's words", async () => {
  const { id } = await start(callers.ada);
  tasks.delete(id);
  expect((await callers.ada(rpc("GetTask", { id }))).text).toBe((await callers.bob(rpc("GetTask", { id }))).text);
});

describe("one message to a task at a time", () => {
  test.each(["new", "continued"])("while the stream of a %s task runs", async (kind) => {
    const task = kind === "new" ? taskIn("WORKING") : await start(callers.ada);
    tasks.set(task.id, task);
    let source!: EventSource;
    agent.behaviour = ({ json }) => {
      source = new EventSource(json).send({ task });
      return source.response;
    };
    const events = eventsOf(
      await callers.ada.open(streaming(sendMessage("", kind === "new" ? {} : { taskId: task.id }))),
    );
    await events.next();
    agent.behaviour = keepsTasks(tasks);

    const again = sendMessage("COMPLETED", { taskId: task.id });
    const reached = agent.calls.length;
    expect([(await callers.ada(again)).code, (await callers.bob(again)).code]).toEqual([-32004, -32001]);
    expect(agent.calls.length).toBe(reached);
    source.send(updateOf(task, "INPUT_REQUIRED"));
    await events.next();
    expect((await callers.ada(again)).code).toBeUndefined();
    source.close();
  });

  test("until the agent answers a blocking one, even if its sender hangs up", async () => {
    const { id: taskId } = await start(callers.ada);
    const [reached, drop, answer] = [agent.calls.length, new AbortController(), holdAnswers(agent)];
    const first = callers.ada.open(sendMessage("INPUT_REQUIRED", { taskId }), { signal: drop.signal }).catch(() => {});
    await eventually(() => agent.calls.length > reached);
    drop.abort();
    await first;
    const next = sendMessage("COMPLETED", { taskId });
    expect((await callers.ada(next)).code).toBe(-32004);
    answer();
    await eventually(async () => (await callers.ada(next)).code === undefined);
  });
});

describe("ListTasks", () => {
  const list = async (params: Json, caller = callers.lister): Promise<Json> =>
    (await caller(rpc("ListTasks", params))).json.result;
  const idsOf = (page: Json): string[] => page.tasks.map((task: Json) => task.id);
  /** Newest first. */
  const made: Json[] = [];

  beforeAll(async () => {
    for (const state of ["COMPLETED", "WORKING", "COMPLETED", "INPUT_REQUIRED", "FAILED"]) {
      made.unshift(await start(callers.lister, state));
      await Bun.sleep(2);
    }
  });

  test("shows what a message has added to a finished task that was listed before", async () => {
    const { id: taskId, contextId } = await start(callers.ada, "COMPLETED");
    await list({ contextId }, callers.ada);
    tasks.get(taskId).metadata = { revised: true };
    await callers.ada(sendMessage("COMPLETED", { taskId }));
    expect((await list({ contextId }, callers.ada)).tasks).toMatchObject([{ metadata: { revised: true } }]);
  });

  test("pages through the caller's own tasks, in an order that reading does not change", async () => {
    for (let round = 0; round < 2; round++) {
      const pages = [await list({ pageSize: 2 })];
      while (pages.at(-1).nextPageToken)
        pages.push(await list({ page_size: "2", page_token: pages.at(-1).nextPageToken }));
      expect(pages.flatMap(idsOf)).toEqual(made.map(({ id }) => id));
      expect(pages.map((page) => page.totalSize)).toEqual([5, 5, 5]);
      await callers.lister(rpc("GetTask", { id: made[4].id }));
    }
    expect(agent.calls.map(({ json }) => json.method)).not.toContain("ListTasks");
  });

  test("filters by what the agent says now, and gives artifacts only when asked", async () => {
    const artifacts = [{ artifactId: "a", parts: [{ text: "done" }] }];
    Object.assign(tasks.get(made[3].id), { status: { state: "TASK_STATE_CANCELED" }, artifacts });
    const [plain, full] = [
      await list({ status: "TASK_STATE_CANCELED" }),
      await list({ status: 5, includeArtifacts: true }),
    ];
    expect([idsOf(plain), plain.tasks[0].artifacts, full.tasks[0].artifacts]).toEqual([
      [made[3].id],
      undefined,
      artifacts,
    ]);
    expect(idsOf(await list({ contextId: made[0].contextId }))).toEqual([made[0].id]);
    expect((await list({ statusTimestampAfter: "2999-01-01T00:00:00Z" })).totalSize).toBe(0);
  });

  test("gives the same empty page for another's context as for an unknown one", async () => {
    const empty = { tasks: [], nextPageToken: "", pageSize: 50, totalSize: 0 };
    for (const contextId of [hers.contextId, randomUUID()]) expect(await list({ contextId })).toEqual(empty);
  });

  test("refuses another's page token", async () => {
    const { nextPageToken } = await list({ pageSize: 1 });
    for (const pageToken of [nextPageToken, "nonsense"]) {
      expect((await callers.bob(rpc("ListTasks", { pageToken }))).code).toBe(-32602);
    }
  });
});

test("a caller past its cap loses its own oldest finished task, and nobody else's", async () => {
  const { hoarder, ada } = callers;
  const [open, finished] = [await start(hoarder), await start(hoarder, "COMPLETED")];
  await Bun.sleep(2);
  for (let count = 0; count < CAP; count++) await start(hoarder, "COMPLETED");
  const codeOf = async (caller: Caller, { id }: Json): Promise<unknown> => (await caller(rpc("GetTask", { id }))).code;
  expect([await codeOf(hoarder, finished), await codeOf(ada, finished)]).toEqual([-32001, -32001]);
  expect([await codeOf(hoarder, open), await codeOf(ada, hers)]).toEqual([undefined, undefined]);
});

test("ownership survives kill -9, and holds in the unary profile", async () => {
  const task = await start(callers.workload, "COMPLETED");
  await shop.stop("SIGKILL");
  await shop.start();
  const get = rpc("GetTask", { id: task.id });
  expect([(await callers.workload(get)).code, (await callers.sibling(get)).code]).toEqual([undefined, -32001]);

  await shop.stop();
  await shop
    .edit((config) =>
      Object.assign(config.a2a, { profile: "unary", max_json_nodes: 10_000, max_request_body_bytes: 65_536 }),
    )
    .start();
  const send = async (caller: Caller, ids: Json): Promise<unknown> =>
    (await caller(sendMessage("COMPLETED", ids))).code;
  expect(await send(callers.sibling, { contextId: task.contextId })).toBe(-32602);
  expect(await send(callers.sibling, { referenceTaskIds: [task.id] })).toBe(-32001);
  expect(await send(callers.workload, { contextId: task.contextId })).toBeUndefined();
});
