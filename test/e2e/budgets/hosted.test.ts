// Budgets and authority of hosted tasks, which outlast their calls.
import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { charging, limitOf, threeCompanies } from "../../support/companies.ts";
import { heard, reply } from "../../support/hosted.ts";
import { answered, sendMessage } from "../../support/messages.ts";

afterAll(cleanUp);
const { buyer, relay, shop } = await threeCompanies(
  ({ buyer, relay }) => {
    buyer.edit(({ classes_of_action: classes }) => (classes.brief = { valid_for: "10m" }));
    relay.edit(({ a2a }) => (a2a.continuation_authority.retention_seconds = 1));
  },
  ...["--profile", "hosted", "--handler", "none"],
);
const atShop = shop.agent((call) => charging(call, "450"));

test("an order that is approved after a crash goes out under the first grant, and the buyer hears what it cost", async () => {
  const { id } = await buyer.client.sendTask("relay", "A laptop", { predicates: { amount_max: 500 } });
  await reply(relay, id, "ask_caller", "450?", { approval: true });
  await relay.stop("SIGKILL");
  await Promise.all([relay.start(), Bun.sleep(1000)]);
  expect((await answered(relay.mirror("shop", sendMessage()))).text).toContain("ERR_AUTHORITY_AMBIGUOUS");

  await buyer.client.sendTask("relay", [{ data: { approve: true } }], { taskId: id });
  const { context } = await heard(relay, "a2a.task.message", ({ taskId }) => taskId === id);
  expect(context.predicates.amount_max).toBe("500");
  expect(await relay.client.spend(context, 20)).toBe(480n);
  expect((await relay.client.send("shop", "A laptop", { continue: context })).spent).toBe("450");
  const created = await heard(relay, "a2a.task.created", ({ taskId }) => taskId === id);
  expect([limitOf(atShop.calls[0]), atShop.calls[0]?.context.chain?.rootTokenId]).toEqual([
    "480",
    created.context.chain.rootTokenId,
  ]);

  await reply(relay, id, "complete", "Ordered", { spent: "25" });
  expect((await heard(buyer, "a2a.sent_task.updated", ({ state }) => state === "TASK_STATE_COMPLETED")).spent).toBe(
    "475",
  );
  await expect(relay.client.spend(context, 1)).rejects.toMatchObject({ code: "ERR_BUDGET_EXCEEDED" });
  expect((await answered(relay.mirror("shop", sendMessage()))).json.result).toBeDefined();
  expect(relay.audit()).toContainEqual(
    expect.objectContaining({
      event_type: "receive",
      limits: expect.objectContaining({ amount_max: "500" }),
      originator_tenant_id: buyer.made.tenant_id,
    }),
  );
});

test.each([
  [{ amount_max: 500 }, true],
  [{ purpose: "gift" }, true],
  [{}, false],
])("with the limits %j, a question ends before the authority does: %p", async (predicates, isCut) => {
  const { id } = await buyer.client.sendTask("relay", "A laptop", { predicates, classOfAction: "brief" });
  await reply(relay, id, "ask_caller", "Which one?");
  const { context } = await heard(relay, "a2a.task.created", ({ taskId }) => taskId === id);
  const deadline = /"deadline":"(.+?)"/.exec(JSON.stringify((await buyer.client.getTask("relay", id)).status))?.[1];
  expect(Date.parse(deadline ?? "") < Number(context.predicates.valid_until) * 1000).toBe(isCut);
});
