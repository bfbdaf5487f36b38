// `check` lets no setting pass in silence that the sidecar would cut down or leave unused.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync } from "node:fs";
import { AddedAgent } from "../../support/added-agent.ts";
import { cleanUp } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

const PARTNER = { url: "https://127.0.0.1:1/a2a/v1", audience_pattern: "spiffe://partner.example/x" };

/** The settings that `check` reports, by their keys. */
async function reported(site: Site, kind: "errors" | "warnings"): Promise<string[]> {
  const lines: string[] = JSON.parse((await site.cli("check", "--json")).stdout)[kind];
  return lines.flatMap((line) => /(?:^|:\d+: |^agent \w+: )([a-z0-9_]+\.[\w.]+)/.exec(line)?.[1] ?? []).sort();
}

test("a value that would be cut down is refused, by `check` and at the start", async () => {
  const site = await Site.init("long", "--profile", "hosted");
  const set = (validFor: string, maxOpen: number): Site =>
    site.edit((config) => {
      config.classes_of_action.default.valid_for = validFor;
      config.destinations = { partner: { ...PARTNER, valid_for: validFor } };
      config.a2a.tasks = { max_per_caller: 50, max_open_per_caller: maxOpen };
    });
  expect((await set("1d", 50).cli("check")).code).toBe(0);
  expect(await reported(set("24h1s", 51), "errors")).toEqual([
    "a2a.tasks.max_open_per_caller",
    "classes_of_action.default.valid_for",
    "destinations.partner.valid_for",
  ]);
  await expect(set("3d", 50).start()).rejects.toThrow("at most 24h");
});

test("a setting that has no effect is named, and none that init writes is", async () => {
  const site = await Site.init("idle", "--profile", "unary");
  expect(await reported(site, "warnings")).toEqual([]);
  site.edit((config) => {
    config.sidecar.telemetry.otlp_ca_file = "agent/ca.crt";
    config.trust_anchors.max_stale = "1m";
    config.replay_protection.max_connections = 4;
    config.workload_projection = { source: "static", control_plane_url: "https://127.0.0.1:1" };
    config.destinations = {
      partner: { ...PARTNER, url: "http://127.0.0.1:1/a2a/v1", valid_for: "1m", ca_file: "agent/ca.crt" },
    };
    config.a2a.continuation_authority.retention_seconds = 86_401;
    Object.assign(config.a2a, { max_delegation_depth: 2, deadline_seconds: 30, push: { proxy: "http://127.0.0.1:1" } });
    config.destinations.partner.timeout_ms = 1000;
  });
  expect(await reported(site, "warnings")).toEqual([
    "a2a.continuation_authority.retention_seconds",
    "a2a.max_delegation_depth",
    "a2a.push.proxy",
    "destinations.partner.ca_file",
    "replay_protection.max_connections",
    "sidecar.telemetry.otlp_ca_file",
    "timeouts.cross_org_dispatch_timeout_seconds",
    "trust_anchors.max_stale",
    "workload_projection.control_plane_url",
  ]);
});

test("an added agent's file is held to the same rules, and need not name a state file", async () => {
  const site = await Site.init("first");
  const agent = await AddedAgent.to(site, "second");
  let egress: Json;
  site.edit(({ a2a }) => (egress = a2a.egress_idempotency));
  agent.edit(({ a2a }) => (a2a.egress_idempotency = egress));
  expect(await reported(site, "warnings")).toEqual(["a2a.egress_idempotency.state_file"]);
  agent.edit(({ a2a }) => delete a2a.egress_idempotency.state_file);
  expect([await reported(site, "warnings"), (await site.cli("check")).code]).toEqual([[], 0]);
  agent.edit((config) => (config.classes_of_action = { slow: { valid_for: "3d" } }));
  expect(await reported(site, "errors")).toEqual(["classes_of_action.slow.valid_for"]);
});

test("two agents with one pairing secret are an error", async () => {
  const site = await Site.init("first");
  const added = await AddedAgent.to(site, "second");
  expect((await site.cli("check")).code).toBe(0);
  copyFileSync(site.path("agent/pairing.secret"), added.path("agent/pairing.secret"));
  const { code, stderr } = await site.cli("check");
  expect([code, stderr]).toEqual([1, expect.stringContaining("agent second: it has the pairing secret of first")]);
});
