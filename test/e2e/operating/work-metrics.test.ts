// The metrics follow tasks, approvals, budgets and the outbox, and Prometheus's own linter accepts all of them.
import { afterAll, expect, test } from "bun:test";
import { cleanUp, eventually, run } from "../../support/binary.ts";
import { fromDebian, programIn, unpacked } from "../../support/debian.ts";
import { page } from "../../support/docs.ts";
import { AT_ONCE, heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import { answered, sendMessage, verdict } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

afterAll(cleanUp);

const PROMTOOL =
  Bun.which("promtool") ?? programIn(unpacked("prometheus", [fromDebian("prometheus")]), "promtool").path;

const scrape = async (site: Site): Promise<string> => (await fetch(`${site.made.loopback_url}/metrics`)).text();

/** Waits until every one of these lines is among the site's metrics. */
async function shows(site: Site, ...lines: string[]): Promise<void> {
  const missing = async (): Promise<string[]> => {
    const shown = (await scrape(site)).split("\n");
    return lines.filter((line) => !shown.includes(line));
  };
  await eventually(async () => (await missing()).length === 0, 15_000).catch(() => {});
  expect(await missing()).toEqual([]);
}

const hooks = new WebhookServer();
const [desk, buyer] = await Promise.all([workerSite("desk"), Site.init("buyer")]);
desk.edit(({ a2a, sidecar }) => {
  a2a.push = { allowed_origins: [hooks.url] };
  sidecar.telemetry.sink = "none";
});
buyer.edit(({ classes_of_action }) =>
  Object.assign(classes_of_action.default, { budget: "1000/d", predicates: { amount_max: 400 } }),
);
await connect(desk, buyer);
const boss = await Requester.withKey(desk, "boss", "--scope", "send,read,approve");
await Promise.all([desk.start(), buyer.start()]);

test("a task, its approval and its notifications are counted while they wait, and when they end", async () => {
  const url = hooks.newUrl();
  hooks.answers.set(url, () => new Response(null, { status: 503 }));
  const { id } = await boss.send("refund", {}, notifying(url));
  await reply(desk, id, "ask_caller", "Refund?", { approval: true });
  await shows(
    desk,
    'aac_open_tasks{state="input_required"} 1',
    "aac_waiting_approvals 1",
    "aac_outbox_notifications 2",
    'aac_push_notifications_total{outcome="retrying"} 1',
  );
  expect(await scrape(desk)).not.toContain("aac_outbox_oldest_age_seconds 0\n");

  hooks.answers.delete(url);
  await boss.answer(id, { data: { approve: true } });
  await reply(desk, id, "complete");
  await hooks.hears(url, "COMPLETED");
  await shows(
    desk,
    'aac_open_tasks{state="input_required"} 0',
    "aac_waiting_approvals 0",
    'aac_approvals_total{verdict="approved"} 1',
    'aac_approvals_total{verdict="denied"} 0',
    "aac_outbox_notifications 0",
    "aac_outbox_oldest_age_seconds 0",
    `aac_push_notifications_total{outcome="delivered"} ${hooks.states(url).length - hooks.states(url).lastIndexOf("SUBMITTED")}`,
  );
});

test("an amount counts against its class's budget, and is split into spent and returned on both sides", async () => {
  expect(verdict(await answered(buyer.mirror("desk", sendMessage("buy", {}, AT_ONCE))))).toBe("200");
  await shows(buyer, 'aac_class_budget_used_ratio{class="default"} 0.4');
  const { taskId } = await heard(desk, "a2a.task.created", ({ caller }) => caller === buyer.id);
  await reply(desk, taskId, "complete", "bought", { spent: "150" });
  const split = (side: string): string[] => [
    `aac_budget_amount_total{side="${side}",outcome="spent"} 150`,
    `aac_budget_amount_total{side="${side}",outcome="returned"} 250`,
  ];
  await shows(desk, ...split("receiver"));
  await shows(buyer, ...split("sender"), 'aac_class_budget_used_ratio{class="default"} 0.15');
});

test("promtool accepts the metrics, and the manual lists each", async () => {
  for (const site of [desk, buyer]) {
    const stdin = await scrape(site);
    expect(await run([PROMTOOL, "check", "metrics"], { stdin })).toEqual({ code: 0, stdout: "", stderr: "" });
    const names = [...stdin.matchAll(/^# TYPE (\S+)/gm)].map(([, name]) => `\`${name}\``);
    expect(names.filter((name) => !page("docs/guides/monitoring.md").includes(name))).toEqual([]);
  }
});
