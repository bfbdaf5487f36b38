import { afterAll, beforeAll, expect, test } from "bun:test";
import { chmodSync, readFileSync, renameSync, symlinkSync, writeFileSync } from "node:fs";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { Issuer } from "../../../src/authority/issuer.ts";
import type { Finding } from "../../../src/cli/doctor/finding.ts";
import { identityOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import { deliver } from "../../../src/egress/delivery.ts";
import { HttpClient } from "../../../src/http/client.ts";
import { systemClock } from "../../../src/lib/clock.ts";
import { Lifetime } from "../../../src/lib/lifetime.ts";
import { age } from "../../support/aging.ts";
import { cleanUp, freePort, onCleanUp } from "../../support/binary.ts";
import { asBytes, type Json, sendMessage } from "../../support/messages.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";

let site: Site;
let peer: Site;
let ownAgent: MockAgent;
let peerAgent: MockAgent;

beforeAll(async () => {
  [site, peer] = await Promise.all([Site.init("orders"), Site.init("billing")]);
  peer.edit((config) =>
    Object.assign(config.sidecar, { agent_invoke_url: new URL("/invoke", peer.made.handler_url).href }),
  );
  await connect(site, peer);
  [ownAgent, peerAgent] = [site.agent(), peer.agent()];
  await Promise.all([site.start(), peer.start()]);
});
afterAll(cleanUp);

/** What is not in order, by area and check. Each must have its fix, and only a failure may change the status. */
async function problems(at: Site, ...args: string[]): Promise<Record<string, string>> {
  const { code, stdout } = await at.cli("doctor", "--json", ...args);
  const found = (JSON.parse(stdout).findings as Finding[]).filter(({ status }) => status !== "ok");
  for (const { fix } of found) expect(fix).toBeTruthy();
  expect(code).toBe(found.some(({ status }) => status === "failed") ? 1 : 0);
  return Object.fromEntries(
    [...Map.groupBy(found, ({ area, check }) => `${area}/${check}`)].map(([key, same]) => [
      key,
      same.map(({ status, message, fix }) => `${status}: ${message} | ${fix}`).join("\n"),
    ]),
  );
}

/** The running site's problems under a changed configuration file, which its sidecar does not read. */
async function problemsWith(change: (config: Json) => unknown): Promise<Record<string, string>> {
  const original = readFileSync(site.made.config);
  try {
    return await problems(site.edit(change));
  } finally {
    writeFileSync(site.made.config, original);
  }
}

function serve(fetch: (request: Request) => Response): string {
  const server = Bun.serve({ hostname: "127.0.0.1", port: 0, fetch });
  onCleanUp(() => server.stop(true));
  return `${server.url}a2a/v1`;
}

test("a healthy pair passes every check, and no message reaches either agent", async () => {
  const { code, stdout } = await site.cli("doctor");
  expect(stdout).toMatch(/\d+ ok, 0 warnings, 0 failed/);
  expect(code).toBe(0);
  for (const words of [
    "refuses unsigned calls",
    "accepts this sidecar's signature",
    "trusted TLS",
    "its clock",
    "it trusts us",
  ]) {
    expect(stdout).toContain(words);
  }
  expect(peerAgent.calls).toEqual([]);
  expect(ownAgent.calls.map(({ json }) => json.method)).toEqual(["GetTask"]);
  expect((await site.cli("doctor", "nobody")).stderr).toContain("no such destination");
});

test("each fault of a destination is told apart", async () => {
  const url = `${peer.made.url}/a2a/v1`;
  const good = { url, audience_pattern: peer.id, valid_for: "5m", ca_file: peer.path("agent/ca.crt") };
  const skewed = (seconds: number): string =>
    serve(
      () => new Response(null, { status: 401, headers: { date: new Date(Date.now() + seconds * 1000).toUTCString() } }),
    );
  const destinations = {
    native: { ...good, url: `${peer.made.url}/v1/agent/receive` },
    external: { card_url: `${peer.made.url}/.well-known/agent-card.json`, ca_file: good.ca_file },
    down: { ...good, url: `https://127.0.0.1:${freePort()}/a2a/v1` },
    "other-ca": { ...good, ca_file: site.path("agent/ca.crt") },
    "other-name": { ...good, url: url.replace("127.0.0.1", "localhost") },
    "other-agent": { ...good, audience_pattern: `${peer.id}-2` },
    "other-path": { ...good, url: `${peer.made.url}/nothing` },
    "no-sidecar": { ...good, url: serve(() => Response.json({})) },
    ahead: { ...good, url: skewed(3630) },
    behind: { ...good, url: skewed(-3630) },
  };
  const found = await problemsWith((config) =>
    Object.assign(config, { destinations, access: { filter_mode: "blacklist" } }),
  );
  expect(Object.keys(found).filter((key) => /^peer (native|billing)/.test(key))).toEqual([]);
  expect(found["peer external/card"]).toMatch(/^failed: its Agent Card cannot be used/);
  expect(found["peer down/reach"]).toMatch(/ECONNREFUSED.*Nothing listens/);
  expect(found["peer other-ca/reach"]).toMatch(/not trusted.*destinations.other-ca.ca_file/);
  expect(found["peer other-name/reach"]).toContain("for another name");
  expect(found["peer other-agent/trust"]).toMatch(/ERR_RECIPIENT_NOT_AUTHORIZED.*audience_pattern/);
  expect(found["peer other-path/trust"]).toMatch(/^failed.*HTTP 404/);
  expect(found["peer no-sidecar/trust"]).toMatch(/^failed.*HTTP 200/);
  expect(found["peer ahead/clock"]).toMatch(/^failed: its clock is 36\d\d s ahead of ours.*NTP/);
  expect(found["peer behind/clock"]).toMatch(/^failed: its clock is 36\d\d s behind ours/);
  expect(peerAgent.calls).toEqual([]);
});

test("trust that goes one way only is found, and its fix works", async () => {
  const newcomer = await Site.init("newcomer");
  await newcomer.add(peer);
  const found = await problems(newcomer);
  expect(found["peer billing/trust"]).toMatch(/ERR_UNKNOWN_TENANT_KEY.*peer add/);
  expect(found["sidecar/ready"]).toContain("Start it");
  expect(found["handler/reach"]).toContain("Start the agent");
  await peer.add(newcomer);
  expect(await problems(newcomer)).not.toHaveProperty(["peer billing/trust"]);
  await peer.must("peer", "block", "newcomer");
  expect((await problems(newcomer))["peer billing/trust"]).toMatch(/ERR_ACCESS_DENIED.*peer allow/);
  const follow = async (at: Site, problem = ""): Promise<string> =>
    at.must(...(/`aac-sidecar (.*?)`/.exec(problem)?.[1]?.split(" ") ?? []));
  await follow(peer, (await problems(newcomer))["peer billing/trust"]);
  expect(await problems(newcomer)).not.toHaveProperty(["peer billing/trust"]);
  await newcomer.must("peer", "block", "billing");
  expect(Object.keys(await problems(newcomer)).filter((key) => key.startsWith("peer"))).toEqual([
    "peer billing/inbound",
    "peer billing/outbound",
  ]);
  for (const [key, problem] of Object.entries(await problems(newcomer)))
    if (key.startsWith("peer")) await follow(newcomer, problem);
  expect(Object.keys(await problems(newcomer))).toEqual(["sidecar/ready", "handler/reach"]);
  expect(peerAgent.calls).toEqual([]);
});

test.each([
  ["full", 200, "handler/unsigned", /^warning: it accepts unsigned calls/],
  ["unary", 200, "handler/unsigned", /^failed: it accepts unsigned calls/],
  ["unary", 400, "handler/unsigned", /^warning: .*may not check signatures/],
  ["full", 401, "handler/pairing", /^failed: .*pairing.secret/],
  ["full", 404, "handler/reach", /^failed: .*exact path/],
])("in the %s profile, a handler that always answers %d is reported", async (profile, status, key, words) => {
  const local_handler_url = serve(() =>
    Response.json(status === 200 ? { jsonrpc: "2.0", error: { code: -32001, message: "None" } } : {}, { status }),
  );
  const found = await problemsWith((config) =>
    Object.assign(config.a2a, { profile, local_handler_url, max_json_nodes: 10_000 }),
  );
  expect(found).toEqual({ [key]: expect.stringMatching(words) });
});

test("a plain handler gets a signed probe only with --signed", async () => {
  const plain = await Site.init("plain", "--profile", "unary");
  const { calls } = plain.agent();
  expect((await plain.cli("doctor")).stdout).toContain("refuses unsigned calls (--signed");
  expect(calls).toEqual([]);
  expect((await plain.cli("doctor", "--signed")).stdout).toContain("accepts this sidecar's signature");
});

test("loose modes, old certificates and a broken configuration each come with their fix", async () => {
  const sick = await Site.init("sick");
  await Promise.all([age(sick, "svid", 400), age(sick, "tls", 330)]);
  chmodSync(sick.path("sidecar/root.key"), 0o644);
  chmodSync(sick.path("trust"), 0o777);
  chmodSync(sick.path("state"), 0o777);
  sick.edit((config) => Object.assign(config.a2a, { public_base_url: "https://localhost" }));
  const found = await problems(sick);
  expect(found["certificates/credential"]).toMatch(/does not name localhost.*renew --force/);
  expect(found["files/mode"]).toContain(`chmod o= ${sick.path("sidecar/root.key")}`);
  expect(found["files/mode"]).toContain(`chmod o-w ${sick.path("trust")}`);
  expect(found["configuration/settings"]).toMatch(/^warning: .*chmod 700 \S+$/);
  expect(found["certificates/expiry"]).toMatch(
    /warning: sidecar.tls_cert_file expires.*\nfailed: agent.svid_cert_file expired.*renew/,
  );
  sick.edit((config) => Object.assign(config.agent, { svid_key_file: "gone.key" }));
  expect(await problems(sick)).toEqual({
    "configuration/settings": expect.stringMatching(/gone.key: it does not exist \| Correct the path/),
  });
});

test.each([
  [3630, /36\d\d s ahead of the receiver's clock/],
  [-330, /3\d\d s behind the receiver's clock/],
  [-4230, /expired 6\d\d s ago by the receiver's clock/],
])("a sender whose clock is off by %d s is told the skew", async (seconds, words) => {
  const config = readConfig(site.made.config);
  const { id: tenantId, key_id: keyId = "", signing_key_file: root } = config.tenant;
  const clock = { ...systemClock, now: () => Date.now() + seconds * 1000 };
  const issuer = new Issuer({ tenantId, keyId, rootKey: root?.content, identity: identityOf(config), clock });
  const terms = (audience: string) => ({ audience, predicates: new Map([["task_ref", "t"]]), validForMs: 3_600_000 });
  const grant = issuer.delegate(issuer.mint(terms(site.id), agentAsHuman(site.id)), terms(peer.id), new Map());
  const url = `${peer.made.url}/a2a/v1`;
  const delivery = {
    url,
    connect: { ca: peer.ca },
    body: asBytes(sendMessage()),
    isSidecar: true,
    lifetime: new Lifetime(),
  };
  await expect(deliver(new HttpClient(), { ...delivery, headers: issuer.present(grant, url) })).rejects.toThrow(words);
  expect(peer.audit().at(-1).failure_detail).toMatch(words);
  expect(peerAgent.calls).toEqual([]);
});

test("a configuration with a password is a secret, and the chmod names the file behind a link", async () => {
  const loose = await Site.init("loose");
  renameSync(loose.made.config, loose.path("real.yaml"));
  symlinkSync("real.yaml", loose.made.config);
  chmodSync(loose.made.config, 0o644);
  expect((await problems(loose))["files/mode"]).toBeUndefined();
  const proxy = `http://user:password@127.0.0.1:${freePort()}`;
  const destination = { url: `${peer.made.url}/a2a/v1`, audience_pattern: peer.id, valid_for: "5m", proxy };
  loose.edit((config) => Object.assign(config, { destinations: { proxied: destination } }));
  expect((await problems(loose))["files/mode"]).toEndWith(`chmod o= ${loose.path("real.yaml")}`);
});
