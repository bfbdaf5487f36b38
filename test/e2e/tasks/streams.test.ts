import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { request } from "node:http";
import { cleanUp, eventually } from "../../support/binary.ts";
import { agentMessage, eventsOf, type Json, resultFor, rpc, sendMessage } from "../../support/messages.ts";
import { type Behaviour, connect, type MockAgent, Site } from "../../support/site.ts";
import {
  type Caller,
  callerBy,
  EventSource,
  keyPrincipal,
  onSends,
  sendsTo,
  streaming,
  taskIn,
  updateOf,
} from "../../support/task-agent.ts";

const MAX_BYTES = 300_000;
const tasks = new Map<string, Json>();
let shop: Site;
let buyer: Site;
let agent: MockAgent;
let answer: Behaviour;
const callers = {} as Record<"key" | "mirror", Caller>;

beforeAll(async () => {
  [buyer, shop] = [await Site.init("buyer"), await Site.init("shop")];
  shop.edit((config) => Object.assign(config.a2a, { max_request_body_bytes: MAX_BYTES }));
  await connect(buyer, shop);
  callers.key = keyPrincipal(shop, await shop.must("key", "create", "app"));
  callers.mirror = callerBy((body, init) => buyer.mirror("shop", body, {}, init));
  agent = shop.agent(onSends((call) => answer(call), tasks));
  await Promise.all([buyer.start(), shop.start()]);
});
afterAll(cleanUp);

/** Opens a stream and reads its first event, a working task. */
async function begin(caller: Caller, init?: RequestInit) {
  const task = taskIn("WORKING");
  tasks.set(task.id, task);
  let source!: EventSource;
  answer = ({ json }) => {
    source = new EventSource(json).send({ task });
    return source.response;
  };
  const response = await caller.open(streaming(sendMessage()), init);
  const events = eventsOf(response);
  expect((await events.next()).value.result).toEqual({ task });
  return { task, source, response, events };
}

describe.each(["key", "mirror"] as const)("by %s", (way) => {
  test("each event arrives before the next is written, under headers that stop buffering", async () => {
    const { task, source, response, events } = await begin(callers[way]);
    expect(Object.fromEntries(response.headers)).toMatchObject({
      "content-type": "text/event-stream",
      "cache-control": "no-cache",
      "x-accel-buffering": "no",
    });
    source.send(updateOf(task, "COMPLETED"));
    expect((await events.next()).value.result).toEqual(updateOf(task, "COMPLETED"));
    source.close();
    expect((await events.next()).done).toBe(true);
  });

  test.each(["\r\n", "\r", "\n"])(
    "SSE with %j, comments, ids, several data lines and a split character",
    async (eol) => {
      const message = agentMessage("héllo ☃");
      answer = ({ json }) => {
        const data = JSON.stringify(resultFor(json, { message }), null, 1).split("\n");
        const lines = [
          "\ufeff: ping",
          "",
          "retry: 10",
          "id: 7",
          "event: message",
          ...data.map((line) => `data:${line}`),
          "",
          "",
        ];
        const bytes = Buffer.from(lines.join(eol));
        const cut = bytes.indexOf("☃") + 1;
        const source = new EventSource(json).write(bytes.subarray(0, cut));
        setTimeout(() => source.write(bytes.subarray(cut)).close(), 20);
        return source.response;
      };
      const { text } = await callers[way](streaming(sendMessage()));
      const [line = "", ...more] = text.split("\n").filter((one) => one !== "" && one !== ": keep-alive");
      expect([JSON.parse(line.replace(/^data: /, "")).result, more]).toEqual([{ message }, []]);
    },
  );

  test.each<[string, (source: EventSource, task: Json) => unknown]>([
    ["is not JSON", (source) => source.write("data: PRIVATE\n\n")],
    ["is cut short", (source) => source.write('data: {"PRIVATE":').close()],
    ["is not UTF-8", (source) => source.write(Buffer.from("data: PRIVATE\xff\n\n", "latin1"))],
    ["is not A2A", (source) => source.send({ PRIVATE: true })],
    ["is about another task", (source) => source.send(updateOf({ id: "PRIVATE" }, "WORKING"))],
    ["has no end", (source) => source.write(`data: "PRIVATE${"x".repeat(2 * MAX_BYTES)}`)],
    [
      "holds a credential",
      (source) => source.send({ message: agentMessage(`PRIVATE ${buyer.credentials(shop).authorization}`) }),
    ],
  ])("an event that %s ends the stream with -32006", async (_, spoil) => {
    const { task, source, events } = await begin(callers[way]);
    spoil(source, task);
    const rest = await Array.fromAsync(events);
    expect(rest.map(({ error }) => [error.code, error.data[0].reason])).toEqual([[-32006, "INVALID_AGENT_RESPONSE"]]);
    expect(JSON.stringify(rest) + shop.log).not.toContain("PRIVATE");
  });

  test("a client that leaves after the first event hangs up on the agent, and can still read its task", async () => {
    const drop = new AbortController();
    const { task, source } = await begin(callers[way], { signal: drop.signal });
    drop.abort();
    await eventually(() => source.isCanceled);
    expect((await callers[way](rpc("GetTask", { id: task.id }))).json.result).toEqual(task);
  });

  test("the agent's error before the first event stays plain JSON", async () => {
    const error = { code: -32004, message: "Not on Sundays" };
    answer = ({ json }) => ({ jsonrpc: "2.0", id: json.id, error });
    const reached = sendsTo(agent).length;
    expect((await callers[way](streaming(sendMessage()))).json.error).toEqual(error);
    expect(sendsTo(agent).length).toBe(reached + 1);
  });

  test("a reader that stops holds the agent back, and then misses nothing", async () => {
    const [task, total] = [taskIn("WORKING"), 600];
    const parts = [{ text: "x".repeat(200_000) }];
    let written = 0;
    answer = ({ json }) => {
      async function* produce(): AsyncGenerator<string> {
        for (; written < total; written++) {
          const artifactUpdate = { taskId: task.id, artifact: { artifactId: String(written), parts } };
          yield `data: ${JSON.stringify(resultFor(json, written === 0 ? { task } : { artifactUpdate }))}\n\n`;
        }
      }
      return new Response(produce() as never, { headers: { "content-type": "text/event-stream" } });
    };
    const response = await callers[way].open(streaming(sendMessage()));
    for (let before = -1; before !== written; await Bun.sleep(300)) before = written;
    expect(written).toBeLessThan(total / 2);
    let count = 0;
    for await (const { result } of eventsOf(response)) {
      expect(result.artifactUpdate?.artifact.artifactId ?? "0").toBe(String(count++));
    }
    expect(count).toBe(total);
  });
});

test("more streams than fetch's default cap of 256 are open at once", async () => {
  const sources: EventSource[] = [];
  answer = ({ json }) => sources[sources.push(new EventSource(json).send({ task: taskIn("WORKING") })) - 1]?.response;
  const headers = {
    authorization: `Bearer ${buyer.localToken}`,
    "a2a-version": "1.0",
    "content-type": "application/json",
  };
  const url = `${buyer.made.loopback_url}/peers/shop/a2a/v1`;
  const open = Array.from({ length: 300 }, () =>
    request(url, { method: "POST", headers })
      .on("error", () => {})
      .end(JSON.stringify(streaming(sendMessage()))),
  );
  await eventually(() => sources.length === 300, 50_000);
  for (const client of open) client.destroy();
  await eventually(() => sources.every((source) => source.isCanceled));
  expect(sources).toHaveLength(300);
});

test("a stream ends when its authority expires", async () => {
  const brief = callerBy((body) => shop.a2a(body, buyer.credentials(shop, { validForMs: 3000 })));
  const { events } = await begin(brief);
  expect((await events.next()).value.error.data[0].reason).toBe("ERR_TOKEN_EXPIRED");
});

test("an agent that dies ends the stream with an error", async () => {
  const { events } = await begin(callers.mirror);
  await agent.stop();
  expect((await events.next()).value.error.data[0].reason).toBe("ERR_AGENT_UNREACHABLE");
  agent = shop.agent(onSends((call) => answer(call), tasks));
});

test("a stream ends after max_wait_seconds of silence", async () => {
  await shop.stop();
  await shop.edit((config) => Object.assign(config.a2a, { max_wait_seconds: 2 })).start();
  const { events } = await begin(callers.key);
  const { metadata } = (await events.next()).value.error.data[0];
  expect(metadata).toMatchObject({ code: "ERR_AGENT_TIMEOUT", detail: "a2a.max_wait_seconds" });
});
