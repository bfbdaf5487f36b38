// Before a limit is reached, the log, the metrics, `status` and `doctor` all say so, and calls still work.
import { afterAll, describe, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { parse } from "yaml";
import { LIMITS } from "../../../src/limits/catalogue.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { page } from "../../support/docs.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import { envelope, type Json } from "../../support/messages.ts";
import { connect, holdAnswers, Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

afterAll(cleanUp);

const scrape = async (site: Site): Promise<string> => (await fetch(`${site.made.loopback_url}/metrics`)).text();

async function doctorsLimits(site: Site): Promise<Json[]> {
  const { findings } = JSON.parse((await site.cli("doctor", "--json")).stdout);
  return findings.filter(({ area }: Json) => area === "limits");
}

/** `figures` has a part of the message for each limit that must be near. */
async function expectWarnings(site: Site, figures: Record<string, string>): Promise<void> {
  const { warnings } = JSON.parse(await site.must("status", "--json"));
  const [findings, metrics] = [await doctorsLimits(site), await scrape(site)];
  for (const [check, text] of Object.entries(figures)) {
    const message = expect.stringContaining(text);
    expect(warnings).toContainEqual(expect.objectContaining({ check, message }));
    expect(findings).toContainEqual({ area: "limits", check, status: "warning", message, fix: expect.any(String) });
    expect(metrics).toContain(`aac_limit_near{limit="${check}"} 1\n`);
    expect(site.log.split(`a limit is near limit="${check}"`)).toHaveLength(2);
  }
}

const hooks = new WebhookServer();

describe.each(["SQLite", "PostgreSQL"])("on %s", (engine) => {
  test("the limits of a sender and of a receiver are named before they refuse anything", async () => {
    const [desk, buyer] = await Promise.all([workerSite("desk"), Site.init("buyer")]);
    if (engine === "PostgreSQL") await Promise.all([desk.usePostgres(), buyer.usePostgres()]);
    desk.edit(({ a2a, access }) => {
      a2a.tasks = { max_open_per_caller: 5, max_per_caller: 5 };
      a2a.push = { allowed_origins: [hooks.url] };
      access.rate_limits = { per_caller: "5/h" };
    });
    buyer.edit(({ a2a, classes_of_action }) => {
      a2a.egress_idempotency.max_entries_per_pair = 5;
      Object.assign(classes_of_action.default, { budget: "500/d", predicates: { amount_max: 100 } });
    });
    await connect(desk, buyer);
    const boss = await Requester.withKey(desk, "boss");
    await Promise.all([desk.start(), buyer.start()]);
    expect(await doctorsLimits(buyer)).toMatchObject([{ status: "ok" }]);
    await boss.send("hello", {}, notifying(hooks.newUrl()));

    for (let sent = 0; sent < 4; sent++) {
      const order = envelope("desk");
      order.a2a_request.params.configuration = { returnImmediately: true };
      expect((await buyer.dispatch(order)).status).toBe(200);
    }
    // Nobody has to ask for the log to tell.
    await eventually(() => buyer.log.includes('limit="outcomes"') && desk.log.includes('limit="open_tasks"'));
    await expectWarnings(buyer, {
      outcomes: "4 of 5 (a2a.egress_idempotency.max_entries_per_pair)",
      budget: "400 of 500",
    });
    const ofBuyer = `${buyer.id}: 4 of 5`;
    await expectWarnings(desk, { open_tasks: ofBuyer, tasks: ofBuyer, contexts: ofBuyer, rate: ofBuyer });
    expect(await scrape(buyer)).toContain('aac_limit_used_ratio{limit="followed_tasks"} 0.0004\n');
    expect(await scrape(desk)).toContain('aac_limit_used_ratio{limit="webhooks"} 0.001\n');
  });
});

test("a shared limit is named before one organization has its three quarters, and after the burst too", async () => {
  const [server, caller] = await Promise.all([Site.init("server"), Site.init("caller")]);
  server.edit(({ a2a, replay_protection }) => {
    a2a.max_concurrent_requests = 10;
    replay_protection.memory_max_entries = 10;
  });
  await connect(server, caller);
  const agent = server.agent();
  await server.start();
  const release = holdAnswers(agent);
  const calls = Array.from({ length: 6 }, () => caller.call(server));
  await eventually(() => server.log.includes('limit="concurrency"'));
  release();
  for (const { status } of await Promise.all(calls)) expect(status).toBe(200);
  await expectWarnings(server, { concurrency: "6 of 10" });
  const metrics = await scrape(server);
  expect(metrics).toMatch(/aac_limit_used_ratio\{limit="kept_authority"\} 0\.0+[1-9]/);
  if (!process.env.AAC_TEST_ENGINE) expect(metrics).toContain('aac_limit_near{limit="replay"} 1\n');
});

test("doctor names a limit of a sidecar that has no state folder, and so no admin socket", async () => {
  const site = await VendorSite.create("plain");
  await site.edit(({ a2a }) => Object.assign(a2a.egress_idempotency, { max_entries_per_pair: 5 })).start();
  for (let sent = 0; sent < 4; sent++) await site.dispatch(envelope("nowhere"));
  await eventually(() => site.log.includes('limit="outcomes"'));
  expect(await doctorsLimits(site)).toMatchObject([{ check: "outcomes", status: "warning" }]);
});

test("init leaves room for a thousand sends a second, sustained", async () => {
  const limits = parse(readFileSync((await Site.init("new")).made.config, "utf8")).a2a.egress_idempotency;
  const byBytes = limits.max_reserved_cached_bytes_per_pair / limits.max_cached_response_body_bytes;
  expect(Math.min(limits.max_entries_per_pair, byBytes) / limits.retention_seconds).toBeGreaterThan(1000);
});

test("the manual lists every limit", () => {
  for (const name of Object.keys(LIMITS)) expect(page("docs/guides/monitoring.md")).toContain(`\`${name}\``);
});
