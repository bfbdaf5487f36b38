import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import {
  agentMessage,
  answered,
  eventsOf,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { type AgentCall, answerOk, connect, holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import {
  type Caller,
  callerBy,
  EventSource,
  keepsTasks,
  onSends,
  sendsTo,
  streaming,
  taskIn,
  updateOf,
} from "../../support/task-agent.ts";

let buyer: Site;
let shop: Site;
let agent: MockAgent;
let buyersAgent: MockAgent;
let mirror: Caller;

beforeAll(async () => {
  [buyer, shop] = [await Site.init("buyer"), await Site.init("shop")];
  await connect(buyer, shop);
  [agent, buyersAgent] = [shop.agent(), buyer.agent()];
  mirror = callerBy((body, init) => buyer.mirror("shop", body, {}, init));
  await Promise.all([buyer.start(), shop.start()]);
});
beforeEach(() => Object.assign(agent, { calls: [], behaviour: onSends(answerOk) }));
afterAll(cleanUp);

test("the directory and the mirror's card point a client at the loopback listener", async () => {
  const base = `${buyer.made.loopback_url}/peers/shop/`;
  expect((await buyer.paired("/v1/agent/peers", {})).json.peers).toMatchObject([
    { name: "shop", kind: "aac", spiffe_id: shop.id, mirror_url: base },
  ]);
  const { json } = await answered(fetch(`${base}.well-known/agent-card.json`, { headers: { host: "localhost:1" } }));
  expect(json).toMatchObject({
    name: "shop",
    supportedInterfaces: ["v1", "rest", "v1"].map((path) => ({ url: `${base}a2a/${path}` })),
    capabilities: { streaming: true },
  });
});

test("a message arrives as the same bytes, under the sender's authority, with its traceparent", async () => {
  const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  const text = JSON.stringify(sendMessage(), null, 2);
  expect(verdict(await answered(buyer.mirror("shop", text, { traceparent, "x-aac-caller": "key:forged" })))).toBe(
    "200",
  );
  const [call] = sendsTo(agent) as [AgentCall];
  expect([call.text, call.context.caller, call.headers.get("traceparent")]).toEqual([text, buyer.id, traceparent]);
  expect(JSON.stringify([...call.headers])).not.toContain(buyer.localToken);
});

const STALE = { "x-aac-presenter-token-id": "0".repeat(64), "x-aac-task-ref": "task-1" };

test.each<[string, string, Record<string, string>, string]>([
  ["no token", "shop", { authorization: "" }, "401 ERR_PAIRING_AUTH_FAILED"],
  [
    "a wrong token, whatever the destination",
    "nobody",
    { authorization: "Bearer wrong" },
    "401 ERR_PAIRING_AUTH_FAILED",
  ],
  ["an unknown destination", "nobody", {}, "404 ERR_DESTINATION_NOT_FOUND"],
  ["half a person", "shop", { "x-aac-human-sub": "ada" }, "400 ERR_INVALID_REQUEST"],
  ["half a chain", "shop", { "x-aac-task-ref": "task-1" }, "409 ERR_CONTINUATION_AUTHORITY_UNAVAILABLE"],
  ["a stale chain", "shop", STALE, "409 ERR_CONTINUATION_AUTHORITY_UNAVAILABLE"],
  ["a 1.0 method under version 0.3", "shop", { "a2a-version": "0.3" }, "200 -32009"],
])("%s sends nothing", async (_, peer, headers, expected) => {
  expect([verdict(await answered(buyer.mirror(peer, sendMessage(), headers))), sendsTo(agent)]).toEqual([expected, []]);
});

describe("a repeated send", () => {
  test("is delivered once, at the same time or after a crash, and answered under its own id", async () => {
    const [request, release] = [sendMessage(), holdAnswers(agent)];
    const pending = [1, "two", 3].map((id) => mirror({ ...request, id }));
    await eventually(() => sendsTo(agent).length > 0);
    release();
    const answers = await Promise.all(pending);
    await buyer.stop("SIGKILL");
    await buyer.start();
    answers.push(await mirror({ ...request, id: 4 }));
    expect(answers.map(({ json }) => json)).toEqual([1, "two", 3, 4].map((id) => ({ ...answers[0]?.json, id })));
    expect([answers[0]?.code, sendsTo(agent).length]).toEqual([undefined, 1]);
  });

  test("gets the answer to a first attempt whose client had left", async () => {
    const [request, release, drop] = [sendMessage(), holdAnswers(agent), new AbortController()];
    const first = mirror.open(request, { signal: drop.signal }).catch(() => {});
    await eventually(() => sendsTo(agent).length > 0);
    drop.abort();
    await first;
    release();
    expect([verdict(await mirror(request)), sendsTo(agent).length]).toEqual(["200", 1]);
  });

  test("is a new message with other content, or for another person", async () => {
    const request = sendMessage("one", { messageId: "reused" });
    await mirror(request);
    await mirror(sendMessage("two", { messageId: "reused" }));
    await buyer.mirror("shop", request, { "x-aac-human-iss": "https://login.example", "x-aac-human-sub": "ada" });
    expect(sendsTo(agent)).toHaveLength(3);
  });

  test("resubscribes to a stream, and later gets the finished task", async () => {
    const [task, request, drop] = [taskIn("WORKING"), streaming(sendMessage()), new AbortController()];
    let source!: EventSource;
    agent.behaviour = (call) => {
      if (call.json.method === "GetTask") return keepsTasks(new Map([[task.id, task]]))(call);
      source = new EventSource(call.json).send({ task });
      return source.response;
    };
    await eventsOf(await mirror.open(request, { signal: drop.signal })).next();
    drop.abort();
    const events = eventsOf(await mirror.open({ ...request, id: 2 }));
    expect((await events.next()).value).toEqual(resultFor({ id: 2 }, { task }));
    source.send(updateOf(task, "INPUT_REQUIRED"));
    expect((await Array.fromAsync(events)).map(({ result }) => result)).toEqual([updateOf(task, "INPUT_REQUIRED")]);

    task.status.state = "TASK_STATE_COMPLETED";
    expect(await Array.fromAsync(eventsOf(await mirror.open(request)))).toEqual([resultFor(request, { task })]);
    expect((await mirror({ ...request, method: "SendMessage" })).json.result).toEqual({ task });
    expect(sendsTo(agent)).toHaveLength(1);
  });

  test("is not delivered again if the agent may have acted", async () => {
    agent.behaviour = onSends(() => new Response(null, { status: 500 }));
    const request = sendMessage();
    const [first, second] = [await mirror(request), await mirror(request)];
    expect([verdict(first), verdict(second), sendsTo(agent).length]).toEqual(["200 -32006", verdict(first), 1]);
  });

  test("is delivered if the first found the peer's agent busy", async () => {
    const request = sendMessage();
    agent.behaviour = () => new Response(null, { status: 429, headers: { "retry-after": "3600" } });
    const first = await mirror(request);
    agent.behaviour = onSends(answerOk);
    expect([verdict(first), verdict(await mirror(request))]).toEqual(["429 ERR_A2A_REMOTE_REJECTED", "200"]);
  });

  test("is delivered if the first found the task busy", async () => {
    agent.behaviour = keepsTasks();
    const taskId = (await mirror(sendMessage("INPUT_REQUIRED"))).json.result.task.id;
    const release = holdAnswers(agent);
    const [earlier, request] = [
      mirror(sendMessage("INPUT_REQUIRED", { taskId })),
      sendMessage("COMPLETED", { taskId }),
    ];
    await eventually(() => sendsTo(agent).length === 2);
    expect((await mirror(request)).code).toBe(-32004);
    release();
    await earlier;
    expect((await mirror(request)).json.result.task.status.state).toBe("TASK_STATE_COMPLETED");
  });
});

describe("a chain that is given back", () => {
  const chainOf = ({ context: { chain } }: AgentCall): Record<string, string> => ({
    "x-aac-presenter-token-id": chain?.presenterTokenId ?? "",
    "x-aac-task-ref": chain?.taskRef ?? "",
  });

  test("is continued, until it repeats a step", async () => {
    const bounce = (from: Site, to: string) =>
      onSends(async (call) => {
        const { json } = await answered(from.mirror(to, sendMessage(), chainOf(call)));
        return resultFor(
          call.json,
          json.result ?? { message: agentMessage(`${json.error.code} ${json.error.message}`) },
        );
      });
    [agent.behaviour, buyersAgent.behaviour] = [bounce(shop, "buyer"), bounce(buyer, "shop")];
    expect((await mirror(sendMessage())).json.result.message.parts[0].text).toMatch(/^-32004 .*delegation loop/);
    const [first, second] = [...sendsTo(agent), ...sendsTo(buyersAgent)].map(({ context }) => context.chain as Json);
    expect([sendsTo(agent).length, second.rootTokenId, second.provenance]).toEqual([1, first.rootTokenId, "sealed"]);
  });

  test("owns its tasks apart from those that the same agent started for itself", async () => {
    await mirror(sendMessage());
    const chain = chainOf(sendsTo(agent)[0] as AgentCall);
    buyersAgent.behaviour = keepsTasks();
    const { id } = (await answered(shop.mirror("buyer", sendMessage("COMPLETED"), chain))).json.result.task;
    const codes = [chain, {}].map(
      async (headers) => (await answered(shop.mirror("buyer", rpc("GetTask", { id }), headers))).code,
    );
    expect(await Promise.all(codes)).toEqual([undefined, -32001]);
  });

  test("is refused past max_delegation_depth", async () => {
    await buyer.stop();
    await buyer.edit((config) => Object.assign(config.a2a, { max_delegation_depth: 1 })).start();
    buyersAgent.calls = [];
    await mirror(sendMessage());
    const relayed = await answered(shop.mirror("buyer", sendMessage(), chainOf(sendsTo(agent)[0] as AgentCall)));
    expect([relayed.code, sendsTo(buyersAgent)]).toEqual([-32004, []]);
    buyersAgent.behaviour = onSends(answerOk);
    expect(verdict(await answered(shop.mirror("buyer", sendMessage())))).toBe("200");
  });
});
