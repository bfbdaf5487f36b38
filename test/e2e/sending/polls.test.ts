import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { InProcessSidecar } from "../../support/in-process.ts";
import { type Answered, answered, envelope, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { keepsTasks } from "../../support/task-agent.ts";

afterAll(cleanUp);

test("polls and later turns of one task share a token, which stops working when its organization is removed", async () => {
  const [from, to] = await Promise.all([Site.init("from"), Site.init("to")]);
  await connect(from, to);
  const agent = to.agent(keepsTasks());
  await Promise.all([from.start(), to.start()]);
  const open = async (): Promise<string> =>
    (await answered(from.mirror("to", sendMessage("COMPLETED")))).json.result.task.id;
  const poll = async (id: string): Promise<string> =>
    verdict(await answered(from.mirror("to", rpc("GetTask", { id }))));
  const [first, second] = [await open(), await open()];
  for (const id of [first, first, second]) expect(await poll(id)).toBe("200");
  for (const headers of [undefined, { "x-aac-predicates": '{"amount_max": "5"}' }])
    await from.mirror("to", sendMessage("COMPLETED", { taskId: first }), headers);
  const roots = agent.calls.map((call) => call.context.chain?.rootTokenId);
  expect(roots.map((root) => roots.indexOf(root))).toEqual([0, 1, 2, 2, 4, 2, 6]);

  await to.must("peer", "remove", "from");
  expect([await poll(first), agent.calls.length]).toEqual(["502 ERR_A2A_REMOTE_REJECTED", 7]);
});

/** Opens a task from a sidecar whose clock the test sets, and gives a function that dispatches under one `task_ref`. */
async function openedTask(): Promise<{
  sender: InProcessSidecar;
  agent: MockAgent;
  id: string;
  dispatch(request: Json, signedInAt?: number): Promise<Answered>;
}> {
  const [from, to] = await Promise.all([Site.init("from"), Site.init("to")]);
  await connect(from, to);
  const tasks = new Map<string, Json>();
  const agent = to.agent(keepsTasks(tasks));
  // The sender's clock stands still, and a proof from before the receiver's start would be refused.
  await to.start();
  const sender = await InProcessSidecar.open(from);
  const dispatch = (request: Json, signedInAt = 1): Promise<Answered> => {
    const body = envelope("to", { task_ref: "order", a2a_request: request });
    body.authority.human_originator.auth_time_unix_seconds = signedInAt;
    return sender.dispatch(body);
  };
  await dispatch(sendMessage("COMPLETED"));
  return { sender, agent, id: [...tasks.keys()][0] as string, dispatch };
}

test("a token that was made while the clock was ahead is not used once the clock is right", async () => {
  const { sender, id, dispatch } = await openedTask();
  sender.clock.step(3_600_000);
  expect(verdict(await dispatch(rpc("GetTask", { id })))).toBe("502 ERR_A2A_REMOTE_REJECTED");
  sender.clock.step(-3_600_000);
  expect(verdict(await dispatch(rpc("GetTask", { id })))).toBe("200");
});

test("a turn after a new sign-in gets a new chain, because the root vouches for the time of the sign-in", async () => {
  const { agent, id, dispatch } = await openedTask();
  for (const signedInAt of [1, 1, 2]) await dispatch(sendMessage("COMPLETED", { taskId: id }), signedInAt);
  const roots = agent.calls.map((call) => call.context.chain?.rootTokenId);
  expect(roots.map((root) => roots.indexOf(root))).toEqual([0, 1, 1, 3]);
});
