// Who may reach which agent of a site, and how other sites learn of its agents.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { AddedAgent, bearer, reload } from "../../support/added-agent.ts";
import { cleanUp, freePort, onCleanUp } from "../../support/binary.ts";
import { answered, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { releasedBinary } from "../../support/released.ts";
import { Site } from "../../support/site.ts";

let site: Site;
let partner: Site;
let a: AddedAgent;
let b: AddedAgent;
let oldKey = "";

const statuses = (calls: Promise<{ status: number }>[]): Promise<number[]> =>
  Promise.all(calls.map(async (call) => (await call).status));
/** What the first agent, a and b answer. */
const reachOf = (from: Site): Promise<number[]> => statuses([site, a, b].map((to) => from.call(to)));
const reachOfKey = (key: string): Promise<number[]> =>
  statuses([site, a, b].map((to) => to.a2a(sendMessage(), bearer(key))));

async function peerFile(from: Site, ...flags: string[]): Promise<string> {
  await Bun.write(from.path("peer.json"), await from.must("peer", "export", ...flags));
  return from.path("peer.json");
}

beforeAll(async () => {
  // Release 0.1.0 makes the site, and gives it a key, a peer and settings that admit anyone whom it trusts.
  site = await Site.initWith({ binary: await releasedBinary("0.1.0") }, "first");
  partner = await Site.init("partner");
  site.edit((config) => Object.assign(config.access, { filter_mode: "blacklist" }));
  await site.add(partner);
  oldKey = await site.must("key", "create", "old");
  site.binary = partner.binary;
  [a, b] = [await AddedAgent.to(site, "a"), await AddedAgent.to(site, "b")];
  for (const agent of [site, a, b, partner]) agent.agent();
  await Promise.all([site.start(), partner.start()]);
}, 240_000);
afterAll(cleanUp);

test("grants from before stay with the first agent", async () => {
  expect([await reachOf(partner), await reachOfKey(oldKey)]).toEqual([
    [200, 403, 403],
    [200, 404, 404],
  ]);
  expect((await site.cli("send", "partner", "hello", "--as", "a")).stderr).toContain("ERR_DESTINATION_NOT_FOUND");
});

test("a grant needs --for, and `all` does not cover an agent that is added later", async () => {
  const file = await peerFile(await Site.init("other"));
  for (const command of [
    ["key", "create", "k"],
    ["peer", "add", file],
    ["peer", "allow", "partner"],
    ["invite", "create"],
  ]) {
    const { code, stderr } = await site.cli(...command);
    expect([code, stderr]).toEqual([2, expect.stringContaining("--for")]);
  }
  expect((await site.cli("key", "create", "k", "--for", "a,nobody")).stderr).toContain("no agent called nobody");
  const key = await site.must("key", "create", "everyone", "--for", "all");
  const late = await AddedAgent.to(site, "late");
  expect([...(await reachOfKey(key)), (await late.a2a(sendMessage(), bearer(key))).status]).toEqual([
    200, 200, 200, 404,
  ]);
  await site.must("peer", "allow", "key:old", "--for", "b");
  expect(await reachOfKey(oldKey)).toEqual([200, 404, 200]);
});

test("a peer that was added for one agent is not admitted by another's blacklist mode", async () => {
  const narrow = await Site.init("narrow");
  await site.must("peer", "add", await peerFile(narrow), "--direction", "both", "--for", "a");
  expect(await reachOf(narrow)).toEqual([403, 200, 403]);
  await site.must("peer", "add", await peerFile(narrow), "--name", "narrow", "--replace");
  expect(await reachOf(narrow)).toEqual([403, 200, 403]);
});

test("a block covers every agent unless it is narrowed, and is lifted only where it is allowed again", async () => {
  const steps: [string[], number[]][] = [
    [
      ["allow", "--for", "a,b"],
      [200, 200, 200],
    ],
    [
      ["block", "--for", "a"],
      [200, 403, 200],
    ],
    [["block"], [403, 403, 403]],
    [
      ["allow", "--for", "b"],
      [403, 403, 200],
    ],
    [
      ["block", "--for", "b"],
      [403, 403, 403],
    ],
    [
      ["allow", "--for", "all"],
      [200, 200, 200],
    ],
  ];
  for (const [[action = "", ...flags], expected] of steps) {
    await site.must("peer", action, "partner", ...flags);
    expect([action, flags, await reachOf(partner)]).toEqual([action, flags, expected]);
  }
});

test("a peer file cannot bring the keys of a trust domain that only an added agent's rules name", async () => {
  b.edit(({ access }) => access.rules.push({ peer: "spiffe://bank.example/*", action: "allow" }));
  const file = await peerFile(await Site.init("claimant", "--trust-domain", "bank.example"));
  expect((await site.cli("peer", "add", file, "--for", "a")).stderr).toContain("bank.example is already named");
});

test("suspend --as stops one agent, and suspend stops them all", async () => {
  await site.must("suspend", "--as", "first");
  expect(await reachOf(partner)).toEqual([403, 200, 200]);
  await site.must("suspend");
  await site.must("resume", "--as", "first");
  expect(await reachOf(partner)).toEqual([403, 403, 403]);
  await site.must("resume");
  expect(await reachOf(partner)).toEqual([200, 200, 200]);
});

test("with same_organization: rules, the site's own agents need a rule, and the site's blocks hold for every agent", async () => {
  b.edit(({ access }) => Object.assign(access, { same_organization: "rules", discoverable: true }));
  site.edit(({ access }) => Object.assign(access, { rules: [{ peer: "key:old", action: "block" }] }));
  await reload(site);
  expect(await reachOfKey(oldKey)).toEqual([403, 404, 404]);
  expect((await site.cli("send", "b", "hello", "--as", "a")).stderr).toContain("ERR_ACCESS_DENIED");
  await site.must("peer", "allow", "a", "--for", "b");
  expect(await site.must("send", "b", "hello", "--as", "a")).toBe("ok");
  expect(verdict(await site.call(b))).toBe("403 ERR_ACCESS_DENIED");
});

test("the directory and a private card show an agent only to those who may reach it", async () => {
  a.edit(({ a2a }) => Object.assign(a2a, { card_access: "callers" }));
  b.edit(({ access }) => Object.assign(access, { discoverable: true }));
  await reload(site);
  const key = await site.must("key", "create", "of-a", "--for", "a");
  const names = async (headers: Record<string, string>): Promise<string[]> =>
    (await answered(site.fetch("/agents", { headers }))).json.agents?.map(({ name }: Json) => name);
  expect([await names({}), await names(bearer(key)), await names(bearer("wrong"))]).toEqual([
    ["b"],
    ["a", "b"],
    undefined as never,
  ]);
  const other = await site.must("key", "create", "of-b", "--for", "b");
  for (const path of ["/.well-known/agent-card.json", "/.well-known/agent.json"])
    expect(await statuses([{}, bearer(other), bearer(key)].map((headers) => a.fetch(path, { headers })))).toEqual([
      401, 404, 200,
    ]);
  const card = await answered(a.fetch("/.well-known/agent-card.json", { headers: bearer(key) }));
  expect([card.headers.get("cache-control"), card.json.supportedInterfaces[0].url]).toEqual([
    "private, no-cache",
    `${a.made.url}/a2a/v1`,
  ]);
});

test("one peer file describes several agents, and the first agent's own keeps version 1", async () => {
  expect(JSON.parse(await site.must("peer", "export"))).toMatchObject({ version: 1, url: site.made.url });
  const file = await peerFile(site, "--as", "a,b");
  expect(await partner.must("peer", "add", file, "--direction", "both")).toBe(`Added a: ${a.id}\nAdded b: ${b.id}`);
  expect(await partner.must("send", "b", "hello")).toBe("ok");
  expect(await site.must("send", "partner", "hello", "--as", "a")).toBe("ok");
  await partner.must("peer", "add", file, "--name", "a", "--replace");
  expect((await site.cli("peer", "add", file, "--for", "a")).stderr).toContain("own peer file");
});

test("one invitation connects several agents on each side, and no others", async () => {
  const guest = await Site.init("guest");
  const [x, y] = [await AddedAgent.to(guest, "x"), await AddedAgent.to(guest, "y")];
  y.agent();
  await guest.start();
  const token = await site.must("invite", "create", "--for", "first,a");
  expect(await guest.must("invite", "accept", token, "--for", "x,y")).toBe(`Added first: ${site.id}\nAdded a: ${a.id}`);
  b.edit(({ access }) => Object.assign(access, { discoverable: false }));
  await reload(site);
  expect([await reachOf(x), (await reachOf(guest)).slice(1)]).toEqual([
    [200, 200, 403],
    [403, 403],
  ]);
  expect(await site.must("send", `y-${new URL(y.id).host.slice(0, 12)}`, "hello", "--as", "a")).toBe("ok");
  expect((await a.call(guest)).status).toBe(403);
});

test("a 0.1.0 sidecar calls an added agent through an ordinary destination", async () => {
  const old = await Site.initWith({ binary: await releasedBinary("0.1.0") }, "old");
  await site.must("peer", "add", await peerFile(old), "--direction", "both", "--for", "a");
  old.edit((config) => {
    config.destinations = {
      a: { url: `${a.made.url}/a2a/v1`, audience_pattern: a.id, valid_for: "10m", ca_file: a.path("agent/ca.crt") },
    };
    config.access.rules = [{ peer: a.id, action: "allow" }];
  });
  await old.start();
  expect(await old.must("send", "a", "hello")).toBe("ok");
  expect((await old.cli("peer", "add", await peerFile(site, "--as", "a"))).stderr).toContain("newer release");
});

test.each(["keeps", "removes"])("a site works behind a proxy that %s its prefix", async (habit) => {
  const [port, inner] = [freePort(), freePort()];
  const base = `https://127.0.0.1:${port}/ai/team`;
  const behind = await Site.init(`behind-${habit}`, "--url", `${base}/`, "--listen", String(inner));
  const agent = await AddedAgent.to(behind, `inner-${habit}`);
  for (const one of [behind, agent]) one.agent();
  const proxy = Bun.serve({
    hostname: "127.0.0.1",
    port,
    tls: { cert: Bun.file(behind.path("sidecar/server.crt")), key: Bun.file(behind.path("sidecar/server.key")) },
    async fetch(request) {
      const { method, headers } = request;
      const path = new URL(request.url).pathname.slice(habit === "removes" ? "/ai/team".length : 0);
      const body = method === "POST" ? await request.bytes() : undefined;
      headers.delete("host");
      return fetch(`https://127.0.0.1:${inner}${path}`, {
        method,
        headers,
        body,
        tls: { ca: behind.ca },
        proxy: false,
      } as BunFetchRequestInit);
    },
  });
  onCleanUp(() => proxy.stop(true));
  await behind.start();
  await partner.must("invite", "accept", await behind.must("invite", "create", "--for", "all"));
  for (const { name } of [behind, agent]) expect(await partner.must("send", name, "hello")).toBe("ok");
  expect(await behind.must("send", agent.name, "hello")).toBe("ok");
  const withoutPrefix = { id: agent.id, made: { url: agent.made.url.replace("/ai/team", "") } } as Site;
  expect((await answered(agent.a2a(sendMessage(), partner.credentials(withoutPrefix)))).code).toBe("ERR_DPOP_HTU");

  await Bun.write(partner.path("key"), await behind.must("key", "create", "k", "--for", "all"));
  const external = [
    "--name",
    `card-${habit}`,
    "--ca-file",
    behind.path("agent/ca.crt"),
    "--api-key-file",
    partner.path("key"),
  ];
  await partner.must("peer", "add", `${agent.made.url}/`, ...external);
  expect(await partner.must("send", `card-${habit}`, "hello")).toBe("ok");
});
