// A plain handler behind the hosted profile is called once for each task, whatever happens.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, hashOf, Requester, reply, textsOf } from "../../support/hosted.ts";
import { agentMessage, type Json, resultFor, rpc, sendMessage } from "../../support/messages.ts";
import { type AgentCall, type Behaviour, type MockAgent, Site } from "../../support/site.ts";
import { taskIn } from "../../support/task-agent.ts";

let site: Site;
let agent: MockAgent;
let ada: Requester;

const never: Behaviour = () => new Promise(() => {});
const echo: Behaviour = ({ json }) =>
  resultFor(json, { message: agentMessage(`echo ${json.params.message.parts[0].text}`) });

function reports(state: string, more: Json = {}): Behaviour {
  return ({ json }) => resultFor(json, { task: taskIn(state, more) });
}

function callsFor(id: string): AgentCall[] {
  return agent.calls.filter((call) => call.headers.get("x-aac-task-id") === id);
}

function errorOf(task: Json): Json {
  return task.status.message.parts.at(-1).data.error;
}

beforeAll(async () => {
  site = await Site.init("desk", "--profile", "hosted");
  ada = await Requester.withKey(site, "ada");
  agent = site.agent();
  await site.start();
});
afterAll(cleanUp);

test("the handler's message completes the task, and the next turn brings the earlier ones", async () => {
  agent.behaviour = echo;
  const first = await ada.send("one");
  const parts = [{ text: "echo one" }];
  expect(first).toMatchObject({
    status: { state: "TASK_STATE_COMPLETED" },
    artifacts: [{ parts, metadata: { "aac/sha256": hashOf(parts) } }],
  });
  const { id, contextId } = await ada.send(
    "two",
    { contextId: first.contextId },
    { metadata: { "aac/history": "forged" } },
  );
  const [call] = callsFor(id);
  expect(call?.context).toMatchObject({ caller: "key:ada" });
  expect(call?.json.params.message).toMatchObject({ taskId: id, contextId });
  expect(textsOf(call?.json.params.metadata["aac/history"])).toEqual(["one", "echo one"]);
});

test("the artifacts of a task that it answers with get our hash, not its own", async () => {
  const parts = [{ data: { total: 5 } }];
  agent.behaviour = reports("COMPLETED", {
    artifacts: [{ artifactId: "a", name: "bill", parts, metadata: { "aac/sha256": "wrong" } }],
  });
  expect((await ada.send()).artifacts).toMatchObject([
    { name: "bill", parts, metadata: { "aac/sha256": hashOf(parts) } },
  ]);
});

test("after a 202 the reply route ends the task, across a restart too", async () => {
  agent.behaviour = () => new Response(null, { status: 202 });
  const { id } = await ada.open();
  await eventually(() => callsFor(id).length);
  await site.stop();
  await site.start();
  expect((await ada.task(id)).status.state).toBe("TASK_STATE_WORKING");
  await reply(site, id, "complete", "later");
  expect((await ada.task(id)).artifacts[0].parts).toEqual([{ text: "later" }]);
});

test.each<[string, Behaviour, string, string]>([
  [
    "a JSON-RPC error",
    ({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -32603, message: "private" } }),
    "FAILED",
    "agent_failed",
  ],
  ["a rejected task", reports("REJECTED"), "REJECTED", "agent_failed"],
  ["a request for credentials", reports("AUTH_REQUIRED"), "FAILED", "outcome_unknown"],
  ["HTTP 500", () => new Response("private", { status: 500 }), "FAILED", "outcome_unknown"],
  ["something that is not A2A", () => ({ private: true }), "FAILED", "outcome_unknown"],
])("%s ends the task without the handler's words", async (_, behaviour, state, type) => {
  agent.behaviour = behaviour;
  const task = await ada.send();
  expect([task.status.state, errorOf(task).type]).toEqual([`TASK_STATE_${state}`, type]);
  expect(JSON.stringify(task)).not.toContain("private");
  expect(callsFor(task.id)).toHaveLength(1);
});

test("the call goes on when the caller leaves, and a repeat waits for the same task", async () => {
  const { promise: released, resolve: release } = Promise.withResolvers<void>();
  agent.behaviour = (call) => released.then(() => echo(call));
  const [request, before, leave] = [sendMessage("slow"), agent.calls.length, new AbortController()];
  const left = ada.call.open(request, { signal: leave.signal }).catch(() => "left");
  await eventually(() => agent.calls.length > before);
  leave.abort();
  expect(await left).toBe("left");
  const again = ada.call(request);
  release();
  expect((await again).json.result.task.artifacts[0].parts).toEqual([{ text: "echo slow" }]);
  expect(agent.calls).toHaveLength(before + 1);
});

test("a cancel hangs up on the handler", async () => {
  agent.behaviour = never;
  const { id } = await ada.open();
  const call = await eventually(() => callsFor(id)[0]);
  await ada.call(rpc("CancelTask", { id }));
  await eventually(() => call.signal.aborted);
  expect((await ada.task(id)).status.state).toBe("TASK_STATE_CANCELED");
});

test("a call that kill -9 cut off fails with an unknown outcome, and is never made again", async () => {
  agent.behaviour = never;
  const request = sendMessage("pay", {}, AT_ONCE);
  const { id } = (await ada.call(request)).json.result.task;
  await eventually(() => callsFor(id).length);
  await site.stop("SIGKILL");
  await site.start();
  const { task } = (await ada.call(request)).json.result;
  expect(task).toMatchObject({ id, status: { state: "TASK_STATE_FAILED" } });
  expect(errorOf(task)).toEqual({ type: "outcome_unknown", message: expect.stringContaining("outcome is unknown") });
  expect(callsFor(id)).toHaveLength(1);
});

test("a handler that is too slow leaves the outcome unknown, and one that is down has done nothing", async () => {
  await site.stop();
  await site.edit(({ a2a }) => Object.assign(a2a, { max_wait_seconds: 2 })).start();
  const failure = async (): Promise<string> => errorOf(await ada.reaches((await ada.open()).id, "FAILED")).type;
  agent.behaviour = never;
  expect(await failure()).toBe("outcome_unknown");
  await agent.stop();
  expect(await failure()).toBe("agent_unreachable");
});
