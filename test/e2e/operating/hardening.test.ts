// Nothing in the working folder or the environment changes whom the executable trusts, calls or tells.
import { afterAll, expect, test } from "bun:test";
import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, cli, tempFolder } from "../../support/binary.ts";
import { envelope, verdict } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

/** A folder in which Bun itself would run code and take settings. The code leaves a file called `ran`. */
function baitedFolder(): string {
  const folder = tempFolder();
  writeFileSync(join(folder, "bait.js"), `require("fs").writeFileSync(${JSON.stringify(join(folder, "ran"))}, "")`);
  writeFileSync(join(folder, "bunfig.toml"), 'preload = ["./bait.js"]\n');
  writeFileSync(join(folder, ".env"), "BUN_OPTIONS=--smol\n");
  return folder;
}

// biome-ignore format: one case a line
test.each<[string, Record<string, string>, string[], boolean]>([
  [".env and bunfig.toml", {}, ["-version"], true],
  ["NODE_OPTIONS", { NODE_OPTIONS: "--require ./bait.js" }, ["-version"], true],
  ["BUN_OPTIONS that loads code", { BUN_OPTIONS: "--preload ./bait.js" }, ["-version"], false],
  ["any other BUN_OPTIONS", { BUN_OPTIONS: "--smol" }, ["-version"], false],
  ["BUN_BE_BUN", { BUN_BE_BUN: "1" }, ["./bait.js"], false],
])("%s runs no code", async (_, env, args, works) => {
  const cwd = baitedFolder();
  expect((await cli(args, { cwd, env })).code === 0).toBe(works);
  expect(readdirSync(cwd).sort()).toEqual([".env", "bait.js", "bunfig.toml"]);
});

test("no proxy, TLS or debugging variable changes where calls go, whom they trust or what is logged", async () => {
  const [buyer, seller] = await Promise.all([VendorSite.create("buyer"), VendorSite.create("seller")]);
  const proxy = new MockPeer();
  // With no roots of its own, the second destination is verified against the system's.
  buyer
    .destination("seller", seller, { ca_file: seller.path("agent/ca.crt") })
    .destination("unverified", seller)
    .edit(({ sidecar }) => delete sidecar.tls_ca_file);
  const keyLog = tempFolder();
  const env = {
    ...Object.fromEntries(
      ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "ALL_PROXY"].map((name) => [name, proxy.url]),
    ),
    NO_PROXY: "",
    no_proxy: "",
    NODE_TLS_REJECT_UNAUTHORIZED: "0",
    NODE_EXTRA_CA_CERTS: seller.path("agent/ca.crt"),
    SSL_CERT_FILE: seller.path("agent/ca.crt"),
    SSL_CERT_DIR: seller.path("agent"),
    SSLKEYLOGFILE: join(keyLog, "keys"),
    BUN_CONFIG_VERBOSE_FETCH: "curl",
    BUN_CONFIG_MAX_HTTP_REQUESTS: "1",
  };
  const agent = seller.trust(buyer).agent();
  await Promise.all([buyer.start({ env }), seller.start({ env })]);
  expect(verdict(await buyer.dispatch(envelope("seller")))).toBe("200");
  expect(verdict(await buyer.dispatch(envelope("unverified")))).toBe("502 ERR_A2A_DISPATCH_FAILED");
  expect((await cli(["send", "seller", "hello", "-config", buyer.folder], { env })).stdout).toBe("ok\n");
  await Promise.all([buyer.stop(), seller.stop()]);
  expect([agent.calls.length, proxy.requests, readdirSync(keyLog)]).toEqual([2, [], []]);
  expect(buyer.log + buyer.output + seller.log + seller.output).not.toMatch(/AAC-Macaroon|AAC1-HMAC/);
});

test("more calls than the runtime's usual cap of 256 can wait on an agent at once", async () => {
  const site = (await VendorSite.create("busy")).limit({ max_concurrent_requests: 300 });
  await site.destination("self", site).start();
  const { promise: allArrived, resolve } = Promise.withResolvers<void>();
  const agent = site.agent();
  const { behaviour } = agent;
  agent.behaviour = async (call) => {
    if (agent.calls.length === 150) resolve();
    await allArrived;
    return behaviour(call);
  };
  // Each holds two of the sidecar's requests: one to itself as a peer, and one to its agent.
  const answers = await Promise.all(Array.from({ length: 150 }, () => site.dispatch(envelope("self"))));
  expect(new Set(answers.map(verdict))).toEqual(new Set(["200"]));
});
