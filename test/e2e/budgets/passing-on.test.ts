// What a relay may pass on: by dispatch, through the mirror, and by native forwards.
import { afterAll, beforeEach, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { charging, limitOf, threeCompanies } from "../../support/companies.ts";
import { heard } from "../../support/hosted.ts";
import {
  type Answered,
  answered,
  continuing,
  envelope,
  eventsOf,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { forward, obey, SETTLE, startChain, withNative } from "../../support/native.ts";
import { sdkAgent } from "../../support/sdk.ts";
import type { AgentCall, Site } from "../../support/site.ts";

afterAll(cleanUp);
const external = await sdkAgent();
const { buyer, relay, shop } = await threeCompanies(async ({ buyer, relay, shop }) => {
  for (const site of [buyer, relay, shop]) withNative(site);
  buyer.edit(({ classes_of_action: classes }) => (classes.capped = { valid_for: "1h", budget: "1000/3650d" }));
  relay.edit((config) => {
    config.classes_of_action.team = { valid_for: "1h", predicates: { amount_max: 300, purpose: "travel" } };
    config.destinations = {
      small: {
        url: `${shop.made.url}/a2a/v1`,
        ca_file: shop.path("agent/ca.crt"),
        audience_pattern: shop.id,
        valid_for: "1h",
        predicates: { amount_max: 50 },
      },
    };
  });
  await relay.must("peer", "add", `${external.url}/`, "--name", "plain");
  await relay.must("peer", "add", `${external.url}/`, "--name", "weather", "--own-authority");
});
const [atBuyer, atRelay, atShop] = [buyer.agent(obey), relay.agent(), shop.agent()];
beforeEach(() => {
  atShop.calls = [];
  atShop.behaviour = (call) => charging(call, String(Math.min(400, Number(limitOf(call)))));
});

/** Has the buyer send with these limits, and the relay's agent do `work` while it serves that call. */
async function serving<T>(
  work: (call: AgentCall) => Promise<T>,
  predicates: Json = { amount_max: 500 },
): Promise<{ result: T; spent?: string }> {
  let result: T | undefined;
  atRelay.behaviour = async (call) => {
    result = await work(call);
    return charging(call, "0");
  };
  const { spent } = await buyer.client.send("relay", "go", { predicates });
  return { result: result as T, spent };
}

const order = (call: AgentCall, amount_max?: number, to = "shop", more: Json = {}): Promise<Answered> =>
  relay.dispatch(continuing(call, to, { additional_predicates: { amount_max }, ...more }));
const traceOf = ({ headers }: AgentCall): Record<string, string> => ({
  traceparent: headers.get("traceparent") ?? "",
  tracestate: `other=1, ${headers.get("tracestate")}`,
});
const mirror = (headers: Record<string, string> = {}, body: Json = sendMessage(), to = "shop") =>
  answered(relay.mirror(to, body, headers));
/** The sidecar's code, whether it came in an error envelope or in a JSON-RPC error. */
const codeIn = ({ text }: Answered): string => /ERR_\w+/.exec(text)?.[0] ?? "ok";

describe("by dispatch", () => {
  test("of four orders of 400 under a grant of 500, one is sent, and the others leave their ids free", async () => {
    const { result, spent } = await serving(async (call) => {
      const sent = [1, 2, 3, 4].map(() => continuing(call, "shop", { additional_predicates: { amount_max: 400 } }));
      const answers = await Promise.all(sent.map((one) => relay.dispatch(one)));
      const refused = sent[answers.findIndex(({ status }) => status === 409)];
      return [...answers, await relay.dispatch({ ...refused, additional_predicates: { amount_max: 100 } })];
    });
    expect(result.map(verdict).sort()).toEqual(["200", "200", ...Array(3).fill("409 ERR_BUDGET_EXCEEDED")]);
    expect([atShop.calls.map(limitOf), spent]).toEqual([["400", "100"], "500"]);
  });

  test("equal orders get tokens of their own, so each has its whole amount", async () => {
    const { spent } = await serving(async (call) => [
      await order(call, 100),
      ...(await Promise.all([1, 2, 3].map(() => order(call, 100)))),
    ]);
    expect([atShop.calls.map(limitOf), spent]).toEqual([["100", "100", "100", "100"], "400"]);
  });

  test("an unnamed amount is all that is left, within the destination's limit, and a receipt frees the rest", async () => {
    const { spent } = await serving(async (call) => [
      await order(call, undefined, "small"),
      await order(call),
      await order(call),
    ]);
    expect([atShop.calls.map(limitOf), spent]).toEqual([["50", "450", "50"], "500"]);
  });

  test("a send that provably was not delivered costs nothing, and one that may have been costs all", async () => {
    const { result, spent } = await serving(async (call) => {
      await order(call, 300, "shop", { a2a_request: sendMessage("", { taskId: "unknown" }) });
      atShop.behaviour = () => new Response(null, { status: 429, headers: { "retry-after": "3600" } });
      await order(call, 300);
      atShop.behaviour = () => new Response(null, { status: 500 });
      await order(call, 300);
      return order(call, 201);
    });
    expect(result.json.error.budget).toEqual({ limit: "500", spent: "0", reserved: "300", requested: "201" });
    expect(spent).toBe("300");
  });

  test("a relay's own amount is no grant", async () => {
    await serving((call) => order(call, 1_000_000), {});
    expect(atShop.calls[0]?.context).toMatchObject({
      predicates: { amount_max: "0" },
      relayPredicates: { amount_max: "1000000" },
    });
  });

  test("a later message and a read carry no money, and a task's end frees the rest", async () => {
    const task = (state: string): Json => ({
      id: "t1",
      status: { state: `TASK_STATE_${state}` },
      metadata: { "aac/spent": "120" },
    });
    atShop.behaviour = ({ json }) =>
      resultFor(json, json.method === "GetTask" ? task("COMPLETED") : { task: task("INPUT_REQUIRED") });
    const { spent } = await serving(async (call) => {
      await order(call, 200);
      await order(call, undefined, "shop", { a2a_request: sendMessage("yes", { taskId: "t1" }) });
      await order(call, 300, "shop", { a2a_request: rpc("GetTask", { id: "t1" }) });
    });
    expect(atShop.calls.map(limitOf).slice(0, 3)).toEqual(["200", "80", "0"]);
    expect(spent).toBe("120");
    // The relay's own poll of the task must not reach a later test.
    await heard(relay, "a2a.sent_task.updated", ({ state }) => state === "TASK_STATE_COMPLETED");
  });

  test("a chain that comes back can spend what was passed on for it", async () => {
    atShop.behaviour = async (call) =>
      charging(call, await shop.client.send("relay", "back", { continue: call.context }).then(() => "0"));
    atRelay.behaviour = async (call) =>
      call.context.chain?.hopIndex === 2 ? order(call, 200).then(() => charging(call, "0")) : charging(call, "150");
    expect((await buyer.client.send("relay", "go", { predicates: { amount_max: 500 } })).spent).toBe("150");
    expect(limitOf(atRelay.calls.at(-1))).toBe("200");
  });

  test("a class's budget caps what the agent originates", async () => {
    const { authority } = envelope("");
    const start = (amount_max: number) =>
      buyer.dispatch(
        envelope("relay", {
          authority: { ...authority, class_of_action: "capped" },
          additional_predicates: { amount_max },
        }),
      );
    atRelay.behaviour = (call) => charging(call, "400");
    expect([verdict(await start(600)), verdict(await start(600))]).toEqual(["200", "200"]);
    const before = atRelay.calls.length;
    expect((await start(201)).json.error.budget).toEqual({
      limit: "1000",
      spent: "800",
      reserved: "0",
      requested: "201",
    });
    expect(atRelay.calls).toHaveLength(before);
  });

  test("a refusal at the third hop names the originator that is not trusted", async () => {
    await shop.must("peer", "remove", "buyer");
    const { result, spent } = await serving((call) => order(call)).finally(() => shop.add(buyer));
    expect(result.json.error.detail).toContain(`started by ${buyer.id}`);
    expect([atShop.calls, spent]).toEqual([[], "0"]);
  });
});

describe("through the mirror", () => {
  test("the handle continues the caller's chain, X-AAC-Predicates narrows it, and the handle stays here", async () => {
    const { result, spent } = await serving(async (call) => {
      await mirror({ ...traceOf(call), "x-aac-predicates": '{"amount_max": "100"}' });
      return {
        call,
        tooMuch: await mirror({ ...traceOf(call), "x-aac-predicates": '{"amount_max": 401}' }),
        malformed: await mirror({ ...traceOf(call), "x-aac-predicates": "amount_max=1" }),
      };
    });
    expect([codeIn(result.tooMuch), codeIn(result.malformed), spent]).toEqual([
      "ERR_BUDGET_EXCEEDED",
      "ERR_INVALID_REQUEST",
      "100",
    ]);
    expect(atShop.calls.map(({ context }) => context.chain?.rootTokenId)).toEqual([
      result.call.context.chain?.rootTokenId,
    ]);
    expect(atShop.calls[0]?.headers.get("tracestate")).not.toBe(result.call.headers.get("tracestate"));
  });

  test("a send that names nobody is refused while a caller with limits is served, and only then", async () => {
    const { result } = await serving(async () => [
      await mirror(),
      await mirror({ "x-aac-authority": "own" }),
      await mirror({ tracestate: "aac=0123456789abcdef" }),
    ]);
    expect(result.map(codeIn)).toEqual(["ERR_AUTHORITY_AMBIGUOUS", "ok", "ERR_CONTINUATION_AUTHORITY_UNAVAILABLE"]);
    expect(atShop.calls.map(({ context }) => context.chain?.hopIndex)).toEqual([2]);
    expect(codeIn((await serving(() => mirror(), {})).result)).toBe("ok");
    expect(codeIn((await serving(() => mirror(), { purpose: "gift" })).result)).toBe("ERR_AUTHORITY_AMBIGUOUS");
    expect(codeIn(await mirror())).toBe("ok");
  });

  test("a caller that the next hop has blocked is refused there", async () => {
    await shop.must("peer", "block", "buyer");
    const { result } = await serving((call) => mirror(traceOf(call)), {}).finally(() =>
      shop.must("peer", "allow", "buyer"),
    );
    expect([result.text.includes("ERR_ACCESS_DENIED"), atShop.calls]).toEqual([true, []]);
  });

  test("a key's limits hold in the new chain, and two callers' identical messages are both sent", async () => {
    const keys = [
      await relay.must("key", "create", "a", "--class", "team"),
      await relay.must("key", "create", "b"),
      await relay.must("key", "create", "c"),
    ];
    const message = sendMessage();
    atRelay.behaviour = (call) => mirror(limitOf(call) ? traceOf(call) : {}, message).then(() => charging(call, "0"));
    for (const key of [...keys, keys[1]]) await relay.a2a(message, { authorization: `Bearer ${key}` });
    expect(atShop.calls.map(({ context }) => context.predicates)).toMatchObject([
      { amount_max: "300", purpose: "travel" },
      { amount_max: "0" },
      { amount_max: "0" },
    ]);
  });

  test("a stream's receipt is fetched before its last event is passed on", async () => {
    const status = { state: "TASK_STATE_COMPLETED" };
    const done = { id: "s1", status, metadata: { "aac/spent": "70" } };
    atShop.behaviour = ({ json }) => {
      if (json.method === "GetTask") return resultFor(json, done);
      const events = [
        { task: { id: "s1", status: { state: "TASK_STATE_WORKING" } } },
        { statusUpdate: { taskId: "s1", status, metadata: done.metadata } },
      ];
      return new Response(events.map((event) => `data: ${JSON.stringify(resultFor(json, event))}\n\n`).join(""), {
        headers: { "content-type": "text/event-stream" },
      });
    };
    const stream = async (call: AgentCall) =>
      Array.fromAsync(
        eventsOf(await relay.mirror("shop", { ...sendMessage(), method: "SendStreamingMessage" }, traceOf(call))),
      );
    expect((await serving(stream)).spent).toBe("70");
    atShop.behaviour = ({ json }) =>
      new Response(JSON.stringify(charging({ json } as AgentCall, "30"), null, 2), {
        headers: { "content-type": "application/json" },
      });
    expect((await serving(stream)).spent).toBe("30");
  });

  test("limits are not continued to an external agent, unless it is called on the agent's own authority", async () => {
    const { result } = await serving(async (call) => [
      await mirror(traceOf(call), sendMessage(), "plain"),
      await order(call, undefined, "plain"),
      await mirror({}, sendMessage(), "weather"),
    ]);
    expect(result.map(codeIn)).toEqual(["ERR_INVALID_REQUEST", "ERR_INVALID_REQUEST", "ok"]);
    expect(external.requests).toHaveLength(1);
  });
});

test("native branches divide the amount, at the originator and at a relay", async () => {
  const branches = (to: string, next: Json, amount_max: number): Json => {
    const branch = forward(to, next, { additional_predicates: { amount_max } });
    return { ...branch, additional_forwards: [{ ...branch, action: undefined }] };
  };
  atRelay.behaviour = obey;
  atShop.behaviour = obey;
  const refusals = (site: Site): Json[] =>
    site.audit().filter((event) => event.agent_decision_action && event.failure_code === "ERR_BUDGET_EXCEEDED");
  await startChain(buyer, branches("relay", branches("shop", SETTLE, 300), 400), {
    obligations: [{ predicate: "amount_max", value: "500" }],
  });
  await eventually(() => refusals(buyer).length && refusals(relay).length && atShop.calls.length);
  expect([atBuyer.calls.map(limitOf), atShop.calls.map(limitOf)]).toEqual([["500"], ["300"]]);
});
