import { afterAll, beforeAll, expect, test } from "bun:test";
import { copyFileSync, existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { readPeerFile } from "../../../src/peers/peer-file.ts";
import { cleanUp, cli, freePort, run, tempFolder } from "../../support/binary.ts";
import { envelope, type Json } from "../../support/messages.ts";
import { MockPeer } from "../../support/mock-peer.ts";
import { dispatchOf, forward, obey, startChain, withNative } from "../../support/native.ts";
import { CA, type Issued, issue, publicCertificate, svid } from "../../support/openssl.ts";
import { connect, Site } from "../../support/site.ts";
import { failuresDuring, logged } from "../../support/traffic.ts";

const ID = "spiffe://corp.example/ns/prod/sa/orders";
let caller: Site;
let web: Awaited<ReturnType<typeof publicCertificate>>;
let root: Issued;
let intermediate: Issued;

beforeAll(async () => {
  [caller, web, root] = await Promise.all([Site.init("caller"), publicCertificate(), issue("rsa", CA)]);
  intermediate = await issue("p384", [...CA, "subjectAltName=URI:spiffe://corp.example"], root);
  caller.agent();
  await caller.start();
});
afterAll(cleanUp);

const settingsOf = (site: Site): Json => parse(readFileSync(site.made.config, "utf8"));
const svidFlags = ({ chain, key }: Issued, bundle = root.cert): string[] => [
  "--svid-cert",
  chain,
  "--svid-key",
  key,
  "--bundle",
  bundle,
];

/** Connects the two, starts `site`, and gives the status of a message each way. */
async function exchange(site: Site, other: Site = caller): Promise<number[]> {
  await connect(site, other);
  site.agent();
  await site.start();
  const answers = [await other.dispatch(envelope(site.name)), await site.dispatch(envelope(other.name))];
  return answers.map(({ status }) => status);
}

test.each(["unary", "full", "hosted"])("a %s site runs as it is made, with nothing to warn of", async (profile) => {
  const site = await Site.init(profile, "--profile", profile);
  expect(await site.cli("check")).toMatchObject({ code: 0, stderr: "" });
  expect(await exchange(site)).toEqual([200, 200]);
  expect(site.log).not.toMatch(/WARN|ERROR/);
});

test("with no flags, init chooses three different ports on this host", async () => {
  const site = await Site.initWith({ choosesPorts: true }, "plain");
  const urls = [site.made.url, site.made.loopback_url, site.made.handler_url].map((url) => new URL(url ?? ""));
  expect(new Set(urls.map(({ hostname }) => hostname))).toEqual(new Set(["127.0.0.1"]));
  expect(new Set(urls.map(({ port }) => port)).size).toBe(3);
  expect(await site.cli("check")).toMatchObject({ code: 0, stderr: "" });
});

test("only certificates and public keys can be read by others", () => {
  const open = readdirSync(caller.folder, { recursive: true, encoding: "utf8" }).filter(
    (name) => statSync(caller.path(name)).mode & 0o077,
  );
  expect(open.filter((name) => !/\.(crt|ca\.pem|pub\.pem|peer\.json)$/.test(name))).toEqual([]);
});

test.each<[string, Json]>([
  ["--url https://agent.example", { sidecar: { external_bind_address: "0.0.0.0", external_port: 443 } }],
  ["--url https://[2001:db8::1]:8443", { sidecar: { external_bind_address: "::", external_port: 8443 } }],
  [
    "--url https://agent.example --listen 9443",
    { sidecar: { external_port: 9443 }, a2a: { public_base_url: "https://agent.example" } },
  ],
  [
    "--listen 192.0.2.7:9443",
    { sidecar: { external_bind_address: "192.0.2.7" }, a2a: { public_base_url: "https://192.0.2.7:9443" } },
  ],
  ["--url https://agent.example --behind-proxy", { sidecar: { external_bind_address: "127.0.0.1" } }],
  ["--loopback-port 8080", { sidecar: { loopback_port: 8080 } }],
  ["--trust-domain corp.example", { agent: { spiffe_id: "spiffe://corp.example/agents/no" } }],
  ["--profile hosted --handler none", { a2a: { profile: "hosted", agent_card: { name: "no" } } }],
])("%s gives a valid configuration", async (flags, settings) => {
  const site = await Site.initWith({ choosesPorts: true }, "no", ...flags.split(" "));
  expect(settingsOf(site)).toMatchObject(settings);
  expect(await site.cli("check")).toMatchObject({ code: 0, stderr: expect.not.stringContaining("_file: ") });
});

test("--handler takes the description from the agent's own card, and its text stays text", async () => {
  const skills = [{ id: "quote", name: "Quote", description: "Prices", tags: ["sales"] }];
  const described = {
    name: "no",
    description: 'Line one\naccess: {discoverable: true} # "two"',
    version: "1.10",
    skills,
  };
  const agent: MockPeer = new MockPeer(() => ({
    ...described,
    supportedInterfaces: [{ url: agent.url, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
  }));
  const { a2a, access } = settingsOf(await Site.init("own", "--handler", `${agent.url}/rpc`));
  expect([a2a.local_handler_url, a2a.agent_card, access.discoverable]).toEqual([
    `${agent.url}/rpc`,
    { ...described, streaming: false },
    undefined,
  ]);
});

test("--tenant-of makes a second agent of the same organization", async () => {
  const site = await Site.init("sibling", "--tenant-of", caller.folder);
  expect([site.made.tenant_id, site.id]).toEqual([caller.made.tenant_id, caller.id.replace(/caller$/, "sibling")]);
  expect(await exchange(site)).toEqual([200, 200]);
});

test("a public-style RSA certificate is served with its intermediate, from where it lies", async () => {
  const flags = [
    "--url",
    `https://localhost:${freePort()}`,
    "--tls-cert",
    web.chain,
    "--tls-key",
    web.key,
    "--tls-ca",
    web.root,
  ];
  const site = await Site.init("public", ...flags);
  expect([settingsOf(site).sidecar.tls_cert_file, existsSync(site.path("sidecar/server.key"))]).toEqual([
    web.chain,
    false,
  ]);
  expect(await exchange(site)).toEqual([200, 200]);
});

test("an SVID under an intermediate calls, is called, and rotates with no failed call", async () => {
  const live = await svid(ID, intermediate);
  const site = await Site.init("orders", ...svidFlags(live));
  expect([site.id, existsSync(site.path("sidecar/workload.key"))]).toEqual([ID, false]);
  expect(await exchange(site)).toEqual([200, 200]);

  const next = await svid(ID, await issue("p256", CA, root));
  const calls = [() => site.dispatch(envelope("caller")), () => caller.dispatch(envelope("orders"))];
  const failures = await failuresDuring(calls, async () => {
    await logged(site, "no trusted CA", () => {
      copyFileSync(next.key, live.key);
      copyFileSync(next.cert, live.chain);
    });
    await logged(site, "were taken up", () => copyFileSync(next.chain, live.chain));
  });
  expect(failures).toEqual([]);
});

test("two SVIDs share a tenant, and the one certificate of each also signs its receipts", async () => {
  const first = await Site.init("first", ...svidFlags(await svid(`${ID}/first`, intermediate)));
  const flags = ["--tenant-of", first.folder, ...svidFlags(await svid(`${ID}/second`, intermediate))];
  const second = await Site.init("second", ...flags);
  await connect(first, second);
  for (const site of [first, second]) withNative(site).agent(obey);
  await Promise.all([first.start(), second.start()]);
  expect(second.made.tenant_id).toBe(first.made.tenant_id);
  const event = await dispatchOf(first, await startChain(first, forward("second")));
  expect(event).toMatchObject({ result: "success", terminal_attestation_verification: "verified" });
});

const unfit: [string, () => Promise<string[]>][] = [
  ["no trusted CA", async () => svidFlags(await svid(ID, await issue("p256", CA)))],
  ["is not a CA", async () => svidFlags(await svid(ID, await svid(ID, root)))],
  [
    "is not a CA",
    async () => svidFlags(await svid(ID, await issue("p256", [CA[0] ?? "", "keyUsage=digitalSignature"], root))),
  ],
  [
    "allows fewer CAs",
    async () => {
      const top = await issue("p256", ["basicConstraints=critical,CA:TRUE,pathlen:0"]);
      return svidFlags(await svid(ID, await issue("p256", CA, top)), top.cert);
    },
  ],
  ["1.2.3.4, which is not enforced", async () => svidFlags(await svid(ID, root, ["1.2.3.4=critical,ASN1:NULL"]))],
  ["is not for the key", async () => svidFlags({ ...(await svid(ID, root)), key: (await svid(ID, root)).key })],
  [
    "does not name other.example",
    async () => ["--url", "https://other.example", "--tls-cert", web.chain, "--tls-key", web.key],
  ],
  ["does not exist", async () => ["--url", "https://localhost", "--tls-cert", "absent.pem", "--tls-key", web.key]],
  ["a folder that init made", async () => ["--tenant-of", tempFolder()]],
  ["is bound to its own CA", async () => ["--tenant-of", caller.folder, ...svidFlags(await svid(ID, intermediate))]],
  ["already called", async () => ["--tenant-of", caller.folder]],
];

test.each(unfit)("files that cannot serve (%s) are refused, and nothing is left", async (cause, flags) => {
  const parent = tempFolder();
  const { code, stderr } = await cli(["init", join(parent, "a/b"), "--name", "caller", ...(await flags())]);
  expect([code, stderr, readdirSync(parent)]).toEqual([1, expect.stringContaining(cause), []]);
});

test.each([
  ["", "--name is missing"],
  ["--name Orders", "--name"],
  ["--name a --url http://agent.example", "--url"],
  ["--name a --listen 70000", "--listen"],
  ["--name a --behind-proxy", "--url is missing"],
  ["--name a --tls-cert a.pem", "go together"],
  ["--name a --svid-cert a.pem --svid-key a.key", "go together"],
  ["--name a --tls-ca a.pem", "--tls-ca goes with"],
  ["--name a --listen 8000 --handler http://localhost:8000/", "Give each its own"],
  ["--name a --handler none", "--handler"],
  ["--name a --trust-domain a.example --tenant-of .", "does not go with"],
])("init %s is wrong usage", async (flags, cause) => {
  const folder = tempFolder();
  const { code, stderr } = await cli(["init", folder, ...flags.split(" ").filter(Boolean)]);
  expect([code, stderr, readdirSync(folder)]).toEqual([2, expect.stringContaining(cause), []]);
});

test("init never overwrites", async () => {
  const folder = tempFolder();
  writeFileSync(join(folder, "sidecar-config.yaml"), "mine");
  expect((await cli(["init", folder, "--name", "a"])).stderr).toContain("never overwrites");
  expect([readdirSync(folder), readFileSync(join(folder, "sidecar-config.yaml"), "utf8")]).toEqual([
    ["sidecar-config.yaml"],
    "mine",
  ]);
});

test.each(["trust", "agent", "sidecar", "keep", "state"])("init adopts no existing %s folder", async (name) => {
  const folder = tempFolder();
  mkdirSync(join(folder, name));
  expect((await cli(["init", ".", "--name", "a"], { cwd: folder })).stderr).toContain(`${name} exists`);
  expect(readdirSync(folder, { recursive: true })).toEqual([name]);
});

test("git stages no secret of a new site", async () => {
  const { folder } = await Site.init("a");
  const { stdout } = await run(["sh", "-c", "git init -q && git add -A && git ls-files"], { cwd: folder });
  expect(stdout).toMatch(/^sidecar-config.yaml\n(trust\/\S+\.(ca|pub)\.pem\n){2}$/);
});

test("the agent's copy of the CA decides nothing", async () => {
  const site = await Site.init("orders", ...svidFlags(await svid(ID, intermediate)));
  const own = site.ca;
  writeFileSync(site.path("agent/ca.crt"), own + caller.ca);
  expect((await readPeerFile(JSON.parse(await site.must("peer", "export")), Date.now())).tls_cas).toBe(own);
  const plain = await Site.init("plain");
  writeFileSync(plain.path("agent/ca.crt"), "junk");
  expect((await plain.cli("key", "create", "a")).stderr).toContain(`--cacert ${plain.path("sidecar/ca.crt")}`);
  writeFileSync(plain.path("sidecar/ca.crt"), "junk");
  expect((await plain.cli("key", "create", "b")).stderr).toContain("sidecar/ca.crt: it holds no PEM");
  expect(JSON.parse(await plain.must("key", "list", "--json")).keys).toHaveLength(1);
});

test.each([
  ["peer add own.json", 1, "this agent's own peer file"],
  ["send Bob hi", 2, "aac-sidecar peer list"],
  [
    "send bob hi --predicate amountmax=5",
    2,
    "amountmax is not a registered predicate name. See docs/reference/configuration.md",
  ],
  ["audit", 2, "such as DIR/state/audit.jsonl"],
  ["audit .", 1, "such as state/audit.jsonl"],
])("a newcomer's `%s` is told the next step", async (line, code, words) => {
  writeFileSync(caller.path("own.json"), await caller.must("peer", "export"));
  const ran = await cli(line.split(" "), { cwd: caller.folder });
  expect(ran).toEqual({ code, stdout: "", stderr: expect.stringContaining(words) });
});
