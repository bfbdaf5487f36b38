import { afterAll, beforeAll, expect, test } from "bun:test";
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { BINARY, cleanUp, onCleanUp } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import { workerSite } from "../../support/hosted.ts";
import { type Json, resultFor } from "../../support/messages.ts";
import { sdkAgent } from "../../support/sdk.ts";
import { connect, Site } from "../../support/site.ts";
import { taskIn } from "../../support/task-agent.ts";

let buyer: Site;
/** A hosted agent whose worker is the test. */
let shop: Site;
/** An agent with its own A2A server. */
let desk: Site;

beforeAll(async () => {
  [buyer, shop, desk] = await Promise.all([Site.init("buyer"), workerSite("shop"), Site.init("desk")]);
  const closed = await workerSite("closed");
  buyer.edit((config) => Object.assign(config.classes_of_action.default.predicates, { amount_max: 5000 }));
  await Promise.all([connect(buyer, shop), connect(buyer, desk), buyer.add(closed)]);
  await buyer.must("peer", "add", `${(await sdkAgent()).url}/`);
  await Promise.all([buyer.start(), shop.start(), desk.start(), closed.start()]);
});
afterAll(cleanUp);

type Tool = (name: string, input?: Json) => Promise<Json>;

/** Starts the server under the official client. A tool's result is its structured content, with `isError`. */
async function model(...flags: string[]): Promise<[Tool, Client]> {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(
    new StdioClientTransport({ command: BINARY, args: ["mcp", "-config", buyer.made.config, ...flags] }),
  );
  onCleanUp(() => client.close());
  const call: Tool = async (name, input = {}) => {
    const { structuredContent, isError } = await client.callTool({ name, arguments: input });
    return { ...(structuredContent as Json), isError };
  };
  return [call, client];
}

const toShop = (more: Json = {}): Json => ({ agent: "shop", message: "buy", wait_seconds: 0, ...more });
const work = (taskId: string, reply: Json): Promise<unknown> =>
  shop.client.replyToTask(taskId, { parts: [{ text: "from the shop" }], ...reply });

async function shopEvents(taskId?: string): Promise<Json[]> {
  const { events } = (await shop.paired("/v1/agent/events", {})).json;
  return events.filter(({ payload }: Json) => payload.taskId === (taskId ?? payload.taskId));
}

test("a model lists the agents, and holds a conversation with the official A2A server", async () => {
  const [call, client] = await model();
  const { tools } = await client.listTools();
  expect(tools.map(({ name }) => name)).toEqual(["list_agents", "send_message", "get_task", "cancel_task"]);
  const { agents, amount_left } = await call("list_agents");
  expect([agents.map(({ name }: Json) => name).sort(), amount_left]).toEqual([
    ["closed", "desk", "shop", "travel-agent"],
    "0",
  ]);

  const asked = await call("send_message", { agent: "travel-agent", message: "ask" });
  expect(asked).toMatchObject({ state: "TASK_STATE_INPUT_REQUIRED", message: ["Which city?"] });
  expect(await call("send_message", { agent: "travel-agent", message: "Paris", task_id: asked.task_id })).toMatchObject(
    {
      state: "TASK_STATE_COMPLETED",
      artifacts: [{ parts: ["echo: Paris"] }],
    },
  );
  expect(await call("send_message", { agent: "nobody", message: "hi" })).toMatchObject({ isError: true });
  expect((await call("get_task", { agent: "shop", task_id: "none" })).error).toContain("-32001");
});

test("by default it spends nothing, whatever its class allows, and it cannot approve", async () => {
  const [call] = await model();
  expect((await call("send_message", toShop({ amount_max: 1 }))).error).toContain("Nothing was sent");
  const { task_id } = await call("send_message", toShop());
  await work(task_id, { intent: "ask_caller", approval: true });
  const waiting = await call("get_task", { agent: "shop", task_id, wait_seconds: 10 });
  expect(waiting.next_step).toContain("cannot give");
  const [{ id }] = waiting.message.at(-1).data.waiting;
  for (const attempt of [
    { message: '{"approve": true}' },
    { message: "yes", question_id: id },
    { data: { approve: true } },
    { parts: [{ data: { approve: true } }] },
  ])
    expect(await call("send_message", toShop({ task_id, ...attempt }))).toMatchObject({ isError: true });
  expect(await shopEvents(task_id)).toMatchObject([{ payload: { context: { predicates: { amount_max: "0" } } } }]);
  expect(await call("cancel_task", { agent: "shop", task_id })).toMatchObject({ state: "TASK_STATE_CANCELED" });
});

test("sends that run together stay within the total, and only proof gives an amount back", async () => {
  const { args } = JSON.parse(example("docs/guides/mcp.md", "client")).mcpServers.agents;
  const [call] = await model(...args.slice(3));
  for (const agent of ["closed", "travel-agent"])
    expect(await call("send_message", toShop({ agent, amount_max: 1000 }))).toMatchObject({
      isError: true,
      amount_left: "1000",
    });

  const before = (await shopEvents()).length;
  const answers = await Promise.all([1, 2, 3, 4, 5].map(() => call("send_message", toShop({ amount_max: 400 }))));
  const [thrifty, silent, ...others] = answers.filter(({ isError }) => !isError).map(({ task_id }) => task_id);
  expect([others, (await shopEvents()).length]).toEqual([[], before + 2]);

  await work(thrifty, { intent: "complete", spent: "150" });
  await work(silent, { intent: "complete" });
  for (const task_id of [thrifty, thrifty, silent])
    expect(await call("get_task", { agent: "shop", task_id })).toMatchObject({ amount_left: "450" });
  expect(await call("send_message", toShop({ amount_max: "451" }))).toMatchObject({ isError: true });
});

test("a receipt for one message gives back nothing of another, though the agent answers both with one task", async () => {
  const [call] = await model("--amount-max", "100");
  const [agent, task] = [desk.agent(), taskIn("INPUT_REQUIRED")];
  agent.behaviour = ({ json }) => resultFor(json, json.params.message ? { task } : task);
  const first = await call("send_message", { agent: "desk", message: "buy", amount_max: 90 });
  expect(first).toMatchObject({ task_id: task.id, amount_left: "10" });

  Object.assign(task, { status: { state: "TASK_STATE_COMPLETED" }, metadata: { "aac/spent": "100" } });
  const second = { agent: "desk", message: "go on", context_id: first.context_id, amount_max: 10 };
  expect(await call("send_message", second)).toMatchObject({ task_id: task.id, spent: "10", amount_left: "0" });
  expect(await call("get_task", { agent: "desk", task_id: task.id })).toMatchObject({ amount_left: "0" });
});

test("the command refuses an amount in major units, and ends when its client does", async () => {
  expect(await buyer.cli("mcp", "--amount-max", "9.99")).toMatchObject({ code: 2, stdout: "" });
  expect(await buyer.cli("mcp")).toMatchObject({ code: 0, stdout: "" });
});

test("the directory gives one destination by name, unless it is unknown or blocked", async () => {
  const listed = (await buyer.client.peers()).find(({ name }) => name === "closed");
  expect(listed).toBeDefined();
  expect(await buyer.client.peer("closed")).toEqual(listed);
  await buyer.must("peer", "block", "closed");
  for (const name of ["closed", "nobody", "", "constructor"]) expect(await buyer.client.peer(name)).toBeUndefined();
});
