import { afterAll, expect, test } from "bun:test";
import { readdirSync, writeFileSync } from "node:fs";
import { cleanUp } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import type { Json } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { dispatchOf, forward, obey, receive, route, startChain } from "../../support/native.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

async function findings(site: VendorSite, ...flags: string[]): Promise<Json> {
  const { code, stdout } = await site.cli("check", "--json", ...flags);
  return { code, ...JSON.parse(stdout) };
}

test("check reports both breaks with the flag for each, and changes nothing", async () => {
  const site = await VendorSite.create("orders");
  const bbolt = Buffer.alloc(4096);
  bbolt.writeUInt32LE(0xed0cdaed, 16);
  writeFileSync(site.path("state/a2a-egress.db"), bbolt);
  const retries = expect.stringContaining("--forget-vendor-retries");
  expect(await findings(site)).toEqual({
    code: 1,
    ok: false,
    errors: [retries],
    warnings: [expect.stringContaining("--trusted-relay")],
  });
  const flags = ["--forget-vendor-retries", "--trusted-relay", `spiffe://relay.example/agents/relay=${site.tenant.id}`];
  expect(await findings(site, ...flags)).toEqual({ code: 0, ok: true, errors: [], warnings: [retries] });
  expect((await runShell(example("docs/start/migrating.md", "check"), site.folder)).code).toBe(0);
  expect(readdirSync(site.path("state"))).toEqual(["a2a-egress.db"]);
});

test("a chain that was relayed without seals is refused until its presenter is a trusted relay", async () => {
  const [a, b, c] = await Promise.all([VendorSite.create("a"), VendorSite.create("b"), VendorSite.create("c")]);
  route(b.trust(a, c), c);
  b.agent(obey);
  const last = c.agent(obey);
  await Promise.all([b.start(), c.trust(a, b).start()]);
  const relay = async (): Promise<Json> => {
    const { "aac-seals": _, ...unsealed } = a.credentials(b, { path: "/v1/agent/receive" });
    return dispatchOf(b, await receive(b, { decide: forward("c") }, unsealed));
  };
  expect([(await relay()).failure_detail, last.calls]).toEqual([expect.stringContaining("ERR_CHAIN_UNSEALED"), []]);

  await c.stop();
  await c.start({ args: ["--trusted-relay", `${b.id}=${a.tenant.id}`] });
  expect([(await relay()).result, last.calls[0]?.headers.get("x-aac-chain")]).toEqual(["success", "vouched"]);
});

test("the workload lookup and central telemetry each get one warning, and no request", async () => {
  const cloud = new MockPeer();
  const site = (await VendorSite.create("orders")).edit((config) => {
    const access = { control_plane_url: cloud.url, api_key_file: "tenant-api-key" };
    config.workload_projection = { source: "control_plane", ...access };
    config.sidecar.telemetry.central_forward = access;
  });
  route(site, site);
  site.agent(obey);
  await site.start();
  expect((await dispatchOf(site, await startChain(site, forward("orders")))).result).toBe("success");
  await site.stop();
  expect(site.log.match(/WARN \S+/g)).toEqual(["WARN sidecar.telemetry.central_forward", "WARN workload_projection's"]);
  expect(cloud.requests).toEqual([]);
});

test("a signers block stops the start, and says what to use instead", async () => {
  const site = (await VendorSite.create("orders")).edit((config) => {
    config.signers = { tenant: { provider: "azure-key-vault", key_uri: "https://vault.example/keys/root/1" } };
  });
  expect(await site.cli()).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/signers: .*not supported.*signing_key_file/),
  });
});

test("check names each native destination whose receipts could not be tied to a tenant", async () => {
  const [site, known, unknown] = await Promise.all([
    VendorSite.create("a"),
    VendorSite.create("known"),
    VendorSite.create("unknown"),
  ]);
  route(site, known);
  route(site, unknown);
  site.destination("over-a2a", unknown).edit((config) => {
    config.workload_projection = { source: "static", static_workloads: { [known.id]: known.tenant.id } };
  });
  const { warnings } = await findings(site, "--trusted-relay", `${known.id}=${unknown.tenant.id}`);
  expect(warnings).toEqual([expect.stringMatching(/^destination unknown has no known tenant/)]);
});
