// Ownership, budgets, duplicates and revocation hold alike in every dialect, for callers and on the mirror.
import { afterAll, beforeEach, describe, expect, test } from "bun:test";
import { PROTOCOLS } from "../../../src/a2a/protocol.ts";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { charging, limitOf, threeCompanies } from "../../support/companies.ts";
import {
  bearer,
  direct,
  inDialect,
  mirrored,
  payloadOf,
  reasonIn,
  reasonOf,
  rest,
  v03,
} from "../../support/dialects.ts";
import { answered, eventsOf, type Json, rpc, sendMessage } from "../../support/messages.ts";
import { EventSource, keepsTasks, onSends, sendsTo, streaming, taskIn } from "../../support/task-agent.ts";

afterAll(cleanUp);
const { buyer, relay, shop } = await threeCompanies(({ shop }) =>
  // With a rate limit, a duplicate is answered without the agent.
  shop.edit(({ access }) => Object.assign(access, { rate_limits: { per_caller: "1000/m" } })),
);
const newKey = async (name: string): Promise<Record<string, string>> => bearer(await shop.must("key", "create", name));
const [alice, bob] = [await newKey("alice"), await newKey("bob")];
const [agent, atRelay] = [shop.agent(), relay.agent()];
const tasks = new Map<string, Json>();
beforeEach(() => {
  agent.behaviour = keepsTasks(tasks);
  agent.calls.length = 0;
});

async function taskOf(credentials: Record<string, string>): Promise<Json> {
  const { json } = await answered(shop.a2a(sendMessage("INPUT_REQUIRED"), credentials));
  agent.calls.length = 0;
  return json.result.task;
}

describe.each([...PROTOCOLS])("in %s", (protocol) => {
  const as = (credentials: Record<string, string>, request: Json): Promise<Response> =>
    direct(shop, inDialect(protocol, request), credentials);

  test("the owner reads, continues and cancels a task that was started in another dialect", async () => {
    const { id } = await taskOf(alice);
    for (const request of [rpc("GetTask", { id }), sendMessage("WORKING", { taskId: id }), rpc("CancelTask", { id })])
      expect(payloadOf((await answered(as(alice, request))).json).id).toBe(id);
    expect(agent.calls.map(({ json }) => json.method)).toEqual(["GetTask", "SendMessage", "CancelTask"]);
    expect(shop.audit().findLast((event) => event.method).protocol_version).toBe(protocol);
  });

  test("no way of naming another caller's task or context reaches the agent", async () => {
    const [hers, his] = [await taskOf(alice), await taskOf(bob)];
    const { id, contextId } = hers;
    const attempts: [string, Json][] = [
      ...["GetTask", "CancelTask", "SubscribeToTask"].map((method): [string, Json] => [
        "TASK_NOT_FOUND",
        rpc(method, { id }),
      ]),
      ["TASK_NOT_FOUND", sendMessage("", { taskId: id })],
      ["TASK_NOT_FOUND", streaming(sendMessage("", { task_id: id }))],
      ["TASK_NOT_FOUND", sendMessage("", { referenceTaskIds: [id] })],
      ["TASK_NOT_FOUND", sendMessage("", { reference_task_ids: [his.id, id] })],

      ["INVALID_PARAMS", sendMessage("", { taskId: his.id, task_id: id })],
      ["INVALID_PARAMS", sendMessage("", { taskId: null, task_id: id })],
      ["INVALID_PARAMS", sendMessage("", { TaskID: id })],
      ["INVALID_PARAMS", sendMessage("", { taskId: [id] })],
      ["INVALID_PARAMS", sendMessage("", { taskId: ` ${id}` })],
    ];
    for (const [expected, request] of attempts)
      expect([await reasonOf(as(bob, request)), request]).toEqual([expected, request]);
    expect(agent.calls).toEqual([]);
    for (const named of [{ contextId }, { context_id: contextId }]) {
      expect((await as(bob, sendMessage("COMPLETED", named))).status).toBe(200);
      expect(agent.calls.pop()?.text).not.toContain(contextId);
    }
  });

  test("one grant of 500 cannot pay 400 twice", async () => {
    const { issuer } = buyer;
    const terms = { audience: buyer.id, predicates: new Map(), validForMs: 600_000 };
    const limits = new Map(Object.entries({ task_ref: "t", amount_max: "500" }));
    const root = issuer.mint(terms, agentAsHuman(buyer.id));
    const grant = issuer.delegate(root, { ...terms, audience: relay.id, predicates: limits }, new Map());
    atRelay.behaviour = (call) => charging(call, Number(limitOf(call)) >= 400 ? "400" : "0");
    for (const wire of [sendMessage(), sendMessage()].map((request) => inDialect(protocol, request)))
      expect((await direct(relay, wire, issuer.present(grant, relay.made.url + wire.path))).status).toBe(200);
    expect(atRelay.calls.slice(-2).map(limitOf)).toEqual(["500", "100"]);
  });

  test("on the mirror, an agent passes on no more than it was given, and must say for whom it sends", async () => {
    agent.behaviour = onSends(charging);
    const reasons: unknown[] = [];
    atRelay.behaviour = async (call) => {
      const onward = (headers: Record<string, string>): Promise<unknown> =>
        reasonOf(mirrored(relay, "shop", inDialect(protocol, sendMessage()), headers));
      const asking = { tracestate: call.headers.get("tracestate") ?? "", "x-aac-predicates": '{"amount_max":"400"}' };
      reasons.push(await onward({}), await onward(asking), await onward(asking));
      return charging(call, "0");
    };
    await buyer.client.send("relay", "Buy", { predicates: { amount_max: 500 } });
    expect(reasons).toEqual(["ERR_AUTHORITY_AMBIGUOUS", undefined, "ERR_BUDGET_EXCEEDED"]);
    expect(sendsTo(agent).map(limitOf)).toEqual(["400"]);
  });

  test.each([
    ["a caller's", (wire: Json) => direct(shop, wire, alice)],
    ["a mirror", (wire: Json) => mirrored(relay, "shop", wire)],
  ])("%s message is delivered once, in whichever dialects it is repeated", async (_, send) => {
    const request = sendMessage("COMPLETED");
    const ids: string[] = [];
    for (const one of [protocol, ...PROTOCOLS])
      ids.push(payloadOf((await answered(send(inDialect(one, request)))).json).id);
    expect([new Set(ids).size, tasks.has(ids[0] ?? ""), sendsTo(agent).length]).toEqual([1, true, 1]);
  });

  test("on the mirror, a failure after which the agent may have acted is repeated without a second delivery", async () => {
    agent.behaviour = onSends(() => new Response(null, { status: 500 }));
    const wire = inDialect(protocol, sendMessage());
    const reasons = [await reasonOf(mirrored(relay, "shop", wire)), await reasonOf(mirrored(relay, "shop", wire))];
    expect([reasons, sendsTo(agent).length]).toEqual([["INVALID_AGENT_RESPONSE", "INVALID_AGENT_RESPONSE"], 1]);
  });

  test("revoking a key ends its stream, cancels its task and refuses its next call", async () => {
    const name = `brief-${PROTOCOLS.indexOf(protocol)}`;
    const [key, task] = [await newKey(name), taskIn("WORKING")];
    tasks.set(task.id, task);
    agent.behaviour = onSends(({ json }) => new EventSource(json).send({ task }).response, tasks);
    const events = eventsOf(await as(key, streaming(sendMessage())));
    expect(payloadOf((await events.next()).value).id).toBe(task.id);
    await shop.must("key", "revoke", name);
    expect((await Array.fromAsync(events)).map(reasonIn)).toEqual(["ERR_API_KEY_INVALID"]);
    await eventually(() => task.status.state === "TASK_STATE_CANCELED");
    const refused = await answered(as(key, sendMessage()));
    expect([refused.status, reasonIn(refused.json), sendsTo(agent).length]).toEqual([401, "ERR_API_KEY_INVALID", 1]);
    expect(refused.headers.get("www-authenticate")).toContain("Bearer");
  });

  test("the mirror needs the local token", async () => {
    const refused = mirrored(relay, "shop", inDialect(protocol, sendMessage()), bearer("wrong"));
    expect([await reasonOf(refused), sendsTo(agent)]).toEqual(["ERR_PAIRING_AUTH_FAILED", []]);
  });
});

test("ids in an HTTP+JSON path, query and body are all checked", async () => {
  const [hers, his] = [await taskOf(alice), await taskOf(bob)];
  const escaped = [...hers.id].map((char) => `%${char.charCodeAt(0).toString(16)}`).join("");
  const attempts = [
    ["TASK_NOT_FOUND", rest("GET", `/tasks/${escaped}`)],
    ["TASK_NOT_FOUND", rest("GET", `/tasks/${hers.id}:subscribe`)],
    ["TASK_NOT_FOUND", rest("GET", `/tasks/${his.id}%2F..%2F${hers.id}`)],
    ["INVALID_PARAMS", rest("GET", `/tasks/${his.id}?id=${hers.id}`)],
    ["INVALID_PARAMS", rest("GET", `/tasks/${his.id}?ID=${hers.id}`)],
    ["INVALID_PARAMS", rest("GET", `/tasks/${his.id}?tenant=other`)],
    ["INVALID_PARAMS", rest("GET", `/tasks/${his.id}%00`)],
    ["INVALID_PARAMS", rest("GET", "/tasks/%ff")],
    ["INVALID_PARAMS", rest("POST", `/tasks/${his.id}:cancel`, { id: hers.id })],
    ["INVALID_PARAMS", rest("GET", `/tasks?contextId=${his.contextId}&contextId=${hers.contextId}`)],
    ["METHOD_NOT_FOUND", rest("GET", `/other/tasks/${hers.id}`)],
    ["METHOD_NOT_FOUND", rest("DELETE", `/tasks/${his.id}`)],
    ["VERSION_NOT_SUPPORTED", { ...rest("GET", `/tasks/${his.id}`), headers: {} }],
  ] as const;
  for (const [expected, wire] of attempts)
    expect([await reasonOf(direct(shop, wire, bob)), wire]).toEqual([expected, wire]);
  expect(agent.calls).toEqual([]);

  const list = async (query: string): Promise<string[]> =>
    (await answered(direct(shop, rest("GET", `/tasks?${query}`), bob))).json.tasks.map(({ id }: Json) => id);
  expect(await list(`context_id=${hers.contextId}`)).toEqual([]);
  expect(await list(`contextId=${his.contextId}&includeArtifacts=true&pageSize=5&status=6&pageToken=`)).toEqual([
    his.id,
  ]);
});

test("a member that A2A does not define never reaches the agent through a translation", async () => {
  const [hers, his] = [await taskOf(alice), await taskOf(bob)];
  const { message } = inDialect("0.3", sendMessage("COMPLETED")).body.params;
  for (const wire of [
    v03("message/send", { id: hers.id, sessionId: hers.contextId, message: { ...message, sessionId: hers.contextId } }),
    v03("tasks/get", { id: his.id, taskId: hers.id, name: `tasks/${hers.id}` }),
    rest("GET", `/tasks/${his.id}?name=${hers.id}`),
    rest("POST", `/tasks/${his.id}:cancel?id=${hers.id}`, { taskId: hers.id }),
  ])
    expect(await reasonOf(direct(shop, wire, bob))).toBeUndefined();
  expect(agent.calls).toHaveLength(4);
  for (const id of [hers.id, hers.contextId]) expect(agent.calls.map(({ text }) => text).join()).not.toContain(id);
});

test("a proof for a POST does not serve for a GET", async () => {
  const wire = rest("GET", "/tasks");
  expect(await reasonOf(direct(shop, wire, relay.credentials(shop, { path: wire.path })))).toBe("ERR_DPOP_HTM");
});
