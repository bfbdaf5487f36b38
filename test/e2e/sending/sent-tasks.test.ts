// An agent that leaves a task open at a peer hears what becomes of it, and never polls.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { eventsAbout, heard, reply, workerSite } from "../../support/hosted.ts";
import { agentMessage, type Json, resultFor } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { connect, Site } from "../../support/site.ts";
import { taskIn } from "../../support/task-agent.ts";

let alice: Site;
let bob: Site;

function update(id: string, matches: (payload: Json) => unknown): Promise<Json> {
  return heard(alice, "a2a.sent_task.updated", (payload) => payload.taskId === id && matches(payload));
}

function inState(id: string, state: string): Promise<Json> {
  return update(id, (payload) => payload.state === `TASK_STATE_${state}`);
}

/** An external agent whose every task is `task`, and which lists the methods that it was called with. */
async function externalAgent(
  name: string,
  task: Json,
  special: (request: Json) => unknown = () => undefined,
): Promise<string[]> {
  const methods: string[] = [];
  const peer: MockPeer = new MockPeer(({ text }) => {
    const supportedInterfaces = [{ url: `${peer.url}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }];
    if (!text) return { name, supportedInterfaces };
    const request = JSON.parse(text);
    methods.push(request.method);
    if (request.method === "CancelTask") task.status = { state: "TASK_STATE_CANCELED" };
    return special(request) ?? resultFor(request, request.method === "SendMessage" ? { task } : task);
  });
  await alice.must("peer", "add", `${peer.url}/`);
  return methods;
}

function awaitingApproval(inMs: number): Json {
  const parts = [{ data: { pending: [{ approval: "a-7f2c", deadline: new Date(Date.now() + inMs).toISOString() }] } }];
  return taskIn("", { status: { state: "TASK_STATE_INPUT_REQUIRED", message: agentMessage("", { parts }) } });
}

beforeAll(async () => {
  [alice, bob] = await Promise.all([Site.init("alice"), workerSite("bob")]);
  alice.edit((config) => Object.assign(config.classes_of_action, { brief: { valid_for: "3s" } }));
  await connect(alice, bob);
  await Promise.all([alice.start(), bob.start()]);
});
afterAll(cleanUp);

describe("at a peer's sidecar", () => {
  test("a question and the result arrive as events, across a restart of the sender", async () => {
    const { id, contextId } = await alice.client.sendTask("bob", "refund");
    const { context } = await heard(bob, "a2a.task.created", ({ taskId }) => taskId === id);
    expect(context.caller).toBe(alice.id);
    await reply(bob, id, "ask_caller", "May I?", { approval: true });
    expect(await inState(id, "INPUT_REQUIRED")).toMatchObject({ destination: "bob", contextId, task: { id } });

    await alice.client.sendTask("bob", [{ data: { approve: true } }], { taskId: id });
    await alice.stop("SIGKILL");
    await alice.start();
    await reply(bob, id, "complete", "refunded");
    const { task } = await inState(id, "COMPLETED");
    expect(task.artifacts).toEqual((await alice.client.getTask("bob", id)).artifacts);
    expect(task.artifacts[0].parts).toEqual([{ text: "refunded" }]);
    expect(await eventsAbout(alice, id)).toHaveLength(2);
  });

  test("an originator goes on following a task after its token has expired", async () => {
    const { id } = await alice.client.sendTask("bob", "slow", { classOfAction: "brief" });
    const [{ payload }] = await eventsAbout(bob, id);
    await eventually(() => Date.now() / 1000 > Number(payload.context.predicates.valid_until));
    await reply(bob, id, "complete");
    expect((await inState(id, "COMPLETED")).reason).toBeUndefined();
  });

  test.each(["worker", "requester"])("a block by the %s is the last event", async (side) => {
    const [site, other] = side === "worker" ? [bob, "alice"] : [alice, "bob"];
    const { id } = await alice.client.sendTask("bob", "hello");
    await site.must("peer", "block", other);
    expect((await update(id, ({ reason }) => reason)).reason).toBe("access_withdrawn");
    await site.must("peer", "allow", other);
  });
});

describe("at an external agent", () => {
  test("the task is canceled at its approval's deadline", async () => {
    const methods = await externalAgent("strict", awaitingApproval(1000));
    const { id } = await alice.client.sendTask("strict", "hello");
    expect((await inState(id, "CANCELED")).reason).toBe("approval_deadline");
    expect(methods.filter((method) => method === "CancelTask")).toHaveLength(1);
  });

  test("an answer that did not get through leaves the deadline in force", async () => {
    const task = awaitingApproval(2000);
    await externalAgent("deaf", task, ({ params }) => params.message?.taskId && new Response(null, { status: 500 }));
    await alice.client.sendTask("deaf", "hello");
    await expect(alice.client.sendTask("deaf", "yes", { taskId: task.id })).rejects.toMatchObject({ status: 502 });
    expect((await inState(task.id, "CANCELED")).reason).toBe("approval_deadline");
  });

  test("a task that it has forgotten is reported", async () => {
    const error = { code: -32001, message: "Task not found" };
    await externalAgent("forgetful", taskIn("WORKING"), ({ id, method }) =>
      method === "GetTask" ? { jsonrpc: "2.0", id, error } : undefined,
    );
    const { id } = await alice.client.sendTask("forgetful", "hello");
    expect((await update(id, ({ reason }) => reason)).reason).toBe("task_not_found");
  });

  test("one that never answers holds a bounded number of polls, and no other peer's", async () => {
    const methods = await externalAgent("stuck", {}, (request) =>
      request.method === "GetTask" ? new Promise(() => {}) : resultFor(request, { task: taskIn("WORKING") }),
    );
    const polls = (): number => methods.filter((method) => method === "GetTask").length;
    await Promise.all(Array.from({ length: 100 }, () => alice.client.sendTask("stuck", "hello")));
    await eventually(() => polls() >= 16);
    const { id } = await alice.client.sendTask("bob", "hello");
    await reply(bob, id, "complete");
    await inState(id, "COMPLETED");
    expect(polls()).toBeLessThan(100);
  });

  test("a large task that keeps changing is stored only so often, and once more when it finishes", async () => {
    const task = taskIn("WORKING");
    const text = "x".repeat(8_000_000);
    let polls = 0;
    await externalAgent("restless", task, (request) => {
      if (request.method !== "GetTask") return undefined;
      const state = ++polls < 7 ? "TASK_STATE_WORKING" : "TASK_STATE_COMPLETED";
      return resultFor(request, { ...task, status: { state, message: agentMessage(text) } });
    });
    await alice.client.sendTask("restless", "hello");
    const hadTask: boolean[] = [];
    for await (const { payload } of alice.client.events()) {
      if (payload.taskId !== task.id) continue;
      hadTask.push("task" in payload);
      if (payload.state === "TASK_STATE_COMPLETED") break;
    }
    expect(hadTask).toEqual([true, true, true, true, false, false, true]);
  });
});
