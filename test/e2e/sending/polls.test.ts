import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { answered, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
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
